"""Reports: single HTML files, with no script, that open offline."""

from gacli.runs.report.pages import write_comparison, write_run_report

__all__ = ["write_comparison", "write_run_report"]

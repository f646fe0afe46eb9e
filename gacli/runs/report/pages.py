"""Renders the HTML templates and writes the pages."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jinja2

from gacli import __version__
from gacli.runs.evaluation import LARGEST_MATRIX, commonest_mistakes
from gacli.runs.files import replacing
from gacli.runs.folder import RunFolder
from gacli.runs.report import charts, comparison
from gacli.runs.report.run_data import RunData
from gacli.safe_text import redact


def write_run_report(folder: RunFolder, path: Path | None = None) -> None:
    run = RunData(folder)
    curves = charts.run_curves(run.read_curves())
    _write(
        "run.html", path or folder.report, title=folder.path.resolve().name, run=run, charts=curves
    )


def write_comparison(
    folders: Sequence[RunFolder],
    path: Path,
    *,
    settings: Sequence[Mapping[str, Any]] | None = None,
    metric: str | None = None,
    direction: Literal["min", "max"] | None = None,
) -> None:
    """Rank runs by `metric`. `settings` holds, for each, the overrides that set it apart."""
    runs = [RunData(folder) for folder in folders]
    compared = comparison.compare(runs, settings, metric, direction)
    _write(
        "comparison.html",
        path,
        title=compared.title,
        compared=compared,
        charts=charts.compared_curves(compared),
        effects=charts.metric_by_key(compared),
    )


def _write(template: str, path: Path, **content: Any) -> None:
    html = _templates().get_template(template).render(version=__version__, page=path, **content)
    with replacing(path) as scratch:
        # A file's name need not be UTF-8.
        scratch.write_text(html, "utf-8", errors="replace")


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["formatted"] = _format
    environment.globals.update(
        chart_width=charts.WIDTH,
        chart_height=charts.HEIGHT,
        max_series=comparison.MAX_CURVES + 1,
        largest_matrix=LARGEST_MATRIX,
        commonest_mistakes=commonest_mistakes,
    )
    return environment


def _format(value: Any) -> str:
    """Show a value as text. Numbers get four significant digits, or thousands separators."""
    match value:
        case None | jinja2.Undefined():
            return "–"
        case bool():
            return json.dumps(value)
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.4g}"
        case list():
            return ", ".join(map(_format, value))
        case dict():
            return ", ".join(f"{key} {_format(item)}" for key, item in value.items())
    return redact(str(value))

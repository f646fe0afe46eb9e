"""`gacli report`: draw one run, or compare several, in a page that opens offline."""

import sys
from contextlib import suppress
from pathlib import Path

from gacli.cli import arguments as command_line
from gacli.errors import UserError
from gacli.runs.folder import RunFolder, outputs_root
from gacli.runs.integrity import report_warnings
from gacli.runs.report import write_comparison, write_run_report
from gacli.runs.report.comparison import check_metric
from gacli.runs.report.run_data import RunData
from gacli.safe_text import shown


def run(arguments: list[str]) -> int:
    parser = command_line.parser("report")
    parser.add_argument(
        "folders", metavar="DIR", nargs="+", type=Path, help="a run, or a folder of runs or sweeps"
    )
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="the page to write")
    parser.add_argument("--metric", help="what ranks the runs (default: their validation.metric)")
    parser.add_argument("--direction", choices=("min", "max"), help="which way is better")
    options = parser.parse_intermixed_args(arguments)

    found = {path.resolve(): path for given in options.folders for path in find_runs(given)}
    folders = [RunFolder(path) for path in found.values()]
    compares = len(folders) > 1 or options.metric or options.direction
    page = options.output or (outputs_root() / "comparison.html" if compares else folders[0].report)
    if page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {page} must name an .html file.")
    if options.metric:
        check_metric(options.metric, [RunData(folder) for folder in folders])
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        if compares:
            write_comparison(folders, page, metric=options.metric, direction=options.direction)
        else:
            write_run_report(folders[0], page)
    except OSError as error:
        raise UserError(
            f"Cannot write {page}: {error.strerror}. Choose another place with --output."
        ) from error
    for folder in folders:
        for text in report_warnings(folder):
            print(shown(f"Warning: {text}"), file=sys.stderr)
    print(page)
    return 0


def find_runs(path: Path) -> list[Path]:
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give the folder of a run or a sweep.")
    # A run, a sweep's jobs, or the jobs of several sweeps.
    depths = ([path], path.glob("*/"), path.glob("*/*/"))
    runs = [
        found
        for folders in depths
        for found in sorted(folders, key=lambda folder: (len(str(folder)), folder))
        if _holds_a_run(RunFolder(found))
    ]
    if not runs:
        raise UserError(
            f"{path} holds no run: no config.yaml and result.json in it or in the folders within."
        )
    return [path] if path in runs else runs


def _holds_a_run(folder: RunFolder) -> bool:
    with suppress(PermissionError):  # A folder of someone else's, such as lost+found.
        return (folder.config.exists() and folder.result.exists()) or folder.has_trained()
    return False

"""`gacli resume`: continue a run, a sweep or a search."""

from pathlib import Path

from gacli.cli.arguments import add_trust_flag, parser
from gacli.launch.resume import risks_in_resume
from gacli.launch.run import resume_in_terminal
from gacli.runs.config_file import read_run_config
from gacli.runs.folder import RunFolder
from gacli.runs.sweep_folder import SweepFolder
from gacli.runs.trust import remember


def run(arguments: list[str]) -> int:
    options = parser("resume")
    options.add_argument("folder", metavar="DIR", type=Path, help="the folder of a run or a sweep")
    options.add_argument(
        "overrides",
        metavar="OVERRIDES",
        nargs="*",
        default=[],
        help="another layout (strategy, accum_steps ...), or more epochs or max_steps",
    )
    add_trust_flag(options)
    given = options.parse_intermixed_args(arguments)
    if (sweep := SweepFolder(given.folder.absolute())).exists():
        from gacli.sweep.run import resume

        return resume(sweep, given.overrides, given.trust)
    # A cluster's other workers may lack the folder, and run what the chief sends them.
    if given.trust and (folder := RunFolder(given.folder)).config.is_file():
        remember(risks_in_resume(folder, read_run_config(folder)))
    return resume_in_terminal(given.folder, given.overrides)

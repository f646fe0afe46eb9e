"""`gacli evaluate DIR [dataset overrides]`."""

import json
from contextlib import suppress
from pathlib import Path

from gacli.cli.arguments import add_trust_flag, parser
from gacli.errors import UserError
from gacli.launch.process.parent import call_in_child
from gacli.runs.config_file import read_config
from gacli.runs.evaluation import show
from gacli.runs.folder import RunFolder
from gacli.runs.integrity import saved_model


def run(arguments: list[str]) -> int:
    command = parser("evaluate")
    command.add_argument("dir", type=Path, metavar="DIR", help="the run's folder")
    command.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="OVERRIDES",
        help="other data, as in dataset.path=new.csv",
    )
    command.add_argument("--best", action="store_true", help="use the best model, not the last")
    command.add_argument("--test", action="store_true", help="score the test split")
    command.add_argument("--json", action="store_true", help="print JSON, not tables")
    add_trust_flag(command)
    options = command.parse_intermixed_args(arguments)

    folder = RunFolder(options.dir)
    model_path = saved_model(folder, best=options.best, trust=options.trust)
    for override in options.overrides:
        if "=" not in override:
            raise UserError(f"Name other data by its key, as in dataset.path={override}")
        if override.lstrip("+~").partition("=")[0].partition(".")[0] not in (
            "dataset",
            "import_dir",
        ):
            raise UserError(
                f"'{override}' would change nothing: the model is already trained. "
                "evaluate takes only dataset keys, and import_dir."
            )
    # A dataset may choose its usual task, but the run's task stands.
    changed = read_config(folder.config, options.overrides)
    config = changed.model_copy(update={"task": read_config(folder.config).task})
    config.dataset.check_files()
    evaluation = call_in_child(
        "gacli.inference.evaluate:evaluate", config, model_path, options.test, reports=True
    )
    if evaluation.mistakes and not (options.overrides or options.test):
        with suppress(OSError):  # A folder that is only readable can still be evaluated.
            evaluation.mistakes.write(folder.mistakes)
    if options.json:
        print(json.dumps(evaluation.as_json()))
    else:
        show(evaluation)
    return 0

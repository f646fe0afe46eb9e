"""`gacli search`."""

from gacli.cli.train import options_of, run_many
from gacli.config.hydra.overrides import key_of
from gacli.config.schema.sweeps import SEARCH_SWEEPER
from gacli.errors import UserError
from gacli.runs.integrity import check_config_of_run

EXAMPLES = """
example:
  gacli search search.trials=30 search.metric=val_accuracy optimizer=sgd,adam \\
    'optimizer.learning_rate=tag(log,interval(1e-4,1e-1))' 'model.hidden=range(64,513,64)'"""


def run(arguments: list[str]) -> int:
    options = options_of("search")
    given = options.parse_intermixed_args(arguments)
    if "hydra/sweeper" in map(key_of, given.overrides):
        raise UserError("`gacli search` is a sweeper itself. For another, use `gacli train -m`.")
    check_config_of_run(given.config_dir, given.config_name, trust=given.trust)
    given.overrides.append(f"hydra/sweeper={SEARCH_SWEEPER}")
    return run_many(options, given, EXAMPLES)

"""Whether the jobs will report the metric that is to rank them."""

from collections.abc import Sequence

from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.launch.process.parent import call_in_child
from gacli.messages import did_you_mean
from gacli.runs.class_metrics import is_of_a_class


def check_by_config(metric: str, configs: Sequence[Config]) -> None:
    """Refuse what the configs alone rule out. A user's metric has a name that only it knows."""
    if not is_of_a_class(metric) and all(config.task.metrics_are_known for config in configs):
        names = sorted({name for config in configs for name in config.task.own_metrics})
        of_whole_set = sorted({n for config in configs for n in config.task.whole_set_metrics})
        validates = any(config.dataset.validation_fraction != 0 for config in configs)
        _check(metric, names, of_whole_set, validates)


def check_by_loading(metric: str, config: Config) -> None:
    """Where the user's own code or file decides what is reported, load it and look."""
    is_bundled = config.dataset.target.endswith(".open_bundled")
    holds_out = is_bundled or bool(config.dataset.validation_fraction)
    is_known = config.task.metrics_are_known and not (config.task.loss or is_of_a_class(metric))
    if not (is_known and holds_out):
        _check(metric, *call_in_child("gacli.assembly.build:reported_metrics", config))


def _check(
    metric: str, names: Sequence[str], of_whole_set: Sequence[str], has_validation: bool
) -> None:
    known = ["loss", *names]
    validated = [f"val_{name}" for name in (*known, *of_whole_set)]
    if metric in validated and not has_validation:
        raise UserError(
            f"No job would report '{metric}', since the data has no validation split. Hold one "
            "out with dataset.validation_fraction=0.1, or choose another metric."
        )
    known += validated
    if metric not in known:
        raise UserError(
            f"No job would report '{metric}'.{did_you_mean(metric, known)} "
            f"They report {', '.join(known)}."
        )

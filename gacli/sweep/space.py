"""A search space, written in Hydra's sweep syntax."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Sweep

from gacli.config.hydra.grid import combinations, count_jobs, size_of, values_of
from gacli.config.hydra.overrides import key_of
from gacli.config.keys import types_of
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.messages import did_you_mean
from gacli.sweep.plan import Plan

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

DEFAULT_TRIALS = 20


@dataclass(frozen=True)
class Choices:
    key: str
    values: Sequence[str]

    def suggest(self, trial: "BaseTrial") -> str:
        return f"{self.key}={trial.suggest_categorical(self.key, self.values)}"

    def parse(self, text: str) -> str:
        return text

    def extremes(self) -> list[str]:
        return [f"{self.key}={value}" for value in self.values]


@dataclass(frozen=True)
class Interval:
    """A range that includes both ends: of whole numbers if `low` is an int, else of real ones."""

    key: str
    low: float
    high: float
    log: bool
    step: int = 1

    def suggest(self, trial: "BaseTrial") -> str:
        if isinstance(self.low, int):
            high = int(self.high)
            whole = trial.suggest_int(self.key, self.low, high, step=self.step, log=self.log)
            return f"{self.key}={whole}"
        return f"{self.key}={trial.suggest_float(self.key, self.low, self.high, log=self.log)!r}"

    def parse(self, text: str) -> float:
        return int(text) if isinstance(self.low, int) else float(text)

    def extremes(self) -> list[str]:
        return [f"{self.key}={end!r}" for end in (self.low, self.high)]


class Space:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        search = plan.settings.search
        if not plan.swept:
            raise UserError(
                "There is nothing to search. Give a key several values, as in "
                "'optimizer.learning_rate=tag(log,interval(1e-4,1e-1))' or optimizer=sgd,adam."
            )
        on_grid = search.sampler == "grid"
        self.dimensions = [dimension(override, on_grid) for override in plan.swept]
        self.budget = search.trials or DEFAULT_TRIALS
        self.grid: list[list[str]] = []
        if on_grid:
            self.budget = min(search.trials or count_jobs(plan.swept), count_jobs(plan.swept))
            # Sorted first, since Hydra's `shuffle` has no seed and a resume needs the same order.
            self.grid = sorted(combinations(plan.swept))
            random.Random(search.seed).shuffle(self.grid)

    def overrides(self, drawn: Sequence[str]) -> list[str]:
        """A trial's overrides, in the order of the command line."""
        values = iter(drawn)
        return [
            next(values) if override.is_sweep_override() else str(override.input_line)
            for override in self._plan.overrides
        ]

    def values_in(self, overrides: Sequence[str]) -> dict[str, str | float]:
        """The values that overrides give the swept keys, as Optuna stores them."""
        texts = dict(line.split("=", 1) for line in overrides if "=" in line)
        return {
            each.key: each.parse(texts[each.key]) for each in self.dimensions if each.key in texts
        }

    def check(self) -> Config:
        """Check each choice and each end of an interval. Returns one trial's config."""
        extremes = [each.extremes() for each in self.dimensions]
        first = [values[0] for values in extremes]
        varied = [
            [*first[:index], value, *first[index + 1 :]]
            for index, values in enumerate(extremes)
            for value in values
        ]
        configs = [
            self._plan.check(self.overrides(drawn), "A trial") for drawn in self.grid or varied
        ]
        self._plan.check_metric(configs)
        return configs[0]


def dimension(override: Override, on_grid: bool) -> Choices | Interval:
    key, sweep, line = override.get_key_element(), override.value(), override.input_line
    tags = sweep.tags if isinstance(sweep, Sweep) else set()
    for tag in tags - {"log"}:
        raise UserError(f"{line}: the only tag is 'log'.{did_you_mean(tag, ['log'])}")
    log = "log" in tags
    if isinstance(sweep, IntervalSweep) and not on_grid:
        assert sweep.start is not None and sweep.end is not None
        interval = Interval(key, sweep.start, sweep.end, log)
        types = types_of(key_of(key))
        if isinstance(interval.low, float) and types and float not in types:
            raise UserError(f"{line} gives fractions. Use int(interval(a,b)), range or a,b,c.")
    elif (
        isinstance(sweep, RangeSweep) and isinstance(steps := sweep.range(), range) and not on_grid
    ):
        size_of(override)
        interval = Interval(
            key, min(steps[0], steps[-1]), max(steps[0], steps[-1]), log, abs(steps.step)
        )
    else:
        count_jobs([override])
        if log:
            raise UserError(f"{line}: tag(log, ...) is for an interval that is sampled.")
        return Choices(key, list(dict.fromkeys(values_of(override))))
    if not float("-inf") < interval.low <= interval.high < float("inf"):
        raise UserError(f"{line}: give two finite ends, the smaller first.")
    if log and (interval.low <= 0 or interval.step != 1):
        raise UserError(f"{line}: a log scale needs ends above 0, and takes no step.")
    return interval

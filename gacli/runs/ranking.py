"""A sweep's jobs ranked by their metric, by job and over seeds and folds."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gacli.runs.sweep_folder import JobState, SweepJob

FOLD = "dataset.fold"
# These keys repeat an experiment. Their values are averaged over, and none is the best.
REPEAT_KEYS = (FOLD, "seed", "dataset.split_seed")


@dataclass(frozen=True)
class RankBy:
    """The metric that ranks the jobs, and which way is better."""

    metric: str
    direction: Literal["min", "max"]

    def cost(self, value: float | None) -> tuple[bool, float]:
        """A sort key that puts the best value first, and a missing one last."""
        return value is None, (value or 0) * (1 if self.direction == "min" else -1)


@dataclass(frozen=True)
class Row:
    job: SweepJob
    state: JobState
    settings: Mapping[str, str]
    """The value of each swept key."""

    def score(self, rank_by: RankBy) -> float | None:
        """The metric's value, if the job ran to its end. No other job can win."""
        return self.state.value(rank_by.metric) if self.state.status == "finished" else None


@dataclass(frozen=True)
class Repeats:
    """The jobs that differ only in their seed or fold."""

    settings: Mapping[str, str]
    states: Mapping[int, JobState]
    """Each job's state, by its index in the list that was grouped."""

    def scores(self, metric: str) -> list[float]:
        finished = (state for state in self.states.values() if state.status == "finished")
        return [value for state in finished if (value := state.value(metric)) is not None]

    def mean(self, metric: str) -> float | None:
        return statistics.fmean(scores) if (scores := self.scores(metric)) else None

    def spread(self, metric: str) -> float | None:
        return statistics.stdev(scores) if len(scores := self.scores(metric)) > 1 else None

    def is_whole(self, metric: str) -> bool:
        return len(self.scores(metric)) == len(self.states)


def rank(rows: Sequence[Row], rank_by: RankBy) -> list[Row]:
    def sort_key(row: Row) -> tuple:
        return rank_by.cost(row.score(rank_by)), rank_by.cost(row.state.value(rank_by.metric))

    return sorted(rows, key=sort_key)


def rank_repeats(
    settings: Sequence[Mapping[str, str]], states: Sequence[JobState], rank_by: RankBy
) -> list[Repeats]:
    """Rank settings by their mean. One that failed on any seed or fold comes last."""
    by_setting: dict[tuple[tuple[str, str], ...], dict[int, JobState]] = {}
    for index, state in enumerate(states):
        others = tuple(item for item in settings[index].items() if item[0] not in REPEAT_KEYS)
        by_setting.setdefault(others, {})[index] = state
    return sorted(
        (Repeats(dict(others), own) for others, own in by_setting.items()),
        key=lambda one: (not one.is_whole(rank_by.metric), rank_by.cost(one.mean(rank_by.metric))),
    )


def varies(settings: Sequence[Mapping[str, str]], key: str) -> bool:
    return len({one.get(key) for one in settings}) > 1

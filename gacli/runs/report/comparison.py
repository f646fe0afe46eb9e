"""Ranks several runs, and finds the config keys on which they differ."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from gacli.config.metric_names import direction_of, overall
from gacli.errors import UserError
from gacli.messages import did_you_mean
from gacli.runs.ranking import FOLD, RankBy, Repeats, rank_repeats, varies
from gacli.runs.report.run_data import Best, RunData
from gacli.runs.sweep_folder import JobState
from gacli.safe_text import redact

# The style sheet has this many colours, and a grey for all other runs.
MAX_CURVES = 8
MUTED = "muted"


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    run: RunData
    settings: Mapping[str, str]
    score: float | None
    """The metric's final value; None unless the run finished and that is finite."""
    rank: int
    """Folds share the rank of their mean."""
    best: Best | None
    colour: str

    def link_from(self, page: Path) -> str:
        """Link to the run relatively, so that the link survives a copy of both folders."""
        folder = self.run.folder
        target = folder.report if folder.report.exists() else folder.path
        return quote(os.fsencode(os.path.relpath(target.resolve(), page.resolve().parent)))

    @property
    def overrides(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())


@dataclass(frozen=True, kw_only=True)
class Comparison:
    title: str
    metric: str
    direction: Literal["min", "max"]
    entries: Sequence[Entry]
    """The runs, with the best first."""
    means: Sequence[Repeats]
    """Each setting's mean over its folds; empty unless the runs differ in their fold."""

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for entry in self.entries for key in entry.settings))

    @property
    def other_metrics(self) -> list[str]:
        names = {name for entry in self.entries for name in overall(entry.run.metrics)}
        return sorted(names - {self.metric}, key=lambda name: (not name.startswith("val_"), name))


def compare(
    runs: Sequence[RunData],
    settings: Sequence[Mapping[str, Any]] | None,
    metric: str | None,
    direction: Literal["min", "max"] | None,
) -> Comparison:
    metric = metric or _chosen_metric(runs)
    direction = direction or _direction(metric, runs)
    settings = settings or _differences(runs)
    paths = [run.folder.path.resolve() for run in runs]
    parent = Path(os.path.commonpath([path.parent for path in paths]))
    rank_by = RankBy(metric, direction)
    cost = rank_by.cost
    scores = [run.value(metric) if run.status == "finished" else None for run in runs]
    order = sorted(range(len(runs)), key=lambda i: (cost(scores[i]), cost(runs[i].value(metric))))
    shown = [{key: _as_override(value) for key, value in one.items()} for one in settings]
    states = [
        JobState(run.status, metrics={metric: score})
        for run, score in zip(runs, scores, strict=True)
    ]
    means = rank_repeats(shown, states, rank_by) if varies(shown, FOLD) else []
    tiers = [list(one.states) for one in means] or [[i] for i in order]
    ranks = {i: rank for rank, tier in enumerate(tiers, start=1) for i in tier}
    drawn = [i for i in ranks if runs[i].folder.metrics.exists()][:MAX_CURVES]
    entries = [
        Entry(
            name=str(paths[i].relative_to(parent)),
            run=runs[i],
            settings=shown[i],
            rank=ranks[i],
            score=scores[i],
            best=runs[i].best(rank_by),
            colour=f"colour-{drawn.index(i)}" if i in drawn else MUTED,
        )
        for i in ranks
    ]
    return Comparison(
        title=parent.name or "/", metric=metric, direction=direction, entries=entries, means=means
    )


def check_metric(metric: str, runs: Sequence[RunData]) -> None:
    known = sorted({name for run in runs for name in run.metrics})
    if metric not in known:
        raise UserError(
            f"No run reports '{metric}'.{did_you_mean(metric, known)} "
            f"They report: {', '.join(known) or 'nothing yet'}."
        )


def _chosen_metric(runs: Sequence[RunData]) -> str:
    chosen = (run.settings.get("validation.metric", "val_loss") for run in runs)
    return next((name for name in chosen if any(name in run.metrics for run in runs)), "loss")


def _direction(metric: str, runs: Sequence[RunData]) -> Literal["min", "max"]:
    for run in runs:
        stated = run.settings.get("validation.direction")
        if stated in ("min", "max") and run.settings.get("validation.metric") == metric:
            return stated
    return direction_of(metric, "auto", "--direction")


def _differences(runs: Sequence[RunData]) -> list[dict[str, Any]]:
    """The keys whose values differ. A key that some runs lack belongs to another option."""
    configs = [run.settings for run in runs if run.settings]
    keys = [
        key
        for key, first in (configs[0] if configs else {}).items()
        if all(key in config for config in configs)
        and any(config[key] != first for config in configs)
    ]
    return [dict(_shorten(key, run.settings[key]) for key in keys if run.settings) for run in runs]


def _shorten(key: str, value: Any) -> tuple[str, Any]:
    if key.endswith("._target_"):
        return key.removesuffix("._target_"), str(value).removeprefix("keras.optimizers.")
    return key, value


def _as_override(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return redact(value if isinstance(value, str) else json.dumps(value, default=str))

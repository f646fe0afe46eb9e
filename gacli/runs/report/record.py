"""What a report reads from a run's folder."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from gacli.errors import UserError
from gacli.runs.folder import RunFolder

# About one point to a pixel of a chart.
MOST_POINTS = 300

Point = tuple[float, float]


class Record:
    """A run in any state: a job that never started has an empty config and result."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        with _reading(folder.result):
            self.result = dict(folder.read_result())
        self.status = str(self.result.get("status", "not run"))
        self.metrics: Mapping[str, Any] = self.result.get("metrics") or {}

    @property
    def config_text(self) -> str:
        with _reading(self.folder.config):
            return self.folder.config.read_text("utf-8-sig") if self.folder.config.exists() else ""

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config, by dotted key."""
        with _reading(self.folder.config):
            return dict(_flatten(yaml.safe_load(self.config_text) or {}))

    def read_curves(self) -> dict[str, list[Point]]:
        """Each logged number against the step, thinned."""
        curves = defaultdict(list)
        with _reading(self.folder.metrics):
            for logged in self.folder.read_metrics():
                step = logged.pop("step")
                for name, value in logged.items():
                    if is_number(value):
                        curves[name].append((step, value))
        return {name: thin(points) for name, points in curves.items()}


def thin(points: Sequence[Point]) -> list[Point]:
    """Replace runs of neighbours by their mean, so that every point still counts."""
    if len(points) <= MOST_POINTS:
        return list(points)
    thinned = []
    for place in range(MOST_POINTS):
        start, end = (len(points) * edge // MOST_POINTS for edge in (place, place + 1))
        steps, values = zip(*points[start:end], strict=True)
        thinned.append((sum(steps) / len(steps), sum(values) / len(values)))
    return thinned


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, LookupError, AttributeError, yaml.YAMLError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Restore the file as gacli wrote it, or leave this run "
            "out of the report."
        ) from error

"""Which charts a page shows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gacli.runs.report.charts import Axis, Series, draw, named_axis, numeric_axis
from gacli.runs.report.comparison import Comparison
from gacli.runs.report.record import Point

# Logged numbers that describe the training and not the model. They come last, in this order.
DIAGNOSTICS = {
    "learning_rate": "learning rate",
    "examples_per_second": "examples per second",
    "gradient_norm": "gradient norm",
    "loss_scale": "loss scale",
}
FROM_ZERO = ("learning_rate", "examples_per_second")
NOT_DRAWN = ("epoch", "epoch_loss", "skipped")


@dataclass(frozen=True)
class Figure:
    title: str
    svg: str
    legend: Sequence[Series] = ()


def one_run(curves: Mapping[str, Sequence[Point]]) -> list[Figure]:
    """A chart for each metric, with training and validation together."""
    figures = []
    for name in _in_order(name.removeprefix("val_") for name in curves):
        parts = [("training", name, "colour-0"), ("validation", f"val_{name}", "colour-1")]
        series = [Series(label, curves[key], style) for label, key, style in parts if key in curves]
        figures.append(_over_steps(name, series, legend=() if name in DIAGNOSTICS else series))
    return figures


def overlaid(compared: Comparison) -> list[Figure]:
    """A chart for each logged number, with a curve for each of the best runs."""
    # The best is painted last, on top.
    drawn = [entry for entry in reversed(compared.entries) if entry.colour is not None]
    curves = [entry.run.read_curves() for entry in drawn]
    figures = []
    for name in _in_order(name for logged in curves for name in logged):
        series = [
            Series(f"{entry.name}: {entry.overrides}", logged[name], entry.style)
            for entry, logged in zip(drawn, curves, strict=True)
            if name in logged
        ]
        figures.append(_over_steps(name, series))
    return figures


def against_keys(compared: Comparison) -> list[Figure]:
    """For each swept key, a dot for each finished run."""
    figures = []
    for key in compared.keys:
        scored = [
            (entry, entry.score)
            for entry in reversed(compared.entries)
            if entry.score is not None and key in entry.settings
        ]
        if not scored:
            continue
        x_axis, places = _key_axis({entry.settings[key] for entry, _ in scored})
        points: dict[str, list[Point]] = {}
        for entry, score in scored:
            points.setdefault(entry.style, []).append((places[entry.settings[key]], score))
        names = {entry.style: f"{entry.name}: {entry.overrides}" for entry, _ in scored}
        names["muted"] = "the other runs"
        series = [Series(names[style], dots, style) for style, dots in points.items()]
        y_axis = numeric_axis([score for _, score in scored])
        figures.append(Figure(key, draw(series, x_axis, y_axis, lines=False)))
    return figures


def _key_axis(values: set[str]) -> tuple[Axis, dict[str, float]]:
    try:
        numbers = {value: float(value) for value in values}
    except ValueError:
        numbers = {}
    if len(numbers) > 6 and all(map(math.isfinite, numbers.values())):
        return numeric_axis(list(numbers.values())), numbers
    names = sorted(values, key=lambda value: (numbers.get(value, 0), value))
    return named_axis(names), {name: place for place, name in enumerate(names)}


def _over_steps(name: str, series: Sequence[Series], legend: Sequence[Series] = ()) -> Figure:
    steps, values = zip(*(point for one in series for point in one.points), strict=True)
    x_axis = numeric_axis([math.ceil(max(steps))], from_zero=True)
    y_axis = numeric_axis(values, from_zero=name in FROM_ZERO)
    return Figure(DIAGNOSTICS.get(name, name), draw(series, x_axis, y_axis), legend)


def _in_order(names: Iterable[str]) -> list[str]:
    present = set(names) - set(NOT_DRAWN)
    metrics = sorted(
        present - set(DIAGNOSTICS),
        key=lambda name: (name.removeprefix("val_") != "loss", name.removeprefix("val_"), name),
    )
    return [*metrics, *(name for name in DIAGNOSTICS if name in present)]

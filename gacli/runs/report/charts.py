"""A page's charts, as inline SVG. pygal draws them, and the page's style sheet colours them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pygal
import pygal.style
from pygal.etree import etree

from gacli.config.metric_names import overall
from gacli.runs.report.comparison import MUTED, Comparison
from gacli.runs.report.run_data import Point

WIDTH, HEIGHT = 320, 200
# Values that span more than this ratio get a logarithmic axis.
WIDE_RATIO = 50
MAX_LABELS = 6
MAX_DOTS = 30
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
class Series:
    name: str
    points: Sequence[Point]
    colour: str
    """The name of a colour in the style sheet."""


@dataclass(frozen=True)
class Axis:
    span: tuple[float, float]
    labels: Sequence[Any] = ()
    """The labels, in pygal's form. Without any, pygal chooses them."""
    logarithmic: bool = False
    """pygal's own option applies to both axes at once, so it is given the logarithms."""

    def position(self, value: float) -> float:
        return math.log10(value) if self.logarithmic else value

    def format(self, position: float) -> str:
        value = 10.0**position if self.logarithmic else position
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 and value % 1 == 0 else f"{value:.5g}"


@dataclass(frozen=True)
class Figure:
    title: str
    svg: str
    series: Sequence[Series]
    has_legend: bool = False


def run_curves(curves: Mapping[str, Sequence[Point]]) -> list[Figure]:
    """A chart for each metric, with training and validation together."""
    figures = []
    for name in _chart_order(name.removeprefix("val_") for name in curves):
        parts = [("training", name, "colour-0"), ("validation", f"val_{name}", "colour-1")]
        series = [
            Series(label, curves[key], colour) for label, key, colour in parts if key in curves
        ]
        figures.append(_step_chart(name, series, has_legend=name not in DIAGNOSTICS))
    return figures


def compared_curves(compared: Comparison) -> list[Figure]:
    """A chart for each logged number, with a curve for each of the best runs."""
    # The best is drawn last, on top.
    drawn = [entry for entry in reversed(compared.entries) if entry.colour != MUTED]
    curves = [entry.run.read_curves() for entry in drawn]
    figures = []
    for name in _chart_order(name for logged in curves for name in logged):
        series = [
            Series(f"{entry.name}: {entry.overrides}", logged[name], entry.colour)
            for entry, logged in zip(drawn, curves, strict=True)
            if name in logged
        ]
        figures.append(_step_chart(name, series))
    return figures


def metric_by_key(compared: Comparison) -> list[Figure]:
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
        x_axis, positions = _key_axis({entry.settings[key] for entry, _ in scored})
        points: dict[str, list[Point]] = {}
        for entry, score in scored:
            points.setdefault(entry.colour, []).append((positions[entry.settings[key]], score))
        names = {entry.colour: f"{entry.name}: {entry.overrides}" for entry, _ in scored}
        names[MUTED] = "the other runs"
        series = [Series(names[colour], dots, colour) for colour, dots in points.items()]
        y_axis = numeric_axis([score for _, score in scored])
        figures.append(Figure(key, draw(series, x_axis, y_axis, lines=False), series))
    return figures


def _key_axis(values: set[str]) -> tuple[Axis, dict[str, float]]:
    try:
        numbers = {value: float(value) for value in values}
    except ValueError:
        numbers = {}
    if len(numbers) > 6 and all(map(math.isfinite, numbers.values())):
        return numeric_axis(list(numbers.values())), numbers
    names = sorted(values, key=lambda value: (numbers.get(value, 0), value))
    return category_axis(names), {name: index for index, name in enumerate(names)}


def _step_chart(name: str, series: Sequence[Series], has_legend: bool = False) -> Figure:
    steps, values = zip(*(point for one in series for point in one.points), strict=True)
    # On an axis of under three steps, pygal would label fractions of a step.
    x_axis = numeric_axis([max(3, *steps)], from_zero=True)
    y_axis = numeric_axis(values, from_zero=name in FROM_ZERO)
    return Figure(DIAGNOSTICS.get(name, name), draw(series, x_axis, y_axis), series, has_legend)


def _chart_order(names: Iterable[str]) -> list[str]:
    present = set(overall(names)) - set(NOT_DRAWN)
    metrics = sorted(
        present - set(DIAGNOSTICS),
        key=lambda name: (name.removeprefix("val_") != "loss", name.removeprefix("val_"), name),
    )
    return [*metrics, *(name for name in DIAGNOSTICS if name in present)]


def numeric_axis(values: Sequence[float], *, from_zero: bool = False) -> Axis:
    low, high = min(values), max(values)
    if not from_zero and low > 0 and high > WIDE_RATIO * low:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / MAX_LABELS))
        return Axis((first, last), list(powers), logarithmic=True)
    low = min(low, 0) if from_zero else low
    # Widen a nearly flat curve's axis, so that rounding errors do not look like a trend.
    least = 1e-3 * max(abs(low), abs(high)) or 1
    return Axis((low - least, high + least) if high - low < least else (low, high))


def category_axis(names: Sequence[str]) -> Axis:
    """An axis with the names at 0, 1, 2 and so on."""
    labels = [{"value": index, "label": _printable(name)} for index, name in enumerate(names)]
    return Axis((-0.5, len(names) - 0.5), labels)


def draw(series: Sequence[Series], x_axis: Axis, y_axis: Axis, *, lines: bool = True) -> str:
    """The content of an `<svg>` of `WIDTH` by `HEIGHT`. Series N has the class `serie-N`."""
    chart = pygal.XY(
        width=WIDTH,
        height=HEIGHT,
        margin=8,
        margin_right=20,
        style=pygal.style.Style(label_font_size=11, major_label_font_size=11),
        show_legend=False,
        show_x_guides=lines,
        stroke=lines,
        dots_size=2.2 if lines else 4,
        min_scale=3,
        max_scale=MAX_LABELS,
        xrange=x_axis.span,
        range=y_axis.span,
        x_labels=x_axis.labels,
        y_labels=y_axis.labels,
        x_value_formatter=x_axis.format,
        value_formatter=y_axis.format,
        truncate_label=max(7, 42 // len(x_axis.labels)) if x_axis.labels else -1,
    )
    for one in series:
        points = [(x_axis.position(x), y_axis.position(y)) for x, y in one.points]
        chart.add("", points, show_dots=not lines or len(points) <= MAX_DOTS)
    # Unlike `render`, this adds no script and no style sheet.
    drawing: str = etree.tostring(chart.render_tree().find("g"), encoding="unicode")
    return drawing


def _printable(text: str) -> str:
    """Replace control characters, which XML cannot hold even escaped."""
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text) or " "

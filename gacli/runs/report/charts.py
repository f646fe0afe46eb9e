"""Charts as inline SVG. pygal lays them out, and the page's style sheet paints them."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pygal
import pygal.style

from gacli.runs.report.record import Point

# Values that span more than this ratio get a logarithmic axis.
WIDE_RATIO = 50
MOST_TICKS = 6
MOST_DOTS = 30


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    style: str
    """Classes of the style sheet."""


@dataclass(frozen=True)
class Axis:
    ticks: dict[float, str]
    span: tuple[float, float]
    place: Callable[[float], float] = float


def numeric_axis(values: Sequence[float], *, from_zero: bool = False) -> Axis:
    low, high = min(values), max(values)
    if not from_zero and low > 0 and high > WIDE_RATIO * low:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / MOST_TICKS))
        return Axis({power: f"{10.0**power:g}" for power in powers}, (first, last), math.log10)
    low = min(low, 0) if from_zero else low
    # Differences of rounding alone must not be magnified into a trend.
    least = 1e-3 * max(abs(low), abs(high)) or 1
    if high - low < least:
        low, high = low - least, high + least
    step = _round_step((high - low) / MOST_TICKS, whole=all(value % 1 == 0 for value in values))
    multiples = range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)
    return Axis({k * step: _tick_label(k * step) for k in multiples}, (low, high))


def named_axis(names: Sequence[str]) -> Axis:
    """The places 0, 1, 2 … of things that have no order."""
    return Axis(dict(enumerate(names)), (-0.5, len(names) - 0.5))


def draw(series: Sequence[Series], x_axis: Axis, y_axis: Axis, *, lines: bool = True) -> str:
    chart = pygal.XY(
        width=320,
        height=200,
        margin=8,
        margin_right=20,
        style=pygal.style.Style(label_font_size=11, major_label_font_size=11),
        show_legend=False,
        show_x_guides=lines,
        disable_xml_declaration=True,
        stroke=lines,
        dots_size=2.2 if lines else 4,
        xrange=x_axis.span,
        range=y_axis.span,
        x_labels=_labels(x_axis),
        y_labels=_labels(y_axis),
        truncate_label=max(7, 42 // len(x_axis.ticks)),
    )
    for one in series:
        points = [(x_axis.place(x), y_axis.place(y)) for x, y in one.points]
        chart.add("", points, show_dots=not lines or len(points) <= MOST_DOTS)
    chart.add_xml_filter(lambda root: _restyle(root, series))
    return chart.render(is_unicode=True)


def _round_step(least: float, whole: bool) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return max(step, 1) if whole else step


def _tick_label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 and value % 1 == 0 else f"{value:.5g}"


def _labels(axis: Axis) -> list[dict[str, Any]]:
    return [{"value": value, "label": _printable(label)} for value, label in axis.ticks.items()]


def _printable(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text) or " "


def _restyle(root: Any, series: Sequence[Series]) -> Any:
    """Keep only the drawing: pygal's scripts, styles and tool tips would repeat in every chart."""
    root[:] = root.findall("g")
    del root.attrib["id"]
    for node in list(root.iter()):
        node[:] = [child for child in node if _is_drawn(child)]
        for name in {"d", "x", "y", "cx", "cy"} & set(node.attrib):
            node.set(name, re.sub(r"(\.\d)\d+(?![\de])", r"\1", node.get(name)))
        if match := re.match(r"series serie-(\d+)", node.get("class", "")):
            one = series[int(match[1])]
            node.set("class", f"series {one.style}")
            title = node.makeelement("title", {})
            title.text = _printable(one.name)
            node.insert(0, title)
    return root


def _is_drawn(node: Any) -> bool:
    if node.tag == "g":
        return any(_is_drawn(child) for child in node)
    return node.tag in ("path", "circle", "text")

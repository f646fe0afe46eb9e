"""Learn how each column of numbers, categories or dates becomes features, and apply that."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import tensorflow as tf

Kind = Literal["number", "category", "date"]

DAY_SECONDS = 86_400
YEAR_SECONDS = 365.2425 * DAY_SECONDS
WEEKDAYS = ("Thu", "Fri", "Sat", "Sun", "Mon", "Tue", "Wed")  # From the first day of 1970.


@dataclass(frozen=True)
class NumberColumn:
    kind: ClassVar[Kind] = "number"

    name: str
    mean: float
    deviation: float
    flag_missing: bool

    @property
    def width(self) -> int:
        return 1 + self.flag_missing

    def prepare(self, values: np.ndarray) -> np.ndarray:
        return values

    def encode(self, values: np.ndarray) -> np.ndarray:
        missing = np.isnan(values)
        scaled = np.where(missing, 0, (values - self.mean) / self.deviation)
        return np.stack([scaled, missing] if self.flag_missing else [scaled], axis=1)

    def serve(self, values: tf.Tensor) -> tf.Tensor:
        """`encode` in TensorFlow's operations."""
        missing = tf.math.is_nan(values)
        scaled = tf.cast((values - self.mean) / self.deviation, tf.float32)
        flag = [tf.cast(missing, tf.float32)] if self.flag_missing else []
        return tf.stack([tf.where(missing, 0.0, scaled), *flag], axis=1)

    def preview(self, features: np.ndarray) -> str:
        return "missing" if features[1:].any() else f"{features[0]:+.3f}"


@dataclass(frozen=True)
class CategoryColumn:
    kind: ClassVar[Kind] = "category"

    name: str
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def prepare(self, values: np.ndarray) -> np.ndarray:
        return pd.Index(self.categories, object).get_indexer(pd.Index(values, object))

    def encode(self, codes: np.ndarray) -> np.ndarray:
        return codes[:, None] == np.arange(len(self.categories))

    def serve(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.equal(values[:, None], self.categories), tf.float32)

    def preview(self, features: np.ndarray) -> str:
        return repr(self.categories[features.argmax()]) if features.any() else "unknown"


@dataclass(frozen=True)
class DateColumn:
    """The time as a scaled number, the weekday one-hot, and each cycle as a sine and a cosine."""

    kind: ClassVar[Kind] = "date"

    name: str
    mean: float
    deviation: float
    """Both in seconds since 1970."""
    flag_missing: bool
    has_times: bool

    @property
    def _trend(self) -> NumberColumn:
        return NumberColumn(self.name, self.mean, self.deviation, self.flag_missing)

    @property
    def _periods(self) -> list[float]:
        return [YEAR_SECONDS, DAY_SECONDS][: 1 + self.has_times]

    @property
    def width(self) -> int:
        return self._trend.width + len(WEEKDAYS) + 2 * len(self._periods)

    def prepare(self, times: np.ndarray) -> np.ndarray:
        return _as_seconds(times)

    def encode(self, seconds: np.ndarray) -> np.ndarray:
        weekday = np.floor(seconds[:, None] / DAY_SECONDS) % 7 == np.arange(7)
        angles = 2 * math.pi * (seconds[:, None] / self._periods % 1)
        cycles = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        return np.hstack([self._trend.encode(seconds), weekday, cycles])

    def serve(self, seconds: tf.Tensor) -> tf.Tensor:
        """`encode` in operations that ONNX and LiteRT have too. LiteRT has only float32."""
        periods = tf.constant(self._periods, seconds.dtype)
        turns = (seconds[:, None] - periods * tf.floor(seconds[:, None] / periods)) / periods
        days = tf.floor(seconds[:, None] / DAY_SECONDS)
        weekday = tf.cast(days - 7 * tf.floor(days / 7), tf.float32) == np.arange(7, dtype="f")
        angles = 2 * math.pi * tf.cast(turns, tf.float32)
        cycles = tf.concat([tf.sin(angles), tf.cos(angles)], axis=1)
        cycles = tf.where(tf.math.is_nan(cycles), 0.0, cycles)
        return tf.concat([self._trend.serve(seconds), tf.cast(weekday, tf.float32), cycles], axis=1)

    def preview(self, features: np.ndarray) -> str:
        trend, weekday, cycles = np.split(features, np.cumsum([self._trend.width, 7]))
        if not weekday.any():
            return "missing"
        year, *day = np.arctan2(*np.split(cycles, 2)) / (2 * math.pi) % 1
        shares = [
            f"{round(year, 2) % 1:.0%} of the year",
            *(f"{share:.0%} of the day" for share in day),
        ]
        return f"({trend[0]:+.3f}, {WEEKDAYS[weekday.argmax()]}, {', '.join(shares)})"


Column = NumberColumn | CategoryColumn | DateColumn


def kind_of(values: np.ndarray) -> Kind:
    return (
        "category" if values.dtype == object else "date" if values.dtype.kind == "M" else "number"
    )


def learn_column(name: str, values: np.ndarray) -> Column:
    match kind_of(values):
        case "category":
            # In order of appearance, so the weights do not depend on spelling, as TRUE or WAHR.
            return CategoryColumn(name, list(dict.fromkeys(values)))
        case "date":
            trend = learn_scaling(name, seconds := _as_seconds(values))
            return DateColumn(**vars(trend), has_times=bool((seconds % DAY_SECONDS > 0).any()))
        case "number":
            return learn_scaling(name, values)


def learn_scaling(name: str, values: np.ndarray) -> NumberColumn:
    known = values[~np.isnan(values)]
    # A constant column's computed deviation is rounding noise, and not always 0.
    deviation = float(known.std()) if len(known) and np.ptp(known) else 1.0
    mean = float(known.mean()) if len(known) else 0.0
    return NumberColumn(name, mean, deviation, flag_missing=len(known) < len(values))


def saved_column(fields: dict[str, Any]) -> Column:
    if "categories" in fields:
        return CategoryColumn(**fields)
    return DateColumn(**fields) if "has_times" in fields else NumberColumn(**fields)


def _as_seconds(times: np.ndarray) -> np.ndarray:
    return (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")

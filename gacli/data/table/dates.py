"""Read a sheet's dates, whether they were written 2024-03-01, 1.3.24 or March 1st, 2024."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from gacli.data.table.numbers import MISSING, refuse_cells
from gacli.data.table.sheet import Sheet

_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# The clock time is taken as it is written, so a time zone is passed over.
_CELL = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]*\s+)?(?P<date>.{5,30}?)"
    r"(?:(?:t|,?\s+(?:at\s+)?)(?P<hour>[01]?[0-9]|2[0-3]):(?P<minute>[0-5][0-9])"
    r"(?::(?P<second>[0-5][0-9])(?:[.,][0-9]+)?)?\s*(?:(?P<half>[ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?(?:[+-][0-9]{2}(?::?[0-9]{2})?)?)?$"
)
# These bring a date to three words between single spaces.
_REWRITES = (
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})$", r"\1 \2 \3"),
    (r"(?<=[0-9])(?:st|nd|rd|th)\b(?: of)?", ""),
    (f"({_MONTH})[a-z]*", r" \1 "),
    (r"[-/.,\s年月日]+", " "),
)
_CERTAIN = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_BY_ORDER = {
    "day_first": ("%d %m %Y", "%d %m %y"),
    "month_first": ("%m %d %Y", "%m %d %y"),
    "year_first": ("%y %m %d",),
}
_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class DateReadings:
    """A column's cells as times under each order of day and month: NaT where they are none."""

    by_order: dict[str, np.ndarray]
    missing: np.ndarray

    @property
    def valid(self) -> np.ndarray:
        return ~np.isnat(np.array(list(self.by_order.values()))).all(axis=0)

    @property
    def possible_orders(self) -> list[str]:
        valid = self.valid
        return [order for order, times in self.by_order.items() if not np.isnat(times[valid]).any()]


def looks_like_dates(cells: pd.Series, order: str | None) -> bool:
    readings = read_each_order(cells[cells != ""].head(_SAMPLE_SIZE), order)
    return bool(readings.valid.any() and 2 * readings.valid.sum() >= (~readings.missing).sum())


def read_each_order(cells: pd.Series, order: str | None) -> DateReadings:
    """`order` is the one that the user set, if any."""
    codes, distinct = pd.factorize(cells)
    text = pd.Series(distinct, dtype=object).str.lower()
    parts = text.str.extract(_CELL).astype(object)
    hour, minute, second = (
        parts[unit].astype(float).fillna(0) for unit in ("hour", "minute", "second")
    )
    hour = hour.where(parts["half"].isna(), hour % 12 + 12 * (parts["half"] == "p"))
    clock = (3600 * hour + 60 * minute + second).to_numpy(np.int64).astype("timedelta64[s]")

    day_codes, days = pd.factorize(parts["date"].fillna(""))
    written = words = pd.Series(days, dtype=object)
    for pattern, replacement in _REWRITES:
        words = words.str.replace(pattern, replacement, regex=True)
    words = words.str.strip()
    words = words.where(words.str.count(" ") == 2, "")  # pandas would read "today".

    def parse(formats: Iterable[str], found: np.ndarray) -> np.ndarray:
        for format in formats:
            times = pd.to_datetime(words, format=format, errors="coerce").to_numpy("datetime64[s]")
            found = np.where(np.isnat(found), times, found)
        return found

    certain = parse(_CERTAIN, np.full(len(words), "NaT", "datetime64[s]"))
    # 24-03-01 may be a shortened ISO date. With other separators, few put the year first.
    may_be_iso = order == "year_first" or written.str.fullmatch(r"\d\d-\d\d-\d\d").any()
    by_order = {
        name: (parse(formats, certain)[day_codes] + clock)[codes]
        for name, formats in _BY_ORDER.items()
        if name != "year_first" or may_be_iso
    }
    return DateReadings(by_order, text.isin((*MISSING, "nat")).to_numpy(bool)[codes])


def order_in_use(columns: Iterable[DateReadings]) -> str | None:
    """The order of the columns that can be read in only one way, if they agree."""
    shown = {orders[0] for column in columns if len(orders := column.possible_orders) == 1}
    return shown.pop() if len(shown) == 1 else None


def settle_dates(
    sheet: Sheet, name: str, readings: DateReadings, order: str | None, remedy: str
) -> np.ndarray:
    """Return the column's times, with NaT where they are missing, or name a cell in doubt.

    `order` decides only what the column itself leaves open.
    """
    valid, refuse = readings.valid, partial(refuse_cells, sheet, name)
    refuse(~valid & ~readings.missing, f"is not a date. Write it like 2024-03-01{remedy}.")
    if not (orders := readings.possible_orders):
        usual = min(readings.by_order.values(), key=lambda times: np.isnat(times).sum())
        refuse(valid & np.isnat(usual), "has another order of day and month than its column.")
    if order in orders:
        return readings.by_order[order]
    times = readings.by_order[orders[0]]
    for other in orders[1:]:
        two_ways = valid & (times != readings.by_order[other])
        one, another = (readings.by_order[o][two_ways.argmax()] for o in (orders[0], other))
        refuse(
            two_ways,
            f"could be {one.astype('datetime64[D]')} or {another.astype('datetime64[D]')}. Set "
            f"dataset.date_order to {' or '.join(orders)}, or write the dates like 2024-03-01.",
        )
    return times

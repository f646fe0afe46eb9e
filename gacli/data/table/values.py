"""Turn a sheet's cells into numbers, dates and categories, as the training file's were."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from gacli.cluster.host import usable_cores
from gacli.data.ids import plain_id
from gacli.data.labels import look_unique
from gacli.data.table import dates, numbers
from gacli.data.table.columns import Kind
from gacli.data.table.sheet import Sheet

MAX_TYPOS = 10
OTHER_REMEDIES = ", empty it, or list the column in dataset.categorical or dataset.ignore"

# With the last two, the cells decide the kind.
Wanted = Kind | Literal["any", "not_date"]


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How a run's files write their values. The training file shows it, and `data.json` keeps it.

    It settles what a later file leaves in doubt, so a cell keeps its meaning from training.
    """

    decimal: str | None = None
    """The key `dataset.decimal`."""
    date_order: str | None = None
    """The key `dataset.date_order`, else the order that all columns agree on."""
    marks: dict[str, str] = field(default_factory=dict)
    """Each column's decimal mark, where the file showed one."""
    date_orders: dict[str, str] = field(default_factory=dict)
    """The same for the order of day and month."""
    percents: dict[str, str] = field(default_factory=dict)
    """Whether "all", "none" or "any" of each column's numbers have a percent sign."""
    text_labels: list[str] = field(default_factory=list)
    """The label columns that hold more than numbers, so that their 01 is not the class 1."""

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Self:
        return cls(**{field.name: keys[field.name] for field in fields(cls) if field.name in keys})

    def to_keys(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}


class Values(NamedTuple):
    columns: dict[str, np.ndarray]
    """float64 with NaN where missing, datetime64 with NaT, or strings."""
    notation: Notation
    """The given one, with what this file showed."""


def read_values(
    sheet: Sheet, kinds: Mapping[str, Wanted], known: Notation, check_percents: bool = True
) -> Values:
    as_numbers, as_dates = _read_cells(sheet, kinds, known.date_order)
    written = {
        name: one for name, one in as_numbers.items() if sheet.column(name) not in sheet.typed
    }
    in_use = numbers.marks_in_use(written.values())
    # A file that contradicts the training file was saved elsewhere, and must show its own mark.
    is_alike = all(
        known.marks[n] in written[n].possible_marks for n in written.keys() & known.marks
    )
    order = known.date_order or dates.order_in_use(as_dates.values())

    def likely_marks(name: str, column: str) -> set[str]:
        if name not in written:
            return {"point"}
        if known.decimal:
            return (in_use or {known.decimal}) & {known.decimal}
        if is_alike and name in known.marks:
            return {known.marks[name]}
        has_commas_between = sheet.source.delimiter in (",", None)
        if not in_use and has_commas_between and not sheet.cells[column].str.contains(",").any():
            return {"point"}
        return in_use

    columns, marks, orders, percents = {}, {}, {}, {}
    for name, kind in kinds.items():
        column = sheet.column(name)
        remedy = OTHER_REMEDIES if kind in ("any", "not_date") else ""
        if times := as_dates.get(name):
            own_order = known.date_orders.get(name, order)
            columns[name] = dates.settle_dates(sheet, column, times, own_order, remedy)
            if len(shown := times.possible_orders) == 1:
                orders[name] = shown[0]
        elif readings := as_numbers.get(name):
            likely = likely_marks(name, column) if len(readings.possible_marks) == 2 else set()
            columns[name], mark = numbers.settle(sheet, column, readings, likely, remedy)
            if name in written and (mark or len(in_use) == 1):
                marks[name] = mark or max(in_use)
            if check_percents:
                trained = known.percents.get(name)
                percents[name] = numbers.check_percents(sheet, column, readings, trained)
        else:
            # Equal cells are then one string, which is hashed once.
            codes, distinct = pd.factorize(sheet.cells[column])
            columns[name] = np.asarray(distinct, object)[codes]
    learned = replace(known, date_order=order, marks=marks, date_orders=orders, percents=percents)
    return Values(columns, learned)


def _read_cells(
    sheet: Sheet, kinds: Mapping[str, Wanted], date_order: str | None
) -> tuple[dict[str, numbers.Readings], dict[str, dates.DateReadings]]:
    """Decide which columns hold numbers and which dates, and read each in every possible way."""
    as_numbers, as_dates = {}, {}
    by_name = {name: sheet.cells[sheet.column(name)] for name in kinds}
    wanted = [name for name, kind in kinds.items() if kind in ("number", "any", "not_date")]
    with ThreadPoolExecutor(usable_cores()) as pool:  # Arrow lets go of the interpreter lock.
        found = pool.map(numbers.read_both_ways, map(by_name.get, wanted))
        read = dict(zip(wanted, found, strict=True))
    for name, kind in kinds.items():
        cells = by_name[name]
        if readings := read.pop(name, None):
            # Identifiers such as tickets are often mostly digits, and are no numbers to correct.
            texts = cells[~readings.numeric & ~readings.missing]
            is_identifier = texts.nunique() > MAX_TYPOS and look_unique(cells.tolist())
            if kind == "number" or (readings.is_mostly_numbers and not is_identifier):
                as_numbers[name] = readings
                continue
        if kind == "date" or (kind == "any" and dates.looks_like_dates(cells, date_order)):
            as_dates[name] = dates.read_each_order(cells, date_order)
    return as_numbers, as_dates


def respelled(cells: np.ndarray, categories: list[str]) -> np.ndarray:
    """Spell a later file's categories as training did, such as True for TRUE, or 7 for 7.0."""
    if not (unknown := set(cells).difference(categories)):
        return cells
    by_id: dict[str, list[str]] = {}
    for category in categories:
        by_id.setdefault(plain_id(category), []).append(category)
    known = {cell: own[0] for cell in unknown if len(own := by_id.get(plain_id(cell), [])) == 1}
    return np.array([known.get(cell, cell) for cell in cells], object)

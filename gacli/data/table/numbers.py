"""Read a sheet's numbers, whether they were written 1234.5, 1,234.5 or 1.234,5."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from gacli.data.table.sheet import Sheet
from gacli.errors import UserError

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "–", "—")

_SPACES = " \u00a0\u202f'’"
_CURRENCY = "[$€£¥₹]"
# Each decimal mark, and what may separate thousands beside it.
_MARKS = {"point": (".", f"[,{_SPACES}]"), "comma": (",", f"[.{_SPACES}]")}


@dataclass(frozen=True)
class Readings:
    """A column's cells as numbers under each decimal mark: NaN where they are none."""

    by_mark: dict[str, np.ndarray]
    missing: np.ndarray
    percent: np.ndarray
    """Whether each cell ends in a percent sign."""

    @cached_property
    def numeric(self) -> np.ndarray:
        return ~(np.isnan(self.by_mark["point"]) & np.isnan(self.by_mark["comma"]))

    @property
    def is_mostly_numbers(self) -> bool:
        return bool(self.numeric.any() and 2 * self.numeric.sum() >= (~self.missing).sum())

    @cached_property
    def possible_marks(self) -> set[str]:
        wanted = self.numeric
        return {mark for mark, one in self.by_mark.items() if not (np.isnan(one) & wanted).any()}


def read_both_ways(cells: pd.Series) -> Readings:
    codes, distinct = pd.factorize(cells)
    text = pd.Series(distinct)
    missing = text.str.lower().isin(MISSING).to_numpy(bool)
    text = text.str.replace("−", "-")
    if text.str.contains(_CURRENCY).any() and text.str.extract(f"({_CURRENCY})")[0].nunique() == 1:
        text = text.str.replace(f"[ \u00a0]*{_CURRENCY}[ \u00a0]*", "", regex=True)
    percent = text.str.endswith("%").to_numpy(bool)
    # As an exponent, 12.3% is exactly the number that 0.123 is.
    text = text.str.replace("[ \u00a0]*%$", "e-2", regex=True)

    by_mark = {}
    for name, (mark, separator) in _MARKS.items():
        whole = f"[0-9]+|[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+"
        pattern = f"[+-]?(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
        valid = text.str.fullmatch(pattern).to_numpy(bool)
        plain = text[valid].str.replace(separator, "", regex=True).str.replace(mark, ".")
        values = np.full(len(text), np.nan)
        values[valid] = [float(number) for number in plain.tolist()]
        by_mark[name] = values[codes]
    return Readings(by_mark, missing[codes], percent[codes])


def marks_in_use(columns: Iterable[Readings]) -> set[str]:
    """Return the decimal marks of the columns that can be read in only one way."""
    possible = [column.possible_marks for column in columns]
    return set().union(*(marks for marks in possible if len(marks) == 1))


def settle(
    sheet: Sheet, name: str, readings: Readings, likely: set[str], remedy: str
) -> tuple[np.ndarray, str | None]:
    """Return the column's numbers, with NaN where they are missing, or name a cell in doubt.

    The `likely` marks decide only what the column itself leaves open. Also returns the decimal
    mark, if the column has shown or needed one.
    """
    refuse = partial(refuse_cells, sheet, name)
    refuse(~readings.numeric & ~readings.missing, f"is not a number. Correct it{remedy}.")
    marks = readings.possible_marks
    if not marks:
        usual = min(readings.by_mark.values(), key=lambda values: np.isnan(values).sum())
        refuse(readings.numeric & np.isnan(usual), "has another decimal mark than its column.")
    point, comma = readings.by_mark["point"], readings.by_mark["comma"]
    if len(marks) == 2 and (two_ways := readings.numeric & (point != comma)).any():
        marks, first = likely, two_ways.argmax()
        if len(marks) != 1:
            refuse(
                two_ways,
                f"could be {point[first]:g} or {comma[first]:g}. "
                "Set dataset.decimal to the file's decimal mark, point or comma.",
            )
    values = readings.by_mark[max(marks)]
    refuse(np.abs(values) > np.finfo(np.float32).max, "is too large for float32.")
    return values + 0.0, max(marks) if len(marks) == 1 else None  # "-0" is 0


def check_percents(sheet: Sheet, name: str, readings: Readings, trained: str | None) -> str:
    """Refuse 12 beside 12%, in one column or across a run's files: it may be 12% or 1200%.

    Returns whether "all" or "none" of the numbers have the sign, or "any" if all are zeros.
    """
    counts = readings.numeric & (readings.by_mark["point"] != 0) & (readings.by_mark["comma"] != 0)
    signed, plain = counts & readings.percent, counts & ~readings.percent
    if trained == "any" or not counts.any():
        return trained or "any"
    usual = trained or ("all" if signed.sum() >= plain.sum() else "none")
    others = "the training file's numbers" if trained else "other numbers in its column"
    remedy = "" if trained else " If 12% is to mean 0.12 here, list the column in dataset.numbers."
    problem = "has no percent sign" if usual == "all" else "has a percent sign"
    refuse_cells(
        sheet,
        name,
        plain if usual == "all" else signed,
        f"{problem}, unlike {others}, so their units may differ. Write them alike.{remedy}",
    )
    return usual


def refuse_cells(sheet: Sheet, name: str, bad: np.ndarray, problem: str) -> None:
    """Name the first bad cell of a column, if there is one."""
    if bad.any():
        first = int(bad.argmax())
        raise UserError(f"{sheet.place(first, name)}: '{sheet.cells[name][first][:80]}' {problem}")

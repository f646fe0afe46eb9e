"""Writes CSV and TSV files in which users' text stays text when a spreadsheet opens them."""

import csv
import re
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, TextIO

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class RowWriter:
    """A `csv.writer` that guards every cell, in the header too. Open the file with `newline=""`."""

    def __init__(self, file: TextIO, delimiter: str = ",") -> None:
        # Before Python 3.13, a cell's carriage return is quoted only if lines end with one. Left
        # bare, it would start a new row, whose first cell could be a formula.
        lines = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
        self._writer = csv.writer(lines, delimiter=delimiter, lineterminator="\r\n")

    def writerow(self, cells: Iterable[Any]) -> None:
        self._writer.writerow(map(_as_text, cells))

    def write_columns(self, columns: Iterable[Sequence[Any]]) -> None:
        guarded = (one if {*map(type, one)} == {float} else map(_as_text, one) for one in columns)
        self._writer.writerows(zip(*guarded, strict=True))


def _as_text(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not NUMBER.fullmatch(value) else value

"""Find the header of a delimited file or a worksheet, and check the rows below it."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gacli.errors import UserError
from gacli.records.options import ReadOptions, clean, match_name, no_such_column, quoted

SEARCH_LINES = 100
NO_HEADER = (
    "If the file has no header, name its columns with 'dataset.columns=[a,b,c]', or number them "
    "from 0 with dataset.header=false."
)
_NUMBER = re.compile(r"[-+−]?[.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?%?")

# A file's first rows under each delimiter that it may have: their cells, and their last lines.
Head = Mapping[str, list[tuple[list[str], int]]]
# Each row's number, as a spreadsheet shows it, and its cells.
Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Expected:
    """The columns that a reader looks for, which tell the header from a title above it."""

    wanted: Sequence[str] = ()
    """The file must have each of these."""
    likely: Sequence[str] = ()
    label: str | None = None
    """A file with no header may lack this one of `dataset.columns`."""


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    row: int
    """0 when the file has none."""
    last_line: int
    below: list[list[str]]
    """The first rows of data."""
    has_title: bool = False

    def holds(self, wanted: Sequence[str]) -> bool:
        return all(match_name(name, self.names) is not None for name in wanted)

    @property
    def spans_a_table(self) -> bool:
        """Whether it and the rows below have the same several cells, as prose would not."""
        widths = [len(cells) for cells in self.below] or [len(self.names)]
        return 1 < len(self.names) == statistics.mode(widths) >= max(widths)


@dataclass(frozen=True)
class Grid:
    """A delimited file or a worksheet, open at its first row of data."""

    header: Header
    rows: Rows
    has_plain_quotes: bool = False
    typed: set[int] = field(default_factory=set)
    """The columns in which a worksheet held numbers. It fills as the rows are read."""
    read_at_once: Callable[[], list[Any] | None] = lambda: None
    """Gives Arrow's columns of the same cells, if each line below the header is a plain row."""


def find_header(path: Path, head: Head, expected: Expected, options: ReadOptions) -> Header:
    header = likeliest_header(path, head, [*expected.wanted, *expected.likely])
    known = options.columns or (header.names if options.header is not False else ())
    wanted = [*expected.wanted, *(name for name in expected.likely if match_name(name, known))]
    is_header = header.holds(wanted) and not _looks_like_data(header, wanted)
    if options.header is True and options.columns:
        names = _fitting(path, options.columns, len(header.names), expected.label)
        header = replace(header, names=names)
    elif options.header is False or (options.columns and not (is_header and wanted)):
        header = _without_header(path, head, options.columns, expected.label)
    elif options.header == "auto" and not is_header and header.holds(wanted):
        raise UserError(
            f"'{path}', row {header.row}: {quoted(header.names)} looks like data, and not like a "
            f"header. {NO_HEADER} If that row is the header, set dataset.header=true."
        )
    for name in wanted:
        if match_name(name, header.names) is None:
            remedy = NO_HEADER if options.header == "auto" and not options.columns else ""
            if len(header.names) == 1 and header.delimiter:
                remedy = f"If the cells are not told apart, set dataset.delimiter. {remedy}"
            raise no_such_column(path, name, header.names, remedy)
    if len(set(names := [*filter(None, header.names)])) < len(names):
        twice = statistics.mode(names)
        raise UserError(f"'{path}', row {header.row}: two columns are named '{twice}'.")
    return header


def likeliest_header(path: Path, head: Head, wanted: Sequence[str]) -> Header:
    """Return the first row that has the wanted names and is as wide as the rows below it."""
    ranked = []
    for delimiter, parsed in head.items():
        rows = [
            (names, i, line) for i, (cells, line) in enumerate(parsed) if (names := trim(cells))
        ]
        for place, (names, index, line) in enumerate(rows):
            rest = [cells for cells, *_ in rows[place + 1 :]]
            below = statistics.median_low(map(len, rest or [names]))
            fits = len(names) >= below and (sum(map(bool, names)) > 1 or below == 1)
            folded = {name.casefold() for name in names}
            found = sum(name.casefold() in folded for name in clean(wanted))
            # Under the wrong delimiter, every row is one cell wide.
            rank = (found, fits and below > 1, fits, -index, min(below, len(names)))
            ranked.append((rank, Header(names, delimiter, index + 1, line, rest, place > 0)))
    if not ranked:
        raise UserError(f"'{path}' is empty.")
    return max(ranked, key=lambda candidate: candidate[0])[1]


def _looks_like_data(header: Header, wanted: Sequence[str]) -> bool:
    """Whether most of a row's cells, the wanted ones included, are like the cells below them."""
    names = header.names
    if all(name.isdecimal() and len(name) < 9 for name in names) and all(
        int(second) == int(first) + 1 for first, second in itertools.pairwise(names)
    ):
        return False  # Numbered columns, or years.
    # Joined files repeat their header.
    rows, alike = [row for row in header.below if row != names], []
    for place, name in enumerate(names):
        cells = [row[place] for row in rows if len(row) > place and row[place]]
        is_numeric = 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells)
        if name in cells or (is_numeric and _NUMBER.fullmatch(name)):
            alike.append(name)
        elif is_numeric and name:
            return False
    return 2 * len(alike) > max(len(names), 2) and all(match_name(n, alike) for n in wanted)


def usual_rows(parsed: list[tuple[list[str], int]]) -> list[list[str]]:
    """Return the rows of the commonest width, if the delimiter divides them at all."""
    rows = [cells for cells, _ in parsed if any(cells)]
    width = statistics.mode([*map(len, rows)] or [1])
    return [cells for cells in rows if len(cells) == width > 1]


def _without_header(path: Path, head: Head, columns: Sequence[str], label: str | None) -> Header:
    # Where they tie, commas are the decimal marks of a file with another delimiter.
    delimiter = max(reversed([*head]), key=lambda one: len(usual_rows(head[one])))
    rows = usual_rows(head[delimiter]) or [["one cell"]]
    # Empty cells at the end of every row are trailing delimiters, unless they are named.
    width = max(len(trim(cells)) for cells in rows)
    if label is None and width < len(columns) <= len(rows[0]):
        width = len(columns)
    names = _fitting(path, columns or list(map(str, range(width))), width, label)
    return Header(names, delimiter, 0, 0, [])


def _fitting(path: Path, columns: Sequence[str], width: int, label: str | None) -> list[str]:
    names = clean(columns)
    if label and width == len(names) - 1:
        names = [name for name in names if name != match_name(label, names)]
    if width != len(names):
        raise UserError(
            f"'{path}' has {width} columns, and dataset.columns names {len(columns)}: "
            f"{quoted(columns)}. Name each column, or set dataset.delimiter."
        )
    return names


def trim(cells: list[str]) -> list[str]:
    """Drop the empty cells at a row's end."""
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]


def checked_rows(path: Path, rows: Rows, header: Header, skip_repeats: bool = True) -> Rows:
    """Leave out empty rows, and the header where joined files repeat it. Refuse ragged rows."""
    names, width = header.names, len(header.names)
    repeat = names if header.row and skip_repeats else None
    for number, cells in rows:
        if not any(cells):
            continue
        if len(cells) < width:
            raise UserError(
                f"'{path}', row {number}, column '{names[len(cells)]}': the row ends after "
                f"{len(cells)} of {width} cells. Complete it, or remove it if it is a note."
            )
        if len(cells) > width:
            if any(cells[width:]):
                raise UserError(
                    f"'{path}', row {number}, column {len(trim(cells))}: the header has only "
                    f"{width} columns. Name the column, or put quotes around cells that hold the "
                    "delimiter."
                )
            cells = cells[:width]
        if cells != repeat:
            yield number, cells

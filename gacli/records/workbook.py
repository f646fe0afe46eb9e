"""Read a sheet of an Excel workbook as the rows of text that its CSV file would hold."""

import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, time
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

from gacli.errors import UserError
from gacli.records.header import (
    SEARCH_LINES,
    Expected,
    Grid,
    Head,
    Header,
    Rows,
    checked_rows,
    find_header,
    trim,
)
from gacli.records.options import ReadOptions, as_written, clean, match_name, quoted
from gacli.records.streams import damaged, limit_expansion, open_seekable


@contextmanager
def open_workbook(path: Path, expected: Expected, options: ReadOptions) -> Iterator[Grid]:
    import openpyxl

    with ExitStack() as stack:
        file = stack.enter_context(open_seekable(path))

        @cache
        def load(values_only: bool) -> Any:
            with _reading(path):
                size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
                limit_expansion(path, size, path.stat().st_size, "Save it as CSV")
                book = openpyxl.load_workbook(
                    file, read_only=True, data_only=values_only, keep_links=False
                )
            stack.callback(book.close)
            return book

        def head_of(name: str) -> Head:
            rows = itertools.islice(_values(path, load, name), SEARCH_LINES)
            texts = [trim(clean(map(as_text, row))) for row in rows]
            width = max(map(len, texts), default=0)
            return {"": [(_padded(cells, width), i + 1) for i, cells in enumerate(texts)]}

        name, header = _choose_sheet(path, load(False), head_of, expected, options)
        typed: set[int] = set()
        tidy = as_written if options.exact_cells else clean

        def rows() -> Rows:
            below = itertools.islice(_values(path, load, name), header.row, None)
            for number, row in enumerate(below, start=header.row + 1):
                typed.update(i for i, value in enumerate(row) if isinstance(value, float | Decimal))
                yield number, _padded(tidy(map(as_text, row)), len(header.names))

        yield Grid(header, checked_rows(path, rows(), header), typed=typed)


def _choose_sheet(
    path: Path, book: Any, head_of: Callable[[str], Head], expected: Expected, options: ReadOptions
) -> tuple[str, Header]:
    """Take `dataset.sheet`, else the only visible sheet that has the expected columns."""
    names = [sheet.title for sheet in book.worksheets]
    if options.sheet and (name := match_name(options.sheet, names)):
        return name, find_header(path, head_of(name), expected, options)
    heads = {
        one.title: head_of(one.title) for one in book.worksheets if one.sheet_state == "visible"
    }
    heads = {name: head for name, head in heads.items() if any(cells for cells, _ in head[""])}
    if not heads:
        raise UserError(f"'{path}' is empty.")
    if len(heads) == 1:  # A later file's only sheet may have any name.
        name, head = heads.popitem()
        return name, find_header(path, head, expected, options)
    if options.sheet:
        raise UserError(f"'{path}' has no sheet '{options.sheet}'. Its sheets are {quoted(names)}.")
    headers = {}
    for name, head in heads.items():
        with suppress(UserError):
            header = find_header(path, head, expected, options)
            if expected.wanted or any(match_name(one, header.names) for one in expected.likely):
                headers[name] = header
    if len(headers) != 1:
        problem = "each could hold the data" if headers else "none has the columns to read"
        raise UserError(
            f"'{path}' has the sheets {quoted([*(headers or heads)])}, and {problem}. Name one in "
            "dataset.sheet, or save it as a file of its own."
        )
    return headers.popitem()


def _values(path: Path, load: Callable[[bool], Any], name: str) -> Iterator[list[Any]]:
    """Yield a sheet's rows. openpyxl gives formulas or their results, so results are read apart."""

    def cells(values_only: bool) -> Iterator[tuple[int, Any]]:
        sheet = load(values_only)[name]
        sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet.
        rows = enumerate(sheet.iter_rows())
        while True:
            with _reading(path):
                batch = list(itertools.islice(rows, SEARCH_LINES))
            if not batch:
                return
            yield from batch

    results = cells(True)
    for index, row in cells(False):
        if formulas := [i for i, cell in enumerate(row) if cell.data_type == "f"]:
            row = next(found for at, found in results if at == index)
        for cell in (row[i] for i in formulas):
            if cell.value is None and cell.data_type == "n":
                raise UserError(
                    f"'{path}', sheet '{name}', cell {cell.coordinate}: the formula has no saved "
                    "result. Open the workbook in a spreadsheet program, and save it."
                )
        yield list(map(_value_of, row))


def _value_of(cell: Any) -> Any:
    """A percentage keeps its sign, so that 12% beside a plain 12 is noticed, as in CSV."""
    if type(cell.value) in (int, float) and cell.number_format.endswith("%"):
        return _Percent(Decimal(repr(cell.value)).scaleb(2))
    return cell.value


class _Percent(Decimal):
    def __str__(self) -> str:
        return f"{self:f}%"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            yield
    except UserError:
        raise
    except Exception as error:  # openpyxl lets through whatever damaged XML causes.
        raise damaged(path, "Excel", error) from error


def as_text(value: Any) -> str:
    """Write a typed value as a CSV file would have it."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))

"""Read CSV, TSV and the like, however a spreadsheet or a script wrote them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal
from unicodedata import is_normalized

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
    usual_rows,
)
from gacli.records.options import ReadOptions, as_written, clean
from gacli.records.streams import MAX_LINE_CHARACTERS, read_lines

DELIMITERS = ",;\t|"
# Scripts join cells with these and quote nothing, since texts seldom hold them.
OFTEN_UNQUOTED = "\t|"
PLAIN_LINES = 20_000

# Quotes are plain text, or they enclose whole cells, or also delimiters and line breaks.
Quoting = Literal["plain", "cells", "csv"]

_Tidy = Callable[[list[str]], list[str]]

_INSIDE = r'(?:[^"]++|"")*+'
_WHOLE, _OPENING, _MIDDLE, _CLOSING = (
    re.compile(form).fullmatch for form in (f'"{_INSIDE}"', f'"{_INSIDE}', _INSIDE, f'{_INSIDE}"')
)

csv.field_size_limit(MAX_LINE_CHARACTERS)


def read_head(path: Path, options: ReadOptions) -> Head:
    """Split the first lines at each likely delimiter, or at the one that a `sep=` line names."""
    lines = list(itertools.islice(read_lines(path, options.encoding), SEARCH_LINES))
    delimiters = options.delimiter or DELIMITERS
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\n', lines[0])):
        lines[0], delimiters = "\n", declared[1]

    def split(delimiter: str, is_plain: bool) -> list[tuple[list[str], int]]:
        quote = None if is_plain else '"'
        reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
        return [(clean(cells), reader.line_num) for cells in reader]

    def best_split(delimiter: str) -> list[tuple[list[str], int]]:
        if options.quotes != "auto" or delimiter not in OFTEN_UNQUOTED:
            return split(delimiter, options.quotes == "plain")
        # A stray quote would swallow the rows that show how wide the table is.
        quoted, plain = split(delimiter, False), split(delimiter, True)
        is_even = len(usual_rows(plain)) > max(len(usual_rows(quoted)), 0.9 * len(plain))
        return [(clean(map(unquote, cells)), line) for cells, line in plain] if is_even else quoted

    try:
        return {delimiter: best_split(delimiter) for delimiter in delimiters}
    except csv.Error as error:
        raise UserError(
            f"'{path}' has a cell over the limit of {MAX_LINE_CHARACTERS:,} characters."
        ) from error


def open_delimited(path: Path, expected: Expected, options: ReadOptions) -> Grid:
    header = find_header(path, read_head(path, options), expected, options)

    def lines_from(start: int) -> Iterator[str]:
        return itertools.islice(read_lines(path, options.encoding), start, None)

    quoting: Quoting = "cells"
    if options.quotes != "auto":
        quoting = options.quotes
    elif header.delimiter in OFTEN_UNQUOTED and not options.legacy_reading:
        lines = lines_from(max(header.last_line - 1, 0))
        has_quoted_names = header.row and next(lines).lstrip().startswith('"')
        quoting = find_quoting(path, lines, header.delimiter, len(header.names), options)
        quoting = "cells" if has_quoted_names and quoting == "plain" else quoting

    body = lines_from(header.last_line)
    if not header.row:
        body = _without_sep_line(body)
    # Spaces after the header's delimiters show that such spaces are no part of a cell.
    is_padded = not options.exact_cells or bool(
        header.row and f"{header.delimiter} " in next(lines_from(header.last_line - 1))
    )
    tidy = as_written if options.exact_cells else clean
    if options.verbatim and quoting != "csv":
        restore = str.rstrip if quoting == "plain" else unquote
        rows = _split_rows(body, header, lambda cells: list(map(restore, cells)))
    elif quoting == "plain":
        rows = _split_rows(body, header, clean if is_padded else tidy)
    else:
        rows = _parse_rows(path, body, header, tidy, is_padded, options.legacy_reading)
    skip_repeats = not (options.verbatim and options.legacy_reading)
    grid = Grid(header, checked_rows(path, rows, header, skip_repeats), quoting == "plain")
    if options.exact_cells or options.verbatim or quoting == "plain":
        return grid
    return replace(grid, read_at_once=lambda: _plain_columns(lines_from(header.last_line), header))


def _plain_columns(lines: Iterator[str], header: Header) -> list[Any] | None:
    """Arrow's parser is far faster, but accepts what `_parse_rows` would refuse or skip.

    So it gets only files in which every line is a whole row, with no space around any cell.
    """
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    mark, width = header.delimiter, len(header.names)
    if mark not in set(DELIMITERS):
        return None
    edge = rf'[^"{mark}\pZ\pC]'
    cell = rf'(?:{edge}(?:[^"{mark}\n]*{edge})?|"[^"\pZ\pC](?:[^"\n]*[^"\pZ\pC])?")?'
    names = [str(index) for index in range(width)]
    settings = {
        "read_options": pa.csv.ReadOptions(column_names=names, block_size=2**26),
        "parse_options": pa.csv.ParseOptions(delimiter=mark),
        "convert_options": pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    }
    tables, empty = [], {mark * (width - 1), mark * (width - 1) + "\n", "\n"}
    while block := list(itertools.islice(lines, PLAIN_LINES)):
        text = "".join(block)
        is_plain = pc.match_substring_regex(pa.array([text]), rf"^{cell}(?:[{mark}\n]{cell})*$")
        if not (is_plain[0].as_py() and empty.isdisjoint(block) and is_normalized("NFC", text)):
            return None
        try:
            tables.append(pa.csv.read_csv(pa.py_buffer(text.encode()), **settings))
        except pa.ArrowInvalid:  # A row has another width.
            return None
    columns = pa.concat_tables(tables).columns if tables else []
    repeats = map(pc.equal, columns, header.names)
    return columns if columns and not all(pc.any(one).as_py() for one in repeats) else None


def _without_sep_line(lines: Iterator[str]) -> Iterator[str]:
    return itertools.chain([re.sub(r'^"?sep=."?$', "", next(lines, ""))], lines)


def find_quoting(
    path: Path, lines: Iterable[str], delimiter: str, width: int, options: ReadOptions
) -> Quoting:
    """Tell what a file's quotes mean, by whether a CSV writer could have put them there."""
    is_inside = spans = is_ragged = has_bare = has_doubled = False
    opened, before_quote, before_space = "", f'{delimiter}"', f"{delimiter} "
    for line in lines:
        if not (is_inside or '"' in line) or line.isspace():
            continue
        if not (is_inside or line[0] in '" ' or before_quote in line or before_space in line):
            has_bare = True  # No cell starts with a quote, so the line need not be split.
            continue
        cells = [cell.strip() for cell in line.split(delimiter)]
        is_ragged |= not len(trim(cells)) <= width <= len(cells)
        for cell in cells:
            if is_inside:
                if _CLOSING(cell):
                    is_inside, spans = False, True
                elif not _MIDDLE(cell):
                    return "plain"
            elif not cell.startswith('"'):
                has_bare |= '"' in cell
            elif _WHOLE(cell):
                has_doubled |= '""' in cell[1:-1]
            elif _OPENING(cell):
                is_inside, opened = True, cell
            else:
                return "plain"
        if spans and (is_ragged or width == 1):
            return "csv"
    if is_inside or ((has_bare or options.expect_plain_quotes) and not has_doubled):
        return "plain"
    if spans and not has_doubled:
        raise UserError(
            f"'{path}': the quote of '{opened[:80]}' closes on a later line, which may be a row of "
            "its own. If quotes are part of the text, set dataset.quotes=plain. If they enclose "
            "cells, set dataset.quotes=csv."
        )
    return "csv" if spans else "cells"


def unquote(cell: str) -> str:
    """Undo a spreadsheet's quotes around a whole cell, and drop the spaces that follow it."""
    cell = cell.rstrip()
    return cell[1:-1].replace('""', '"') if cell[:1] == '"' and _WHOLE(cell) else cell


def _split_rows(lines: Iterator[str], header: Header, tidy: _Tidy) -> Rows:
    """Read a file in which each line is a row."""
    for number, line in enumerate(lines, start=header.row + 1):
        yield number, tidy(line.removesuffix("\n").split(header.delimiter))


def _parse_rows(
    path: Path, lines: Iterator[str], header: Header, tidy: _Tidy, is_padded: bool, is_legacy: bool
) -> Rows:
    # Strict, or a quote left open would swallow rows unseen. That also refuses spaces after a
    # closing quote, so those are taken out first.
    delimiter = re.escape(header.delimiter)
    padding = re.compile(f'" +(?={delimiter}|$)')
    quoted_cell = re.compile(rf'(^|{delimiter}) *("{_INSIDE}(?:"|\Z))(?: +(?={delimiter}|$))?')
    row_end = 0

    def unpadded(line: str) -> str:
        if is_padded and (is_legacy or not padding.search(line)):
            return padding.sub('"', line)
        # A line that continues a row starts inside a quoted cell.
        opening = '"' if reader.line_num > row_end else ""
        return quoted_cell.sub(r"\1\2", opening + line)[len(opening) :]

    lines = (
        unpadded(line) if '" ' in line or (not is_padded and ' "' in line) else line
        for line in lines
    )
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    number = header.row
    try:
        for number, cells in enumerate(reader, start=header.row + 1):
            row_end = reader.line_num
            yield number, tidy(cells)
    except csv.Error as error:
        raise UserError(
            f"'{path}', row {number + 1}: a cell opens with a quote and does not close with one "
            f"({error}). If no cell is quoted, and quotes are part of the text, set "
            "dataset.quotes=plain. Within a quoted cell, write a quote twice."
        ) from error

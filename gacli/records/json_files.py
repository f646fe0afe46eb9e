"""Stream the values of JSON Lines or of a JSON array, in bounded memory."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gacli.errors import UserError
from gacli.records.streams import MAX_LINE_CHARACTERS, read_blocks, read_lines

_START = re.compile(r'\s*(\[\s*)?(\{\s*"|\[")')
# An array of records, or objects that are indented over several lines, as jq prints them.
_NOT_LINE_BY_LINE = re.compile(r"\s*(\[(?=\s*[{[\]])|(?=\{[ \t]*\n))")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_TOO_DEEP = "it is nested too deeply, or has an endless number."


class Record(NamedTuple):
    value: Any
    path: Path
    unit: str
    """What `number` counts: lines, an array's items, or a table's rows."""
    number: int
    line: int | None = None
    """The line on which an array's item starts."""
    is_flat: bool = False
    """Whether every field is a text or None, as in CSV and Excel."""

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}" + (f" (line {self.line})" if self.line else "")


def starts_like_json(path: Path, encoding: str | None) -> bool:
    return bool(_START.match(next(read_blocks(path, encoding), "")))


def read_json(path: Path, encoding: str | None, form: str) -> Iterator[Record]:
    """`form` is a sentence that shows a proper record, for errors."""
    if opening := _NOT_LINE_BY_LINE.match(next(read_blocks(path, encoding), "")):
        return _items(path, encoding, opening, form)
    return _lines(path, encoding, form)


def _lines(path: Path, encoding: str | None, form: str) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if not (line := line.rstrip()):
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            place = f"'{path}', line {number}, column {error.colno}"
            raise UserError(f"{place}: {error.msg}. {form}") from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"'{path}', line {number}: {_TOO_DEEP}") from error
        yield Record(value, path, "line", number)


def _items(path: Path, encoding: str | None, opening: re.Match[str], form: str) -> Iterator[Record]:
    """Decode one item at a time from a window, since the whole array may be a single line."""
    blocks, decoder = read_blocks(path, encoding), json.JSONDecoder()
    closing = "]" if opening[1] else ""
    window, start, end, line = "", 0, opening.end(), 1
    for number in itertools.count(1):
        if len(window) - end < MAX_LINE_CHARACTERS and (more := _take(blocks)):
            window, start, end = window[start:] + more, 0, end - start
        gap = _BETWEEN_RECORDS.match(window, end)
        assert gap
        line += window.count("\n", start, gap.end())
        start = gap.end()
        place = f"'{path}', item {number} (line {line})"
        if window[start : start + 1] == closing:
            if window[start + 1 :].strip():
                raise UserError(f"'{path}', line {line}: text follows the array's end. Remove it.")
            return
        if start == len(window):
            raise UserError(f"{place}: the file ends before its array does. Copy or save it again.")
        try:
            value, end = decoder.raw_decode(window, start)
        except json.JSONDecodeError as error:
            reached = len(window) if error.msg.startswith("Unterminated") else error.pos
            if reached - start > MAX_LINE_CHARACTERS * 0.99:
                raise UserError(
                    f"{place}: it is over the limit of {MAX_LINE_CHARACTERS:,} characters."
                ) from error
            line += window.count("\n", start, error.pos)
            raise UserError(
                f"'{path}', item {number} (line {line}): {error.msg}. {form}"
            ) from error
        except (RecursionError, ValueError) as error:
            raise UserError(f"{place}: {_TOO_DEEP}") from error
        yield Record(value, path, "item", number, line)


def _take(blocks: Iterator[str]) -> str:
    """Join enough blocks to hold the longest item."""
    taken, size = [], 0
    while size < MAX_LINE_CHARACTERS and (block := next(blocks, "")):
        taken.append(block)
        size += len(block)
    return "".join(taken)

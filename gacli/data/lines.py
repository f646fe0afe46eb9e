"""Read a text file's lines, in whichever encoding an editor or spreadsheet saved them."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from gacli.errors import UserError

MAX_LINE_CHARACTERS = 10_000_000

_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",  # first: UTF-16's marks begin these
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
_CONTAINERS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or an archive. Save it as CSV, or unpack it",
    (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed. Unpack it first",
}
# What the "surrogateescape" handler makes of bytes that are not in the encoding.
_UNDECODED = re.compile("[\udc80-\udcff]")
_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield each line with its ending, which is always "\\n"."""
    try:
        encoding = encoding or _detect_encoding(path)
        for number, line in enumerate(_decode(path, encoding), start=1):
            if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
                raise UserError(
                    f"'{path}', line {number}: this is not {encoding} text. "
                    "Save the file as UTF-8, or set dataset.encoding."
                )
            yield line.removeprefix("\ufeff")
    except OSError as error:
        raise UserError(f"Cannot read '{path}': {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"'{path}' is not whole {encoding} text: {error}.") from error


def _decode(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                raise UserError(
                    f"'{path}', line {number}: it is over the limit of {MAX_LINE_CHARACTERS:,} "
                    "characters. Put each example on a line of its own."
                )
            yield line


def _detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for starts, remedy in _CONTAINERS.items():
        if head.startswith(starts):
            raise UserError(f"'{path}' is not text: it is {remedy}.")
    for marks, encoding in _MARKS.items():
        if head.startswith(marks):
            return encoding
    if head.count(0) * 4 > len(head):  # UTF-16 without a mark: every other byte is 0
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    has_stray_bytes = False
    for line in _decode(path, "utf-8"):
        if not line.isascii():
            if _NON_ASCII.search(line):
                return "utf-8"  # other encodings hardly ever form a valid sequence by chance
            has_stray_bytes = True
    return "windows-1252" if has_stray_bytes else "utf-8"

"""Writing predictions in the format that the user chose, as they come."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO, cast

from gacli.errors import UserError
from gacli.runs.files import replacing, strict_json
from gacli.runs.spreadsheet import RowWriter
from gacli.safe_text import escape_controls

Record = dict[str, Any]
"""A text that is still being generated is an iterator of its pieces."""
Columns = dict[str, Any]
"""Consecutive records, with a list for each field. `probabilities` has a list for each class."""

FORMATS = ("csv", "tsv", "jsonl", "json", "npy", "png")
_BY_SUFFIX = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl"}
# These names promise formats that gacli does not write.
_OTHER_SUFFIXES = {
    *(".npz", ".parquet", ".feather", ".arrow", ".xlsx", ".xls", ".ods", ".pkl", ".pickle"),
    *(".h5", ".hdf5", ".pt", ".safetensors", ".gz", ".zip", ".xml", ".yaml", ".html"),
}


@dataclass(frozen=True)
class Destination:
    format: str
    path: Path | None = None
    """The file, or None for the standard output."""

    @classmethod
    def choose(cls, path: Path | None, asked: str | None, offered: Sequence[str]) -> Self:
        """Follow `--format`, else the file's name, else the first of the task's formats."""
        suffix = Path(path.name.lower().replace(".nii.gz", ".nii")).suffix if path else ""
        format = asked or _BY_SUFFIX.get(suffix, offered[0])
        if format not in offered or (suffix in _OTHER_SUFFIXES and not asked):
            raise UserError(
                f"This run's predictions cannot be written as {asked or suffix}. The formats are "
                f"{', '.join(offered)}; choose one with --format, or by the name of --output."
            )
        if format == "npy" and path is None:
            raise UserError("--format npy writes a binary file. Name one with --output.")
        if format == "png" and path is None:
            raise UserError("Masks are written as files. Name a folder for them with --output.")
        return cls(format, path)


@dataclass(frozen=True)
class PredictRequest:
    source: str
    """A file, a folder or a prompt."""
    destination: Destination
    options: Mapping[str, Any]
    """The task's own flags that were given, such as `top`."""
    id_column: str | None = None


def one_by_one(records: Iterable[Record]) -> Iterator[Columns]:
    """For records that take long to make, and have no `probabilities`."""
    return ({name: [value] for name, value in record.items()} for record in records)


def with_ids(blocks: Iterable[Columns], name: str, ids: Sequence[Any]) -> Iterator[Columns]:
    """Put an id first in each record. A name that a prediction uses gets a prefix."""
    end = 0
    for block in blocks:
        own = ids[end : (end := end + _size(block))]
        if end > len(ids):
            break
        yield {f"input_{name}" if name in block else name: own} | block
    if end != len(ids):
        raise UserError(f"'{name}' does not have one value for each input. Choose another --id.")


def write_records(blocks: Iterable[Columns], destination: Destination) -> int:
    """Write the records, and return their count. A file appears only once it is whole."""
    if destination.path is None:
        try:
            screen = _Terminal() if sys.stdout.isatty() else sys.stdout
            return write(blocks, cast(TextIO, screen), destination.format)
        except BrokenPipeError:  # the reader, such as `head`, has had enough
            return 0
    with (
        creating(destination.path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        return write(blocks, file, destination.format)


class _Terminal:
    """The standard output, less the control characters that a terminal would act on."""

    def write(self, text: str) -> int:
        return sys.stdout.write(escape_controls(text))

    def flush(self) -> None:
        sys.stdout.flush()


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yield a scratch file that becomes `path` once it is whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            yield scratch
    except OSError as error:
        raise UserError(
            f"Cannot write '{path}': {error.strerror}. Choose another --output."
        ) from error


def write(blocks: Iterable[Columns], file: TextIO, format: str) -> int:
    table = RowWriter(file, "\t" if format == "tsv" else ",")
    count = 0
    for block in blocks:
        if format == "text":
            for record in _records(block):
                _write_as_it_comes(record, file)
        elif format == "jsonl":
            file.write("\n".join(map(_as_json, _records(_finished(block)))) + "\n")
        elif format == "json":
            file.write(",\n" if count else "[\n")
            file.write(",\n".join(map(_as_json, _records(_finished(block)))))
        else:
            columns = _cells(_finished(block))
            if not count:
                table.writerow(columns)
            table.write_columns(columns.values())
        count += _size(block)
    if format == "json":
        print("\n]" if count else "[]", file=file)
    return count


def _size(block: Columns) -> int:
    return len(next(iter(block.values())))


def _records(block: Columns) -> Iterator[Record]:
    columns = (_records(one) if isinstance(one, dict) else one for one in block.values())
    return (dict(zip(block, row, strict=True)) for row in zip(*columns, strict=True))


def _finished(block: Columns) -> Columns:
    """Wait for the texts that are still being generated."""
    return {
        name: list(map("".join, column)) if isinstance(next(iter(column)), Iterator) else column
        for name, column in block.items()
    }


def _write_as_it_comes(record: Record, file: TextIO) -> None:
    for value in (*record.values(), "\n"):
        for piece in value if isinstance(value, Iterator) else [value]:
            print(piece, end="", file=file, flush=True)


def _as_json(record: Record) -> str:
    return json.dumps(strict_json(record), ensure_ascii=False)


def _cells(block: Columns) -> Columns:
    """A column per class, and JSON for what is still nested."""
    by_class = {f"p({name})": p for name, p in block.get("probabilities", {}).items()}
    return {
        name: [json.dumps(one, ensure_ascii=False) if type(one) is list else one for one in column]
        for name, column in (block | by_class).items()
        if name != "probabilities"
    }

"""Read files of any format, as a stream of records or as whole columns."""

import bisect
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gacli.errors import UserError
from gacli.records.delimited import open_delimited
from gacli.records.header import Expected, Grid
from gacli.records.json_files import Record, read_json, starts_like_json
from gacli.records.options import ReadOptions, clean, match_name, no_such_column
from gacli.records.shards import Shards
from gacli.records.streams import (
    KINDS,
    Kind,
    binary_kind,
    damaged,
    data_suffix,
    limit_expansion,
    open_seekable,
)
from gacli.records.workbook import open_workbook

# Whole columns are gathered in blocks of rows, since a Python string per cell is large.
_BLOCK_ROWS = 20_000
_LARGE_BYTES = 2**20
_PARQUET_ROWS = 4096
_STREAMED_ROWS = 256
# Records that all have fields of their own would make a table of their number squared.
_MAX_EMPTY_CELLS_PER_FIELD = 1000
_SAVE_AS_TEXT = "Save it as JSON Lines or CSV"
_FORM = 'Each record must be one object, like {"name": "value"}.'
_READS_KEY = {
    **{key: {"text", "delimited"} for key in ("delimiter", "quotes")},
    **{key: {"text", "delimited", "workbook"} for key in ("header", "columns")},
    "encoding": {"text", "delimited", "json"},
    "sheet": {"workbook"},
}


def kind_of(path: Path, encoding: str | None) -> Kind:
    """Tell a file's format by its content, and where that is text, by its name and first line."""
    if binary := binary_kind(path):
        return binary
    named = KINDS.get(data_suffix(path))
    if named == "json" or starts_like_json(path, encoding):
        return "json"
    return "delimited" if named == "delimited" else "text"


def holds_records(shards: Shards, encoding: str | None) -> bool:
    """False for plain lines of text."""
    return kind_of(shards.files[0], encoding) != "text"


def options_for_new_file(shards: Shards, trained: ReadOptions, names: Sequence[str]) -> ReadOptions:
    """Return the training file's options, unless this file has a header with one of the names."""
    own, path = replace(trained, delimiter=None, header="auto", columns=()), shards.files[0]
    if own == trained or (kind := kind_of(path, own.encoding)) in ("json", "parquet"):
        return trained
    with suppress(UserError), _open_grid(path, kind, Expected(likely=names), own) as grid:
        # Numbered columns are no names: a row of data may hold a 0 too.
        if any(match_name(name, grid.header.names) for name in names if not name.isdecimal()):
            return own
    return trained


def refuse_unused_options(files: Sequence[Path], options: ReadOptions) -> None:
    """Refuse a key that none of a run's files has any use for."""
    kinds = {
        kind_of(path, options.encoding) for path in {data_suffix(f): f for f in files}.values()
    }
    for key in options.to_keys():
        if not kinds & _READS_KEY[key]:
            raise UserError(
                f"dataset.{key} does not apply to the format of '{files[0]}'. Remove it."
            )


def stream_records(
    shards: Shards, options: ReadOptions, form: str = _FORM, likely: Sequence[str] = ()
) -> Iterator[Record]:
    """Yield each record, in bounded memory. A table's row is a dict, with None for an empty cell.

    `form` is a sentence that shows a proper record, for errors. The `likely` names tell a table's
    header from a title above it. Cells come as they are written, as the texts of JSON do.
    """
    options = replace(options, exact_cells=True)
    for path in shards.files:
        kind = kind_of(path, options.encoding)
        if kind == "json":
            yield from read_json(path, options.encoding, form)
        elif kind == "parquet":
            with _open_parquet(path) as file:
                batches = (batch.to_pylist() for batch in file.iter_batches(_STREAMED_ROWS))
                for number, row in enumerate(itertools.chain.from_iterable(batches), start=1):
                    yield Record(row, path, "row", number)
        else:
            with _open_grid(path, kind, Expected(likely=likely), options) as grid:
                header = grid.header.names
                names = [name or f"unnamed column {i}" for i, name in enumerate(header, start=1)]
                for number, cells in grid.rows:
                    if grid.header.row and cells[0].strip() == header[0] and clean(cells) == header:
                        continue  # Joined files repeat their header, with any spaces in it.
                    row = {name: cell or None for name, cell in zip(names, cells, strict=True)}
                    yield Record(row, path, "row", number, is_flat=True)


@contextmanager
def _open_grid(path: Path, kind: Kind, expected: Expected, options: ReadOptions) -> Iterator[Grid]:
    if kind == "workbook":
        with open_workbook(path, expected, options) as grid:
            yield grid
    else:
        yield open_delimited(path, expected, options)


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_seekable(path) as stream:
            # Without a buffer size, a whole row group is read at once: perhaps the whole file.
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            cells = file.metadata.num_rows * file.metadata.num_columns
            size = max(sum(group.total_byte_size for group in groups), cells)
            limit_expansion(path, size, path.stat().st_size, _SAVE_AS_TEXT)
            yield file
    except (OSError, pyarrow.ArrowException) as error:
        raise damaged(path, "Parquet", error) from error


@dataclass
class Columns:
    """The records of some shards, by column, with the file and row that each came from."""

    shards: Shards
    options: ReadOptions
    """With what reading these files showed, for the run's later files."""
    chunks: dict[str, list[Any]] = field(default_factory=dict)
    """Each column that was kept, as Python sequences or Arrow arrays."""
    names: list[str] = field(default_factory=list)
    """Every column, kept or not."""
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    """Each record's row, line or item in its own file."""
    delimiter: str | None = None
    typed: set[str] = field(default_factory=set)
    """The columns in which a workbook held fractions as numbers, and not as text."""
    notices: list[str] = field(default_factory=list)
    _files: list[tuple[int, Path, str, set[str]]] = field(default_factory=list)
    """Each file's first record, path, unit and columns."""

    def __len__(self) -> int:
        return len(self.numbers)

    def add_file(self, path: Path, unit: str, numbers: Iterable[int]) -> None:
        """Note where records stand that were read elsewhere, such as plain lines of text."""
        self._files.append((len(self), path, unit, set(self.names)))
        self.numbers.extend(numbers)

    def column(self, name: str) -> str:
        """Return the files' own spelling of a name. Every shard must have that column."""
        if (found := match_name(name, self.names)) is None:
            raise no_such_column(self.shards.path, name, self.names)
        if lacking := [path for _, path, _, names in self._files if found not in names]:
            having = next(path for _, path, _, names in self._files if found in names)
            raise UserError(
                f"'{lacking[0]}' has no column '{found}', which '{having.name}' has. Give every "
                "shard the same columns, or leave that column out."
            )
        return found

    def values(self, name: str, in_every_file: bool = True) -> list[Any]:
        """Return a column as Python values. A record that lacks the field has None."""
        values: list[Any] = []
        for chunk in self.chunks[self.column(name) if in_every_file else name]:
            values += chunk.to_pylist() if hasattr(chunk, "to_pylist") else chunk
        return values

    def place(self, index: int, column: str | None = None) -> str:
        """Say where a record or a cell stands, for a message."""
        _, path, unit, _ = self._file_of(index)
        place = f"'{path}', {unit} {self.numbers[index]}"
        return place if column is None else f"{place}, column '{column}'"

    def name_of(self, index: int) -> str:
        return self.shards.name_of(self._file_of(index)[1], self.numbers[index])

    def names_of_all(self) -> list[str]:
        """`name_of` each record."""
        if len(self.shards.files) == 1:
            return list(map(str, self.numbers))
        return list(map(self.name_of, range(len(self))))

    def _file_of(self, index: int) -> tuple[int, Path, str, set[str]]:
        return self._files[bisect.bisect_right(self._files, index, key=lambda one: one[0]) - 1]


# Some records of one file: their unit, their numbers, and each column, or None if it is not kept.
_Block = tuple[str, Sequence[int], dict[str, Any]]


def read_columns(
    shards: Shards,
    options: ReadOptions,
    expected: Expected,
    *,
    keep: Callable[[str], object] = lambda name: True,
    pack: Callable[[str, Any], Any] = lambda name, chunk: chunk,
    as_object: Callable[[Any], Any] | None = None,
    form: str = _FORM,
    kind: Kind | None = None,
) -> Columns:
    """Read the columns that `keep` accepts. `pack` may convert each chunk as soon as it is read.

    `as_object` turns a JSON record that is no object into one. `kind` overrules the files' own.
    """
    result = Columns(shards, options)
    for path in shards.files:
        own_kind = kind or kind_of(path, options.encoding)
        if own_kind == "json":
            blocks = _json_blocks(read_json(path, options.encoding, form), keep, as_object, form)
        elif own_kind == "parquet":
            blocks = _parquet_blocks(path, keep)
        else:
            blocks = _grid_blocks(path, own_kind, expected, options, keep, result)
        start, names, unit = len(result), set(), ""
        for unit, numbers, block in blocks:  # noqa: B007
            names |= _append(result, numbers, block, pack)
        if len(result) > start:
            result._files.append((start, path, unit, names))
    if not len(result):
        raise UserError(f"'{shards.path}' has no rows of data.")
    for name in expected.wanted:
        result.column(name)
    return result


def _append(
    result: Columns, numbers: Sequence[int], block: dict[str, Any], pack: Callable[[str, Any], Any]
) -> set[str]:
    """Add a block, and return its columns under the names that earlier files gave them."""
    known = set(result.names)
    by_case = {name.casefold(): name for name in known.difference(block)}
    block = {n if n in known else by_case.pop(n.casefold(), n): one for n, one in block.items()}
    for name, chunk in block.items():
        if name not in known:
            result.names.append(name)
            if chunk is not None:
                result.chunks[name] = [pack(name, [None] * len(result))] if len(result) else []
    for name, chunks in result.chunks.items():
        chunks.append(pack(name, block[name] if name in block else [None] * len(numbers)))
    result.numbers.extend(numbers)
    return set(block)


def _grid_blocks(
    path: Path,
    kind: Kind,
    expected: Expected,
    options: ReadOptions,
    keep: Callable[[str], object],
    result: Columns,
) -> Iterator[_Block]:
    with _open_grid(path, kind, expected, options) as grid:
        names, unnamed = grid.header.names, set()
        for numbers, columns in _by_column(grid, is_large=path.stat().st_size > _LARGE_BYTES):
            nameless = (i for i, name in enumerate(names) if not name)
            unnamed |= {i + 1 for i in nameless if any(map(str, columns[i]))}
            kept = {n: columns[i] if keep(n) else None for i, n in enumerate(names) if n}
            yield "row", numbers, kept
    result.delimiter = grid.header.delimiter
    result.typed |= {match_name(names[i], result.names) or "" for i in grid.typed}
    if grid.has_plain_quotes and options.quotes == "auto":
        result.options = replace(result.options, expect_plain_quotes=True)
    if grid.header.has_title:
        result.notices.append(f"'{path}': the table starts at row {grid.header.row}.")
    result.notices += [
        f"'{path}': column {number} has no name, so it is left out." for number in sorted(unnamed)
    ]


def _by_column(grid: Grid, is_large: bool) -> Iterator[tuple[Sequence[int], list[Any]]]:
    """Yield the numbers of some rows, and their columns as tuples or Arrow's chunked arrays."""
    width, first = len(grid.header.names), grid.header.row + 1
    if is_large and (columns := grid.read_at_once()):
        yield range(first, first + len(columns[0])), columns
        return
    while True:
        # One flat list, since a list per row would keep the garbage collector busy.
        numbers, flat = [], []
        for number, cells in itertools.islice(grid.rows, _BLOCK_ROWS):
            numbers.append(number)
            flat += cells
        if not numbers:
            return
        yield numbers, [tuple(flat[i::width]) for i in range(width)]


def _parquet_blocks(path: Path, keep: Callable[[str], object]) -> Iterator[_Block]:
    with _open_parquet(path) as file:
        # pandas saves an index that has no name under such a name.
        stored = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
        names = dict(zip(clean(stored), stored, strict=True))
        if len(names) < len(stored):
            twice = max(names, key=clean(stored).count)
            raise UserError(f"'{path}': two columns are named '{twice}'.")
        kept, start = {name: own for name, own in names.items() if keep(name)}, 1
        size, packed_size = 0, path.stat().st_size
        for batch in file.iter_batches(_PARQUET_ROWS, columns=list(kept.values()) or stored[:1]):
            size += batch.nbytes // 8  # A stored bit may be a 64-bit number.
            limit_expansion(path, size, packed_size, _SAVE_AS_TEXT)
            numbers = range(start, start := start + len(batch))
            yield "row", numbers, {n: batch[kept[n]] if n in kept else None for n in names}


def _json_blocks(
    records: Iterator[Record],
    keep: Callable[[str], object],
    as_object: Callable[[Any], Any] | None,
    form: str,
) -> Iterator[_Block]:
    seen: set[str] = set()
    count = fields = 0
    # Few at a time, as a record's other fields may be large.
    while block := list(itertools.islice(records, _STREAMED_ROWS * 4)):
        rows = [record.value for record in block]
        for i, row in enumerate(rows):
            if not isinstance(row, dict):
                rows[i] = as_object(row) if as_object else None
                if rows[i] is None:
                    place = f"'{block[i].path}', {block[i].place}"
                    raise UserError(f"{place}: this is not a JSON object. {form}")
        names = dict.fromkeys(itertools.chain.from_iterable(rows))
        seen.update(filter(keep, names))
        count, fields = count + len(rows), fields + sum(map(len, rows))
        if len(seen) * count > _MAX_EMPTY_CELLS_PER_FIELD * fields:
            raise UserError(
                f"'{block[0].path}': its first {count:,} records have {len(seen):,} different "
                f"fields, so they are no table. {form}"
            )
        columns = {
            name: [row.get(name) for row in rows] if name in seen else None for name in names
        }
        yield block[0].unit, [record.number for record in block], columns

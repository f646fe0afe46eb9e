"""A table's cells as text, whatever its format, so that every format gives the same examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gacli.errors import UserError
from gacli.records import Columns, Expected, ReadOptions, Shards, match_name, read_columns
from gacli.records.options import clean
from gacli.records.workbook import as_text


@dataclass(frozen=True)
class Sheet:
    source: Columns
    cells: pd.DataFrame
    """Text without surrounding spaces, under the header's names."""
    rows: np.ndarray
    """Each row's index in the source."""
    typed: frozenset[str]
    """The columns that the file held as numbers, whose decimal mark is thus a point."""
    nested: dict[str, str]
    """The columns that have no text form, with what they hold."""

    @property
    def path(self) -> Path:
        return self.source.shards.path

    def column(self, name: str) -> str:
        """Return the header's own spelling of a name, if that column can be read."""
        if (found := self.source.column(name)) in self.nested:
            raise UserError(
                f"'{self.path}', column '{found}': it holds {self.nested[found]}, and a cell must "
                "be a number, a date or a text. Give each number a column, and images as the "
                "paths of files; or list the column in dataset.ignore."
            )
        return found

    def find(self, name: str | None) -> str | None:
        """The same for a column that the file need not have."""
        return self.column(name) if name and match_name(name, self.source.names) else None

    def select(self, kept: np.ndarray) -> Self:
        return replace(self, cells=self.cells[kept].reset_index(drop=True), rows=self.rows[kept])

    def place(self, index: int, column: str) -> str:
        return self.source.place(int(self.rows[index]), column)

    def name_of(self, index: int) -> str:
        return self.source.name_of(int(self.rows[index]))


def read_sheet(
    shards: Shards,
    options: ReadOptions,
    expected: Expected,
    keep: Callable[[str], object],
    labels: Sequence[str] = (),
) -> Sheet:
    """Read the columns that `keep` accepts. Those of `labels` may hold lists of class numbers."""
    typed, nested = set(), {}

    def pack(name: str, chunk: Any) -> pd.Series:
        # Both of these are a grid's column, which is text already.
        if isinstance(chunk, pa.ChunkedArray):
            return chunk.to_pandas(types_mapper=lambda _: pd.StringDtype())
        if not isinstance(chunk, tuple):
            convert = _from_arrow if isinstance(chunk, pa.Array) else _from_json
            chunk, holds = convert(chunk, bool(match_name(name, labels)))
            if holds == "fractions":
                typed.add(name)
            elif holds:
                nested[name] = holds
        return pd.Series(chunk, dtype="string")

    source = read_columns(shards, options, expected, keep=keep, pack=pack)
    cells = pd.DataFrame(
        {n: pd.concat(source.chunks.pop(n), ignore_index=True) for n in list(source.chunks)}
    )
    sheet = Sheet(source, cells, np.arange(len(source)), frozenset(typed | source.typed), nested)
    for name in expected.wanted:
        sheet.column(name)
    return sheet


def _from_arrow(column: pa.Array, is_label: bool) -> tuple[Any, str | None]:
    """Return a Parquet column as text, and what it held if that matters."""
    kind = column.type
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    item = kind.value_type if is_list else pa.null()
    if str(item) in ("string", "large_string") or (is_label and pa.types.is_integer(item)):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), ";")
    elif pa.types.is_nested(kind) or "binary" in str(kind):
        return [""] * len(column), str(kind)[:80]
    elif pa.types.is_boolean(kind):  # As pandas writes them to CSV.
        column = pc.if_else(column, "True", "False")
    text = column.cast(pa.large_string()).fill_null("")
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return text.to_pandas(), "fractions"
    return text.to_pandas() if pa.types.is_primitive(kind) else clean(text.to_pylist()), None


def _from_json(values: list[Any], is_label: bool) -> tuple[Any, str | None]:
    """Return a JSON field as text, and what it held if that matters."""
    kinds = set(map(type, values))
    items = {type(item) for value in values if isinstance(value, list) for item in value}
    if dict in kinds or not items <= {str, int if is_label else str}:
        return [""] * len(values), "objects or lists"
    texts = (";".join(map(str, one)) if isinstance(one, list) else as_text(one) for one in values)
    return clean(texts), "fractions" if float in kinds else None

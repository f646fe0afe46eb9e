"""The dataset keys that say how to read a file, and how a column's name is matched."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

from gacli.errors import UserError
from gacli.messages import did_you_mean


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The first seven fields are the dataset keys of the same names."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool | Literal["auto"] = "auto"
    columns: Sequence[str] = ()
    quotes: Literal["auto", "csv", "plain"] = "auto"
    sheet: str | None = None
    legacy_reading: bool = False
    expect_plain_quotes: bool = False
    """The training file's quotes were plain text, which settles a later file that is in doubt."""
    verbatim: bool = False
    """Keep the leading spaces and the Unicode form of cells, as in plain lines of text."""
    exact_cells: bool = False
    """Give a table's cells with all their white space, and in their own Unicode form."""

    @property
    def describes_a_table(self) -> bool:
        return bool(self.delimiter or self.columns or self.header != "auto")

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Self:
        """Take the options out of a dataset's config, or of a run's `data.json`."""
        return cls(**{field.name: keys[field.name] for field in fields(cls) if field.name in keys})

    def to_keys(self) -> dict[str, Any]:
        """Return the options that later files need, for `data.json`. Defaults are left out."""
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: list(value) if name == "columns" else value
            for name, value in given.items()
            if value not in (getattr(ReadOptions, name), []) and name != "legacy_reading"
        }


def clean(cells: Iterable[str]) -> list[str]:
    """Strip the cells, and give accented letters one Unicode form."""
    return [
        cell.strip()
        if cell.isascii()
        else unicodedata.normalize("NFC", cell.strip("\u200b").strip())
        for cell in cells
    ]


def as_written(cells: Iterable[str]) -> list[str]:
    """Keep the cells as they are, but that one of only white space is empty."""
    return ["" if cell.isspace() else cell for cell in cells]


def match_name(name: str, names: Collection[str]) -> str | None:
    """Return the file's own spelling of a column's name, which may differ in letter case."""
    if name in names:
        return name
    (name,) = clean([name])
    if name in names:
        return name
    return next((found for found in names if found.casefold() == name.casefold()), None)


def quoted(names: Sequence[str]) -> str:
    """List the first few names for a message."""
    return ", ".join(f"'{name[:80]}'" for name in names[:20]) + ", …" * (len(names) > 20)


def no_such_column(path: Path, name: str, names: Sequence[str], remedy: str = "") -> UserError:
    return UserError(
        f"'{path}' has no column '{name}'.{did_you_mean(name, names)} "
        f"Its columns are {quoted(names) or 'none'}. {remedy}".rstrip()
    )

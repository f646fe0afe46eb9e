"""Ids: when two spellings mean the same one, and the column that `gacli predict --id` copies."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from gacli.data import numpy_files
from gacli.errors import UserError
from gacli.records import (
    Expected,
    ReadOptions,
    find_shards,
    holds_records,
    match_name,
    names_files,
    no_such_column,
    options_for_new_file,
    read_columns,
)

_GROUPED = re.compile(r"[1-9][0-9]{0,2}([, '][0-9]{3})+(\.0*)?")
_NUMBER = re.compile(r"[-+]?[0-9]{1,99}([.,][0-9]{0,99})?(e[-+]?[0-9]{1,2})?")


def plain_id(cell: str) -> str:
    """Return the form that the spellings of one id share, as 7, 7.0 and 007, or Ab and AB."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    if not text[-1:].isdigit() and text[-1:] not in ".,":
        return text
    if _GROUPED.fullmatch(text):
        text = re.sub("[, ']", "", text)
    return str(Fraction(text.replace(",", "."))) if _NUMBER.fullmatch(text) else text


def refuse_twin_classes(names: Iterable[str], source: str, remedy: str = "") -> None:
    """Refuse slips such as Yes, yes and "yes.". Single letters, as a and A, may well be meant."""
    first_spelling: dict[str, str] = {}
    for name in (name for name in names if len(name) > 1):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (twin := first_spelling.setdefault(plain or name, name)) != name:
            raise UserError(
                f"{source}: the labels '{twin[:80]}' and '{name[:80]}' could be one class or two. "
                f"Spell them alike, or give them different names{remedy}."
            )


def read_ids(path: Path, name: str, keys: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """Return the file's own spelling of `name`, and that column, JSON field or array.

    `keys` are the run's saved ways of reading a file.
    """
    if path.suffix.lower() == ".npz":
        arrays = numpy_files.read_numpy_file(path)
        if not (found := match_name(name, list(arrays))):
            raise no_such_column(path, name, list(arrays))
        return found, arrays[found].reshape(-1).tolist()
    options = ReadOptions.from_keys(keys)
    if not (names_files(str(path)) and holds_records(find_shards(path), options.encoding)):
        raise UserError(
            f"--id names a column, and '{path}' is not a file of records or an .npz. Leave it "
            "out; the output names each input by its file or line."
        )
    options = options_for_new_file(shards := find_shards(path), options, [name])
    columns = read_columns(shards, options, Expected([name]), keep=lambda n: match_name(n, [name]))
    values = columns.values(name)
    # Parquet's dates and decimals have no JSON form.
    is_plain = str | int | float | list | dict | None
    return columns.column(name), [one if isinstance(one, is_plain) else str(one) for one in values]

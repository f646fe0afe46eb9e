"""Find the image files that a column names, with or without their folder and their suffix."""

import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from gacli.data.images.files import SUFFIXES, visible_entries
from gacli.data.table.sheet import Sheet
from gacli.errors import UserError
from gacli.records.streams import unpacked

# How far below the table its images are looked for, as in images/train.
SEARCH_DEPTH = 2
MAX_FOLDERS = 1000
_SAMPLE_SIZE = 50


def looks_like_images(cells: pd.Series) -> bool:
    filled = cells[cells != ""]
    suffix = f"(?i)(?:{'|'.join(map(re.escape, SUFFIXES))})$"
    return len(filled) > 0 and bool(filled.str.contains(suffix).mean() > 0.5)


def find_images(
    sheet: Sheet, name: str, roots: list[Path], notify: Callable[[str], None]
) -> np.ndarray:
    """Each row's path, or for a file that is not found, the path at which it was expected.

    One folder, in or below `roots`, serves the whole column, so that train/1.png is never taken
    for test/1.png.
    """
    column = sheet.column(name)
    cells = [cell.replace("\\", "/") for cell in sheet.cells[column].tolist()]
    if "" in cells:
        raise UserError(
            f"{sheet.place(cells.index(''), column)}: there is no file name. Fill it in, or remove "
            "the row."
        )
    listing = functools.cache(_listing)

    def find(folder: Path, cell: str) -> str | None:
        path = os.path.join(folder, cell)  # noqa: PTH118 (Path would intern every name)
        if os.path.isfile(path):  # noqa: PTH113
            return path
        parent, file = os.path.split(path)
        found = listing(parent).get(_folded(file), [])
        if len(found) > 1:
            raise UserError(
                f"{sheet.place(cells.index(cell), column)}: '{cell}' could be '{found[0]}' or "
                f"'{found[1]}'. Write the whole name."
            )
        return next(iter(found), None)

    sample = cells[:: 1 + len(cells) // _SAMPLE_SIZE]
    folders = dict.fromkeys(folder for root in roots for folder in _folders(root))
    hits = {
        folder: sum(_may_hold(folder, cell, listing) for cell in sample)
        for folder in ([roots[0]] if all(map(os.path.isabs, sample)) else folders)
    }
    if not (most := max(hits.values())):
        raise UserError(
            f"{sheet.place(0, column)}: there is no image '{cells[0][:200]}' in or below "
            f"'{roots[0]}'. Set dataset.image_dir to the folder that the names start from."
        )
    folder = _choose([one for one in hits if hits[one] == most], roots, sheet, column)
    if folder != roots[0]:
        notify(f"'{sheet.path}': the files of '{column}' are in '{folder}'.")
    return np.array([find(folder, cell) or str(folder / cell) for cell in cells], object)


def _choose(folders: list[Path], roots: list[Path], sheet: Sheet, column: str) -> Path:
    """Among folders with the same names in them, take the one named as the table or the column."""
    shards = sheet.source.shards

    def named(word: str) -> Callable[[Path], bool]:
        def is_named(folder: Path) -> bool:
            root = next(root for root in roots if folder.is_relative_to(root))
            parts = folder.relative_to(root).parts + (root.name,) * (root != shards.folder)
            return any(word.casefold() in part.casefold() for part in parts)

        return is_named

    is_root: Callable[[Path], bool] = roots.__contains__
    stem = column.replace(" ", "_").partition("_")[0].removesuffix("s")
    own = shards.split or unpacked(shards.files[0]).stem
    for fits in (named(own), named(stem), roots[0].__eq__, is_root):
        folders = list(filter(fits, folders)) or folders
    if len(folders) > 1:
        raise UserError(
            f"'{sheet.path}', column '{column}': its files could be in '{folders[0]}' or in "
            f"'{folders[1]}'. Set dataset.image_dir, or write the folder into the cells."
        )
    return folders[0]


def _folders(root: Path) -> Iterator[Path]:
    level = [root]
    for _ in range(SEARCH_DEPTH):
        yield from level
        level = [one for folder in level for one in _subfolders(folder)][:MAX_FOLDERS]
    yield from level


def _subfolders(folder: Path) -> list[Path]:
    with suppress(UserError):  # A folder that cannot be listed is not the one.
        return [entry for entry in visible_entries(folder) if entry.is_dir()]
    return []


def _may_hold(folder: Path, cell: str, listing: Callable[[str], dict[str, list[str]]]) -> bool:
    parent, file = os.path.split(folder / cell)
    return _folded(file) in listing(parent)


def _listing(folder: str) -> dict[str, list[str]]:
    """The files of a folder under their names and, if they are images, under their stems."""
    paths: dict[str, list[str]] = {}
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            stem, suffix = os.path.splitext(entry.name)  # noqa: PTH122
            names = [entry.name, stem] if suffix.lower() in SUFFIXES else [entry.name]
            for name in () if entry.is_dir() else names:
                paths.setdefault(_folded(name), []).append(entry.path)
    return paths


def _folded(name: str) -> str:
    """Windows and macOS ignore letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()

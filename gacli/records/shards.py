"""Find the files that a path names: one file, a folder of shards or a glob.

A shard's name, or its folder's, may say which split it belongs to, as on Hugging Face.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gacli.errors import UserError
from gacli.records.streams import KINDS, data_suffix

SplitName = Literal["train", "validation", "test"]

# "train" comes last, so that a name with two of these words never trains.
_SPLIT_WORDS: dict[SplitName, set[str]] = {
    "test": {"test", "testing", "eval", "evaluation"},
    "validation": {"validation", "valid", "val", "dev"},
    "train": {"train", "training"},
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict)|state)\.\w+", re.IGNORECASE)
# Hidden files, Excel's locks, Spark's marks and __MACOSX.
_HIDDEN = (".", "~$", "_")
_NUMBERED = re.compile(r"(?P<set>.+)-\d{4,}-of-(?P<total>\d{4,})\b")
_WILDCARD = re.compile(r"[*?[]")
_USE_A_GLOB = "Name the files to read with a glob, such as 'train-*.parquet'."


@dataclass(frozen=True)
class Shards:
    """The files of one split, in the order in which they are read."""

    path: Path
    """The file, folder or glob that the user gave."""
    files: tuple[Path, ...]
    folder: Path
    """The folder in or below which the files lie."""
    split: SplitName | None = None
    """The split that their names give, if there are shards."""

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def name_of(self, file: Path, number: int) -> str:
        """Name a record by its row or line, and by its file if there are several."""
        return f"{file.relative_to(self.folder)}:{number}" if len(self.files) > 1 else str(number)


def names_files(source: str) -> bool:
    """Whether a text, which may be a prompt, names a file, or a folder or glob with data files."""
    try:
        return Path(source).is_file() or bool(source and next(_walk(Path(source))[1], None))
    except (OSError, ValueError, NotImplementedError):
        return False


def find_shards(path: Path, split: SplitName | None = None) -> Shards:
    """Find every file at `path` or, where their names give splits, those of `split`."""
    if split is None:
        return _checked(path, *_list_files(path), None)
    found = find_splits(path)
    if shards := found.get(split) or found.get(None):
        return shards
    if len(found) == 1:
        return found.popitem()[1]
    raise UserError(
        f"'{path}' has shards named {' and '.join(map(str, found))}, and none named {split}. "
        f"{_USE_A_GLOB}"
    )


def find_splits(path: Path) -> dict[SplitName | None, Shards]:
    """Group the files by the split that their names give. None holds those that give none."""
    folder, files = _list_files(path)
    if files == [path]:
        return {None: Shards(path, (path,), folder)}
    groups: dict[SplitName | None, list[Path]] = defaultdict(list)
    for file in files:
        groups[_split_of(file.relative_to(folder))].append(file)
    if "train" in groups:
        # Numbered shards are a split of another name, such as IMDB's "unsupervised".
        if strays := [file for file in groups.get(None, ()) if not _NUMBERED.match(file.name)]:
            raise UserError(
                f"'{path}' holds '{groups['train'][0].name}', and also '{strays[0].name}', whose "
                f"name gives no split. Rename or move that. Or: {_USE_A_GLOB}"
            )
        groups.pop(None, None)
    return {split: _checked(path, folder, files, split) for split, files in groups.items()}


def _list_files(path: Path) -> tuple[Path, list[Path]]:
    try:
        if path.is_file():
            return path.parent, [path]
        folder, found = _walk(path)
        files = sorted(set(found), key=_in_counting_order)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read '{path}': {error}.") from error
    if not files:
        raise UserError(no_data_files(path))
    return folder, files


def is_glob(path: Path) -> bool:
    return bool(_WILDCARD.search(str(path)))


def no_data_files(path: Path) -> str:
    return f"'{path}' names no file that ends in {', '.join(KINDS)}, compressed or not."


def _walk(path: Path) -> tuple[Path, Iterator[Path]]:
    """Return the folder that a glob starts from, and the data files that it matches."""
    if path.is_dir():
        return path, _data_files(path)
    folder = next(parent for parent in path.parents if parent.is_dir())
    if not _WILDCARD.search(pattern := str(path.relative_to(folder))):
        return folder, iter(())

    def matches() -> Iterator[Path]:
        for match in folder.glob(pattern):
            if any(part.startswith(_HIDDEN) for part in match.relative_to(folder).parts):
                continue
            if match.is_dir():
                yield from _data_files(match)
            elif _is_data(match) or (match.suffix and pattern.endswith(match.suffix)):
                yield match

    return folder, matches()


def _data_files(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link may lead back up.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
        files = (Path(parent, name) for name in names if not name.startswith(_HIDDEN))
        yield from filter(_is_data, files)


def _is_data(file: Path) -> bool:
    return data_suffix(file) in KINDS and not _NOT_DATA.fullmatch(file.name)


def _in_counting_order(file: Path) -> tuple[str, str]:
    """Sort part-2 before part-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(file)), str(file)


def _split_of(relative: Path) -> SplitName | None:
    for part in relative.parts:
        words = set(re.split(r"[-_.0-9]+", part.lower()))
        for split, known in _SPLIT_WORDS.items():
            if words & known:
                return split
    return None


def _checked(path: Path, folder: Path, files: list[Path], split: SplitName | None) -> Shards:
    """Refuse a folder that holds one split twice, several sets, or only some of a set's shards."""
    if path.is_dir():
        by_kind = {KINDS[data_suffix(file)]: file for file in files}
        by_set = {
            (file.parent, found["set"], int(found["total"])): file
            for file in files
            if (found := _NUMBERED.match(file.name))
        }
        for what, examples in {"formats": [*by_kind.values()], "sets": [*by_set.values()]}.items():
            if len(examples) > 1:
                one, other, *_ = (file.relative_to(folder) for file in examples)
                raise UserError(
                    f"'{path}' holds files of several {what}, such as '{one}' and '{other}'. "
                    f"{_USE_A_GLOB}"
                )
        for *_, total in by_set:
            if len(files) != total:
                raise UserError(
                    f"'{path}' holds {len(files):,} files of a set of {total:,} shards, such as "
                    f"'{files[0].name}'. Download the whole set. Or: {_USE_A_GLOB}"
                )
    return Shards(path, tuple(files), folder, split)

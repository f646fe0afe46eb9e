"""`dataset=image_folder`: a folder of images per class."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gacli.config.datasets import ImageFolderConfig
from gacli.data import checks, images
from gacli.data.classes import learn_classes, note_near_twins, number_labels
from gacli.data.holdout import VALIDATION_NAMES, Part, divide, whole
from gacli.data.source import Data, DataInfo, Examples, Request, Split
from gacli.data.splits import chunks, digest, from_reader
from gacli.errors import UserError

TRAIN_NAMES = ("train", "training")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"}
SYSTEM_NAMES = {
    *("__macosx", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin"),
    *("system volume information", "lost+found", "@eadir", "__pycache__"),
}


@dataclass(frozen=True)
class Files:
    paths: list[str]
    labels: list[str]
    shapes: np.ndarray


def open_image_folder(config: ImageFolderConfig, request: Request) -> Data:
    if request.task != "classification":
        raise UserError(
            f"dataset=image_folder gives classes, so it cannot serve task={request.task}."
        )
    train_folder, validation_folder, notices = _find_splits(config.path)
    train = _scan(train_folder, config, request, notices)
    validation = _scan(validation_folder, config, request, notices) if validation_folder else None
    parts = divide(train, validation, config, request, lambda: np.array(train.store.labels))
    classes = learn_classes(train.store.labels, request.saved, f"'{train_folder}'")
    shapes = train.store.shapes[parts.train.indices]
    shape = images.choose_shape(config, images.typical_shape(shapes), request.saved)
    if not config.image_size and (shapes[:, :2] != shape[:2]).any():
        notices.append(images.resizing_notice(shape))

    def as_split(part: Part[Files]) -> Split:
        paths = part.store.paths
        labels = number_labels(part.store.labels, classes, lambda i: f"'{paths[i]}'")

        def read(indices: np.ndarray) -> Examples:
            return np.stack([read_image(paths[i], shape) for i in indices]), labels[indices], None

        return from_reader(read, part.indices, part.fingerprint, config.cache, images.THREADS)

    info = DataInfo(
        kind="images",
        input_shape=shape,
        input_dtype="float32",
        target_shape=(),
        classes=len(classes),
        class_names=classes,
        fingerprint=train.fingerprint,
    )
    checks.require_like_saved(info, request.saved)
    train_split, validation_split = parts.map(as_split)
    return Data(
        train=train_split,
        validation=validation_split,
        info=request.saved or info,
        notices=(*notices, *note_near_twins(classes), *parts.notices),
    )


def read_image(path: str, shape: images.Shape) -> np.ndarray:
    try:
        return images.decode(_read_file(path), shape)
    except images.BadImage as error:
        raise UserError(f"Cannot decode '{path}': {error}.") from error


def walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the visible files at any depth, following links but not their cycles."""
    if (real := folder.resolve()) not in ancestors:
        for entry in _entries(folder):
            yield from walk(entry, (*ancestors, real)) if entry.is_dir() else [entry]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _name(path: Path) -> str:
    """macOS stores accents apart from their letters. Order and labels must not depend on that."""
    return unicodedata.normalize("NFC", path.name)


def _entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir(), key=_name)
    except OSError as error:
        raise UserError(f"Cannot list '{folder}': {error.strerror}.") from error
    return [e for e in entries if e.name[0] != "." and e.name.lower() not in SYSTEM_NAMES]


def _read_file(path: str) -> bytes:
    try:
        if not os.path.isfile(path):  # noqa: PTH113 (Path would intern every name that it sees)
            raise images.BadImage("it is missing, or a broken link")
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read()
    except OSError as error:
        raise images.BadImage(str(error.strerror)) from error


def _find_splits(root: Path) -> tuple[Path, Path | None, list[str]]:
    folders = [entry for entry in _entries(root) if entry.is_dir()]
    with_classes = {
        folder.name.lower(): folder
        for folder in folders
        if folder.name.lower() in TRAIN_NAMES + VALIDATION_NAMES
        and any(entry.is_dir() and any(map(is_image, walk(entry))) for entry in _entries(folder))
    }
    train, validation = (
        next((with_classes[name] for name in names if name in with_classes), None)
        for names in (TRAIN_NAMES, VALIDATION_NAMES)
    )
    others = [f for f in folders if f not in (train, validation) and any(map(is_image, walk(f)))]
    # Beside `car` and `plane`, `train` is a class.
    if not train or (not validation and {f.name.lower() for f in others} - {*VALIDATION_NAMES}):
        return root, None, []
    return train, validation, [f"The folder '{folder}' is not used." for folder in others]


def _scan(
    folder: Path, config: ImageFolderConfig, request: Request, notices: list[str]
) -> Part[Files]:
    """Decode every image once, so that a corrupt one is named now and not hours into training."""
    paths, labels = _list_classes(folder, notices)
    request.announce(f"Checking {len(paths):,} images in '{folder}'.")
    shapes = np.zeros((len(paths), 3), np.int32)
    problems: dict[int, str] = {}
    hashes = np.zeros(len(paths), "S32")

    def check(indices: np.ndarray) -> None:
        for i in indices:
            try:
                content = _read_file(paths[i])
                shapes[i], hashes[i] = images.inspect(content), digest(labels[i], content)
            except images.BadImage as error:
                problems[i] = f"'{paths[i]}': {error}"

    with ThreadPoolExecutor(images.THREADS) as pool:
        list(pool.map(check, chunks(np.arange(len(paths)), 64)))
    if problems:
        listed = [problems[i] for i in sorted(problems)[:10]] + ["…"] * (len(problems) > 10)
        report = f"{len(problems):,} of {len(paths):,} images:\n  " + "\n  ".join(listed)
        if not config.skip_corrupt or len(problems) == len(paths):
            remedy = "" if config.skip_corrupt else ", or set dataset.skip_corrupt=true"
            raise UserError(f"Cannot decode {report}\nMend or remove them{remedy}.")
        notices.append(f"Skipping {report}")
    good = [i for i in range(len(paths)) if i not in problems]
    files = Files([paths[i] for i in good], [labels[i] for i in good], shapes[good])
    return whole(files, len(good), digest(hashes[good]))


def _list_classes(folder: Path, notices: list[str]) -> tuple[list[str], list[str]]:
    paths: list[str] = []
    labels: list[str] = []
    ignored: Counter[str] = Counter()
    for entry in _entries(folder):
        if not entry.is_dir():
            ignored["outside a class folder"] += is_image(entry)
            continue
        for path in walk(entry, (folder.resolve(),)):
            if is_image(path):
                paths.append(str(path))
            else:
                ignored[f"of type {path.suffix.lower() or 'unknown'}"] += 1
        if len(paths) == len(labels):
            notices.append(f"'{entry}' holds no images, so it is not a class.")
        labels += [_name(entry)] * (len(paths) - len(labels))
    summary = ", ".join(f"{count:,} {kind}" for kind, count in (+ignored).most_common(5))
    if not paths:
        raise UserError(
            f"'{folder}' has no images in class folders. Arrange them as cat/1.jpg, dog/2.png and "
            f"so on. {f'Files that do not count: {summary}.' if summary else ''}".rstrip()
        )
    if summary:
        notices.append(f"Ignoring files in '{folder}': {summary}.")
    return paths, labels

"""`dataset=image_folder`: a folder of images per class."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gacli.config.schema.datasets.images import ImageFolderConfig
from gacli.data import checks
from gacli.data.base import Data, Examples, Split
from gacli.data.holdout import TRAIN_NAMES, VALIDATION_NAMES, Part, hold_out, whole
from gacli.data.images.checks import check_images, list_problems
from gacli.data.images.codec import ImageCodec
from gacli.data.images.decoding import THREADS
from gacli.data.images.files import (
    holds_images,
    is_image,
    portable_name,
    refuse_unread_formats,
    unread_format,
    visible_entries,
    walk,
)
from gacli.data.labels import Labels, note_near_twins
from gacli.data.splits import digest, from_reader
from gacli.data.targets import ClassCodec, Request
from gacli.errors import UserError


@dataclass(frozen=True)
class Files:
    paths: list[str]
    labels: Labels
    checked: np.ndarray
    """What `check_images` found of each file."""


def open_image_folder(config: ImageFolderConfig, request: Request) -> Data:
    targets = request.targets.expect(ClassCodec, "dataset=image_folder gives classes, so it")
    train_folder, validation_folder, notices = _find_splits(config.path, config.test_path)
    train = _scan(train_folder, config, request, notices)
    validation = _scan(validation_folder, config, request, notices) if validation_folder else None
    if config.test_path and config.test_path.resolve().is_relative_to(train_folder.resolve()):
        raise UserError(f"dataset.test_path lies in '{train_folder}', which trains. Move it out.")
    test = _scan(config.test_path, config, request, notices) if config.test_path else None
    parts = hold_out(
        train, validation, config, request, lambda: train.store.labels.values, test=test
    )

    trained = train.store.checked[parts.train.indices]
    codec = ImageCodec.fit_files(trained, config, request.saved)
    for scanned in filter(None, (train, validation, test)):
        codec.require_suitable(scanned.store.checked, scanned.store.paths)
    if not config.image_size and (trained["shape"][:, :2] != codec.shape[:2]).any():
        notices.append(codec.resizing_notice)
    info = replace(codec.info, fingerprint=train.fingerprint)
    info = targets.fit_labels(info, train.store.labels, request.saved)

    def as_split(part: Part[Files]) -> Split:
        paths, y = part.store.paths, targets.encode_labels(part.store.labels, info)

        def read(indices: np.ndarray) -> Examples:
            return codec.encode([paths[i] for i in indices]), y[indices], None

        split = from_reader(read, part.indices, part.fingerprint, config.cache, THREADS)
        return replace(split, targets=lambda: y[part.indices])

    checks.require_like_saved(info, request.saved)
    return Data(
        **parts.splits(as_split, lambda files, index: files.paths[index]),
        info=request.saved or info,
        notices=(*notices, *note_near_twins(info.class_names or ()), *parts.notices),
    )


def _find_splits(root: Path, test: Path | None) -> tuple[Path, Path | None, list[str]]:
    folders = [entry for entry in visible_entries(root) if entry.is_dir()]
    folders = [folder for folder in folders if not (test and folder.samefile(test))]
    with_classes = {
        folder.name.lower(): folder
        for folder in folders
        if folder.name.lower() in TRAIN_NAMES + VALIDATION_NAMES
        and any(map(holds_images, visible_entries(folder)))
    }
    train, validation = (
        next((with_classes[name] for name in names if name in with_classes), None)
        for names in (TRAIN_NAMES, VALIDATION_NAMES)
    )
    others = [f for f in folders if f not in (train, validation) and holds_images(f)]
    # Beside `car` and `plane`, `train` is a class.
    if not train or (not validation and {f.name.lower() for f in others} - {*VALIDATION_NAMES}):
        return root, None, []
    return train, validation, [f"The folder '{folder}' is not used." for folder in others]


def _scan(
    folder: Path, config: ImageFolderConfig, request: Request, notices: list[str]
) -> Part[Files]:
    """Check every image, so that a corrupt one is named now and not hours into training."""
    paths, labels = _list_classes(folder, config.strict, notices)
    found, problems = check_images(folder, paths, request.announce, config=config)
    if problems:
        report = list_problems(problems, len(paths))
        if not config.skip_corrupt or len(problems) == len(paths):
            remedy = "" if config.skip_corrupt else ", or set dataset.skip_corrupt=true"
            raise UserError(f"Cannot decode {report}\nMend or remove them{remedy}.")
        notices.append(f"Skipping {report}")
    good = [i for i in range(len(paths)) if i not in problems]
    paths, names = [paths[i] for i in good], np.array([labels[i] for i in good], object)
    files = Files(paths, Labels(names, f"'{folder}'", lambda i: f"'{paths[i]}'"), found[good])
    return whole(files, len(good), digest(found["content"][good], "/".join(names)))


def _list_classes(folder: Path, strict: bool, notices: list[str]) -> tuple[list[str], list[str]]:
    paths: list[str] = []
    labels: list[str] = []
    ignored: Counter[str] = Counter()
    others: list[Path] = []
    for entry in visible_entries(folder):
        if not entry.is_dir():
            ignored["outside a class folder"] += is_image(entry)
            continue
        for path in walk(entry, (folder.resolve(),)):
            if is_image(path):
                paths.append(str(path))
            else:
                others.append(path)
                ignored[f"of type {path.suffix.lower() or 'unknown'}"] += 1
        if len(paths) == len(labels):
            notices.append(f"'{entry}' holds no images, so it is not a class.")
        labels += [portable_name(entry)] * (len(paths) - len(labels))
    if any(map(unread_format, others)):
        refuse_unread_formats([*map(Path, paths), *others], strict)
    summary = ", ".join(f"{count:,} {kind}" for kind, count in (+ignored).most_common(5))
    if not paths:
        raise UserError(
            f"'{folder}' has no images in class folders. Arrange them as cat/1.jpg, dog/2.png and "
            f"so on. {f'Files that do not count: {summary}.' if summary else ''}".rstrip()
        )
    if summary:
        notices.append(f"Ignoring files in '{folder}': {summary}.")
    return paths, labels

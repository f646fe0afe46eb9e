"""Finds image files on disk, and reads their bytes."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gacli.errors import UserError
from gacli.messages import counted

FORMATS = "JPEG, PNG, BMP, WebP, GIF or TIFF"
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"}
SYSTEM_NAMES = {
    *("__macosx", "icon\r", "thumbs.db", "desktop.ini", "$recycle.bin"),
    *("system volume information", "lost+found", "@eadir", "__pycache__"),
}
# Files of these formats are examples too, so passing over them would lose data.
_UNREAD = {
    "NIfTI": ".nii",
    "DICOM": ".dcm .dicom .ima",
    "NRRD": ".nrrd .nhdr",
    "MetaImage": ".mha .mhd",
    "MRC": ".mrc",
    "FITS": ".fits .fts",
    "microscope": ".czi .nd2 .lif .lsm .svs .ndpi .mrxs",
    "HEIF": ".heic .heif",
    "AVIF": ".avif",
    "JPEG 2000": ".jp2 .j2k .jpx",
    "JPEG XL": ".jxl",
    "Netpbm": ".ppm .pgm .pbm .pnm .pfm",
    "OpenEXR": ".exr",
    "TGA": ".tga",
    "camera raw": ".dng .cr2 .cr3 .nef .arw .orf .raf .rw2",
}
_UNREAD_BY_SUFFIX = {suffix: name for name, every in _UNREAD.items() for suffix in every.split()}
_MISNAMED = "misnamed"


class BadImage(UserError):
    """An image cannot be used. The message says why, and the caller adds which image it is."""


class PartlyUsable(BadImage):
    """An image is sound, but using it would lose something. `dataset.strict=false` accepts that."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def unread_format(path: Path) -> str | None:
    """Return the name of the file's format, if it is an image format that gacli does not read."""
    name = path.name.lower().removesuffix(".gz")
    _, dot, suffix = name.rpartition(".")
    if dot and suffix.isalnum() and not suffix.isdigit():
        return _UNREAD_BY_SUFFIX.get(dot + suffix)
    # Scanners and downloads leave names such as IM0001, 1.2.840.7 and cat.jpg_large.
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(132)
            is_readable = head.startswith((b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*"))
            return "DICOM" if head[128:] == b"DICM" else _MISNAMED if is_readable else None
    return None


def refuse_unread_formats(files: Iterable[Path], strict: bool) -> None:
    """Refuse images of other formats, except those beside a readable copy of the same name.

    Without `strict`, they are refused only if there is no readable image at all.
    """
    images, others = [], []
    for path in files:
        if is_image(path):
            images.append(path)
        elif unread_format(path):
            others.append(path)
    if not others or (images and not strict):
        return
    copied = {_without_suffixes(path) for path in images}
    if lost := [path for path in others if _without_suffixes(path) not in copied]:
        more = f" (and {counted(len(lost) - 1, 'more file')})" if len(lost) > 1 else ""
        if (name := unread_format(lost[0])) == _MISNAMED:
            raise UserError(
                f"'{lost[0]}'{more} is an image, but its name does not say so. Give such files "
                "their suffix, or move them away."
            )
        raise UserError(
            f"'{lost[0]}'{more}: gacli does not read {name} images. Convert such "
            "files to PNG or TIFF, which keep 16 bits"
            + (", or move them away." if images else ". For volumes, use dataset=arrays.")
        )


def _without_suffixes(path: Path) -> Path:
    """Give `a.dcm`, `a.nii.gz`, `a.png` and `a.dcm.png` the same name."""
    while path.suffix.lower() in (*SUFFIXES, *_UNREAD_BY_SUFFIX, ".gz"):
        path = path.with_suffix("")
    return path


def walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the visible files at any depth, following links but not their cycles."""
    if (real := folder.resolve()) not in ancestors:
        for entry in visible_entries(folder):
            yield from walk(entry, (*ancestors, real)) if entry.is_dir() else [entry]


def holds_images(path: Path) -> bool:
    return path.is_dir() and any(map(is_image, walk(path)))


def portable_name(path: Path) -> str:
    """Return the name in one Unicode form, since macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", path.name)


def visible_entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir(), key=portable_name)
    except OSError as error:
        raise UserError(f"Cannot list '{folder}': {error.strerror}.") from error
    return [e for e in entries if e.name[0] != "." and e.name.lower() not in SYSTEM_NAMES]


def read_file(path: str) -> bytes:
    try:
        if not os.path.isfile(path):  # noqa: PTH113 (Path would intern every name that it sees)
            raise BadImage("it is missing, or a broken link")
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read()
    except OSError as error:
        raise BadImage(str(error.strerror)) from error

"""Writing files: atomically, as strict JSON, and with failures explained."""

import errno
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gacli.errors import GacliError, UserError

# The errors that another path, or other permissions, would avoid.
BAD_PATH_ERRORS = {
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.ENOTDIR, errno.EISDIR),
    *(errno.ENOENT, errno.ENAMETOOLONG, errno.ELOOP),
}


class Unwritable(UserError):
    """This user cannot write at that path."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write in the folder `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise GacliError(
                f"Cannot write to {path}: the disk is full. Free some space and try again; "
                "earlier checkpoints are whole."
            ) from error
        if error.errno not in BAD_PATH_ERRORS:
            limit = "raise `ulimit -f`" if error.errno == errno.EFBIG else "check the disk"
            raise GacliError(
                f"Cannot write to {path}: {error.strerror or error}. To continue, {limit} or move "
                "the folder to another file system, and resume; earlier checkpoints are whole."
            ) from error
        culprit = Path(error.filename2 or error.filename or path)
        if error.errno in (errno.EEXIST, errno.EISDIR) and path in culprit.parents:
            raise Unwritable(
                f"Cannot write to {path}: {culprit} is in the way. Remove it."
            ) from error
        reason = "a file is in the way" if error.errno == errno.EEXIST else error.strerror
        raise Unwritable(
            f"Cannot write to {path} as user {os.getuid()}: {reason}. "
            "Make it a folder that this user can write, or choose another with run_dir=."
        ) from error


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write, which takes the place of `path` only once it is whole."""
    scratch = path.with_name(f".partial-{path.name}")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write each of `contents` atomically, under its relative path in `folder`."""
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)


def strict_json(value: Any) -> Any:
    """Turn NaN and infinity, which JSON lacks, into null."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Refuses work whose files would not fit on the disk, before it begins."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from gacli.errors import UserError
from gacli.messages import readable_size


def require_space(folder: Path, size: int, what: str, remedy: str) -> None:
    """`what` needs `size` bytes under `folder`, which need not exist yet."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    usage = shutil.disk_usage(nearest)
    if usage.total and size > usage.free:  # Some network file systems report no sizes at all.
        raise UserError(
            f"{what} needs {readable_size(size)} in '{folder}', and that disk has "
            f"{readable_size(usage.free)} free. Free some space, or {remedy}."
        )


def size_on_disk(paths: Iterable[Path]) -> int:
    """The bytes in those of `paths` that are files."""
    return sum(path.stat().st_size for path in paths if path.is_file())

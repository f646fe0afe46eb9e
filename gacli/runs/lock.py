"""The lock that keeps a second process from writing to a run's folder."""

import errno
import fcntl
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gacli.errors import UserError
from gacli.runs.files import writing
from gacli.safe_text import shown

LOCK_NAME = ".lock"
# A killed run's training process holds the lock for a moment longer than its parent.
LOCK_WAIT_SECONDS = 2


@contextmanager
def lock_folder(path: Path) -> Iterator[int]:
    """Make the folder and lock it. Yields the lock's descriptor, for child processes to hold.

    The kernel drops the lock when its last holder dies, so a dead run never blocks a resume.
    Folders made here are removed again if they are still empty at the end.
    """
    with writing(path):
        made = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        descriptor = _lock(path / LOCK_NAME)
    try:
        yield descriptor
    finally:
        with suppress(OSError):
            (path / LOCK_NAME).unlink()
        os.close(descriptor)
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def _lock(file: Path) -> int:
    # A file, because NFS locks a folder only against processes on the same host.
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        if _try_lock(descriptor, file):
            with suppress(OSError):  # The holder's name is optional, and the disk may be full.
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            return descriptor
        holder = os.read(descriptor, 200).decode(errors="replace") or "another process"
        os.close(descriptor)
        if time.monotonic() > deadline:
            raise UserError(
                f"{file.parent} is in use by {holder}. Wait for it to end, stop it, or choose "
                "another run_dir."
            )
        time.sleep(0.05)


def _try_lock(descriptor: int, file: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed this file between our opening and locking it.
        return os.path.samestat(os.fstat(descriptor), file.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        # Some cluster file systems are mounted without locks, and must still hold runs.
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            warning = f"Warning: {file.parent} cannot be locked against a second run."
            print(shown(warning), file=sys.stderr)
            return True
        raise

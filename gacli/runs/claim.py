"""Making a run's folder, and holding it so that no other process writes there."""

import errno
import fcntl
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gacli.errors import GacliError, UserError

LOCK_NAME = ".lock"
# A killed run's training process holds the lock for a moment longer than its parent.
LOCK_WAIT_SECONDS = 2


def outputs_root() -> Path:
    return Path(os.environ.get("GACLI_OUTPUTS") or "outputs")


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
        reason = "a file is in the way" if error.errno == errno.EEXIST else error.strerror
        raise UserError(
            f"Cannot write to {path} as user {os.getuid()}: {reason}. "
            "Make it a folder that this user can write, or choose another with run_dir=."
        ) from error


def new_folder() -> Path:
    """Make a folder that no other run has, though it start in the same second."""
    root, stamp = outputs_root(), time.strftime("%Y-%m-%d_%H-%M-%S")
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        while True:
            path = root / (stamp + next(suffixes))
            with suppress(FileExistsError):
                path.mkdir()
                return path


@contextmanager
def claim(path: Path) -> Iterator[int]:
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
            with suppress(OSError):  # The name is a courtesy, and the disk may be full.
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
            print(f"Warning: {file.parent} cannot be locked against a second run.", file=sys.stderr)
            return True
        raise

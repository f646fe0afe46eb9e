"""The fork server, which imports TensorFlow once for all of a command's processes."""

import multiprocessing.forkserver
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_is_used = False


def warm_up() -> None:
    """Start importing TensorFlow in the background."""
    global _is_used
    _is_used = True
    _start()


@contextmanager
def started_early() -> Iterator[None]:
    """Start the server now, and end it afterwards if nothing has called `warm_up`."""
    with suppress(OSError):  # The first job tries again, and explains a failure.
        _start()
    try:
        yield
    finally:
        # It would notice that this process has gone only once it has imported everything.
        pid = vars(multiprocessing.forkserver)["_forkserver"]._forkserver_pid
        if pid and not _is_used:
            os.kill(pid, signal.SIGKILL)


def _start() -> None:
    multiprocessing.set_forkserver_preload(["gacli.launch.process.preload"])
    is_tuned = "GLIBC_TUNABLES" in os.environ
    # malloc reads this only as a process starts. A new large tensor then takes a page fault for
    # each 2 MB, and not for each 4 kB.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        if not is_tuned:
            del os.environ["GLIBC_TUNABLES"]

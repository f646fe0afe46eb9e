"""The fork server, which imports TensorFlow once for all of a command's processes."""

import multiprocessing.forkserver
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType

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


@contextmanager
def apart_from_caller() -> Iterator[None]:
    """Keep `multiprocessing` from rerunning the caller's script, or fixing its start method."""
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    stand_in = ModuleType("__main__")
    vars(stand_in).update(vars(main), __file__=None, __spec__=None)  # Other threads may look in it.
    sys.modules["__main__"] = stand_in
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)


def _start() -> None:
    multiprocessing.set_forkserver_preload(["gacli.launch.process.preload"])
    is_tuned = "GLIBC_TUNABLES" in os.environ
    # malloc reads this only as a process starts. A new large tensor then takes a page fault for
    # each 2 MB, and not for each 4 kB.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    try:
        with apart_from_caller():
            multiprocessing.forkserver.ensure_running()
    finally:
        if not is_tuned:
            del os.environ["GLIBC_TUNABLES"]

"""The fork server, which imports TensorFlow once for all of a command's processes."""

import multiprocessing.forkserver
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType

# malloc reads this only as a process starts. A new large tensor then takes a page fault for each
# 2 MB, and not for each 4 kB.
_TUNABLES, _HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"

_swapping_main = threading.RLock()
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
        if not _is_used and (pid := _server_pid()):
            os.kill(pid, signal.SIGKILL)


@contextmanager
def apart_from_caller() -> Iterator[None]:
    """Keep `multiprocessing` from rerunning the caller's script, or fixing its start method."""
    with _swapping_main:
        main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
        stand_in = ModuleType("__main__")
        # Other threads may look in it.
        vars(stand_in).update(vars(main), __file__=None, __spec__=None)
        sys.modules["__main__"] = stand_in
        try:
            yield
        finally:
            sys.modules["__main__"] = main
            multiprocessing.set_start_method(method, force=True)


def _start() -> None:
    multiprocessing.set_forkserver_preload(["gacli.launch.process.preload"])
    with apart_from_caller():
        # After the first time, the threads of other jobs may be reading the environment.
        if tunes := not (_server_pid() or _TUNABLES in os.environ):
            os.environ[_TUNABLES] = _HUGE_PAGES
        try:
            multiprocessing.forkserver.ensure_running()
        finally:
            if tunes:
                del os.environ[_TUNABLES]


def _server_pid() -> int | None:
    return vars(multiprocessing.forkserver)["_forkserver"]._forkserver_pid

"""Settings of the host's two memory managers: glibc's malloc and Python's garbage collector."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_OBJECTS_PER_COLLECTION = 100_000


def keep_freed_memory() -> None:
    """Make glibc let the next micro-batch reuse the pages that the last one freed.

    Otherwise every large tensor is mapped and zeroed afresh, which takes 40% of a small conv net's
    time on a CPU. Call it after making a distributed iterator, which resets the trim threshold.
    """
    tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or tuned_by_user:
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # The most that glibc accepts.
    mallopt(_M_TRIM_THRESHOLD, 2**30)
    mallopt(_M_TOP_PAD, 64 * 2**20)  # A thread's whole heap, which is then kept when it empties.


def release_freed_memory() -> None:
    """The steps have threads of their own, and glibc keeps each thread's free memory apart."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For building and tracing, which make millions of objects and keep most of them."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _OBJECTS_PER_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)

"""Keeps glibc from handing each micro-batch's memory back to the kernel."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Let the next micro-batch reuse the pages that the last one freed.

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

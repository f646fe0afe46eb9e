"""The cores and the memory that this host gives a process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller: cgroup v2 has no name for it, and v1 has a tree of its own.
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def host_memory() -> int:
    """The bytes that this process may use, which Slurm or a container may limit."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup, and of each group around it."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents) if controller in LIMIT_FILES else ():
            with suppress(OSError, ValueError):  # No limit is a missing file, or "max".
                yield int((CGROUPS / controller / group / LIMIT_FILES[controller]).read_text())


def usable_cores() -> int:
    """The cores that this process may use, which Slurm or a container may limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""Whether this host has the cores and the memory for what a config asks of it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gacli.cluster.layout import usable_cores
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.messages import counted

# Less than any process needs that has started TensorFlow, so only the hopeless is refused.
LEAST_BYTES_PER_PROCESS = 200e6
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


def check_capacity(config: Config, has_gpus: bool, jobs_at_once: int = 1) -> list[str]:
    """Refuse more processes than memory can hold. Returns warnings of what will be slow or fail."""
    strategy, cores, memory = config.strategy, usable_cores(), host_memory()
    host = f"this host has {counted(cores, 'core')} and {memory / 1e9:.0f} GB of memory"
    counts = {"strategy.workers": strategy.workers or 1, "sweep.parallel": jobs_at_once}
    keys = " or ".join(key for key, count in counts.items() if count > 1)
    processes = counts["strategy.workers"] * jobs_at_once
    too_many = f"{processes:,} training processes would run at once, and {host}. Lower {keys}."
    if processes * LEAST_BYTES_PER_PROCESS > memory:
        raise UserError(too_many)
    warnings = [too_many] if processes > max(4, 2 * cores) else []

    devices = max(strategy.device_ids or [0]) + 1
    on_cpu = strategy.accelerator == "cpu" or not has_gpus
    if on_cpu and devices > max(8, 4 * cores):
        warnings.append(
            f"strategy.devices makes {devices:,} logical CPU devices, and {host}. Each replica "
            "costs time and memory, and adds no speed."
        )
    if (least := 4 * config.model.least_weights) > memory:
        warnings.append(
            f"The model's weights alone take over {least / 1e9:,.0f} GB, and {host}. Check the "
            "sizes under `model`."
        )
    return warnings

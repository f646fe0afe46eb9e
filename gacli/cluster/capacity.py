"""Whether a config's replicas, batch sizes and processes can work, before TensorFlow starts."""

from gacli.cluster.discovery import find_cluster, find_tpu
from gacli.cluster.host import host_memory, usable_cores
from gacli.config.batch import plan_batches
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.messages import counted

# Less than any process needs that has started TensorFlow, so only the hopeless is refused.
LEAST_BYTES_PER_PROCESS = 200e6


def expected_replicas(config: Config, gpus: int | None) -> int | None:
    """The run's replica count, or None if only the run can tell. It will see `gpus` GPUs."""
    strategy = config.strategy
    if find_tpu(strategy):
        return None
    cluster = find_cluster(strategy)
    workers = len(cluster.members) if cluster else 1
    if ids := (cluster and cluster.members[0].devices) or strategy.device_ids:
        return workers * len(ids)
    if strategy.name == "one_device":
        return 1
    if strategy.accelerator == "cpu" or gpus == 0:
        return workers * (2 if strategy.name == "mirrored" else 1)
    return gpus if workers == 1 else None


def check_layout(config: Config, gpus: int | None) -> None:
    """Refuse a cluster or batch sizes that cannot work, without waiting for TensorFlow."""
    check_batches(config, expected_replicas(config, gpus))


def check_batches(config: Config, replicas: int | None) -> None:
    if replicas is None and config.global_batch_size is not None:
        # Whether the micro-batch agrees with the other two sizes depends on the replicas.
        config = config.model_copy(update={"micro_batch_size": None})
    plan_batches(config, replicas or 1)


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

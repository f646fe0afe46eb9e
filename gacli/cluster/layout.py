"""The cores and replicas that a run can expect, before TensorFlow has listed the devices."""

import os

from gacli.cluster.discovery import find_cluster, find_tpu
from gacli.config.batch import plan_batches
from gacli.config.schema import Config


def usable_cores() -> int:
    """The cores that this process may use, which Slurm or a container may limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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

"""The workers' first exchange: they compare their devices, and choose NCCL or the ring."""

from collections.abc import Sequence

from gacli.cluster.members import Cluster
from gacli.compat.collectives import set_communication
from gacli.errors import UserError
from gacli.messages import counted
from gacli.runs.events import Notice
from gacli.strategies.context import DistributedContext

# How to give each worker a GPU of its own, by the cluster's source.
OWN_GPUS = {
    "Slurm": "Give srun --gpus-per-task, or one task per node.",
    "TF_CONFIG": "Give each worker its own in CUDA_VISIBLE_DEVICES.",
    "strategy.resource_spec": "List different GPUs for them.",
    "strategy.workers": "Start no more workers than there are GPUs.",
}


def compare_devices(dist: DistributedContext, cluster: Cluster, communication: str) -> list[Notice]:
    """Refuse unequal devices, choose NCCL or the ring, and return the chief's notices.

    All workers must call it, before anything is traced.
    """
    each = f"{len(dist.devices)} {dist.accelerator.upper()}"
    counts, uuids, problems, requests = zip(
        *dist.all_gather([each, dist.gpu_uuids, dist.gpu_problems, communication]), strict=True
    )
    if dist.firewall:  # Each worker has checked every other's health by now.
        dist.firewall.stop_looking_up()
    # Workers that count the replicas differently would wait for one another for ever.
    if len(set(counts)) > 1:
        listed = ", ".join(f"{cluster.name(rank)} has {n}" for rank, n in enumerate(counts))
        raise UserError(
            f"The workers have unequal device counts: {listed}. Give every worker the same "
            "strategy.devices and strategy.accelerator."
        )
    warnings = [
        f"On {cluster.name(rank)}: {problem}"
        for rank in range(1, dist.workers)
        for problem in problems[rank]
        if problem not in dist.gpu_problems
    ]

    ranks = _two_ranks_on_one_gpu(uuids)
    if ranks:
        names = " and ".join(map(cluster.name, ranks))
        shared = f"{names} use the same GPU. {OWN_GPUS[cluster.source]}"
        if "nccl" in requests:
            raise UserError(f"strategy.communication=nccl cannot work, because {shared}")
        warnings.append(f"This run is slower because {shared}")
    use_nccl = dist.accelerator == "gpu" and not ranks and "ring" not in requests
    set_communication(dist.strategy, "nccl" if use_nccl else "ring")

    if not dist.is_chief:
        return []
    summary = (
        f"{dist.workers} workers from {cluster.source}, with "
        f"{counted(len(dist.devices), dist.accelerator.upper())} each, "
        f"all-reducing by {'NCCL' if use_nccl else 'ring'}."
    )
    return [Notice(summary), *(Notice(text, warning=True) for text in warnings)]


def _two_ranks_on_one_gpu(uuids_by_rank: Sequence[Sequence[str]]) -> tuple[int, int] | None:
    first_user: dict[str, int] = {}
    for rank, uuids in enumerate(uuids_by_rank):
        for uuid in uuids:
            if first_user.setdefault(uuid, rank) != rank:
                return first_user[uuid], rank
    return None

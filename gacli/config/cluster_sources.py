"""Finding the cluster that the config or the environment describes."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from gacli.config.cluster import Cluster, Member, check_addresses, split_address
from gacli.config.resource_spec import read_resource_spec
from gacli.config.schema import Config
from gacli.config.strategy import StrategyConfig
from gacli.errors import UserError, did_you_mean

TF_CONFIG_EXAMPLE = (
    '{"cluster": {"worker": ["host0:15000", "host1:15000"]}, '
    '"task": {"type": "worker", "index": 0}}'
)
ROLES = ("chief", "master", "worker")  # `master` is the older name for `chief`.


def find_tpu(strategy: StrategyConfig, environment: Mapping[str, str] = os.environ) -> str | None:
    """The name of the TPU to train on. Nothing is ever asked of a cloud's metadata server."""
    name = strategy.tpu or environment.get("TPU_NAME")
    if strategy.name == "tpu" and not name:
        raise UserError(
            "strategy=tpu needs a TPU's name. Set strategy.tpu=NAME or TPU_NAME; on a TPU VM the "
            "name is `local`."
        )
    chose_devices = (strategy.accelerator, strategy.devices) != ("auto", "auto")
    left_open = not (chose_devices or strategy.workers or strategy.resource_spec)
    return name if name and strategy.name in ("auto", "tpu") and left_open else None


def find_cluster(
    strategy: StrategyConfig, environment: Mapping[str, str] = os.environ
) -> Cluster | None:
    """The config wins over the environment. A cluster may have one member."""
    if strategy.resource_spec:
        return _from_resource_spec(strategy)
    if strategy.workers:
        count = strategy.workers
        # Port 0 stands for a free one, which each attempt chooses anew.
        members = (Member(host="127.0.0.1", port=0, gpu_share=(n, count)) for n in range(count))
        return Cluster(members=tuple(members), source="strategy.workers")
    if strategy.name in ("one_device", "mirrored") or find_tpu(strategy, environment):
        return None
    cluster = _from_tf_config(environment) or _from_slurm(environment, strategy.port)
    if cluster is None and strategy.name == "multi_worker":
        raise UserError(
            "strategy=multi_worker found no workers. Set TF_CONFIG, start gacli with srun, or set "
            "strategy.resource_spec=FILE or strategy.workers=N. To train on this host alone, use "
            "strategy=auto."
        )
    return cluster


def find_peers(strategy: StrategyConfig) -> Cluster | None:
    """The cluster, if other gacli commands, started by something else, train with this one."""
    cluster = find_cluster(strategy)
    return cluster if cluster and cluster.is_external and len(cluster.members) > 1 else None


def check_cluster(config: Config) -> Cluster | None:
    """The cluster, if there are several workers and this config can train on them."""
    cluster = find_cluster(config.strategy)
    if cluster is None or len(cluster.members) == 1:
        return None
    if cluster.is_external and config.accum_steps == "auto":
        raise UserError(
            f"accum_steps=auto must restart every worker with each new split, and {cluster.source} "
            "starts these. Find the value on one such host, with its share of the batch, and set "
            "micro_batch_size or accum_steps. A resource spec can use auto."
        )
    return cluster


def _from_resource_spec(strategy: StrategyConfig) -> Cluster:
    assert strategy.resource_spec
    members = read_resource_spec(strategy.resource_spec, strategy.port)
    devices = len(members) * len(members[0].devices or ())
    if (strategy.name == "one_device" and devices > 1) or (
        strategy.name == "mirrored" and len(members) > 1
    ):
        listed = f"{len(members)} nodes" if len(members) > 1 else f"{devices} devices"
        raise UserError(
            f"{strategy.resource_spec} lists {listed}, which strategy={strategy.name} cannot "
            "use. Use strategy=auto, which follows the file."
        )
    return Cluster(members=members, source="strategy.resource_spec")


def _from_tf_config(environment: Mapping[str, str]) -> Cluster | None:
    text = environment.get("TF_CONFIG", "").strip()
    try:
        return _parse_tf_config(json.loads(text)) if text else None
    except (json.JSONDecodeError, RecursionError) as error:
        problem = f"it is not JSON ({error})"
    except ValueError as error:
        problem = str(error)
    raise UserError(f"TF_CONFIG is malformed: {problem}.\nA right one: {TF_CONFIG_EXAMPLE}")


def _parse_tf_config(given: Any) -> Cluster | None:
    if not isinstance(given, dict):
        raise ValueError("it must be a JSON object")
    # Some services set an empty TF_CONFIG, or one with only keys of their own, for a lone host.
    if given.keys() <= {"environment", "job"}:
        return None
    roles, task = given.get("cluster"), given.get("task")
    if not isinstance(roles, dict) or not roles:
        raise ValueError('"cluster" must map "worker", and perhaps "chief", to lists of addresses')
    for role, addresses in roles.items():
        if role not in ROLES and addresses:
            raise ValueError(
                f'gacli has no use for "{role}" tasks, only for "chief" and "worker"'
                + did_you_mean(role, ROLES).replace(" Did", " (did").replace("?", "?)")
            )
        if not isinstance(addresses, list) or not all(isinstance(a, str) for a in addresses):
            raise ValueError(f'"{role}" must be a list of "host:port" strings')
    tasks = [(role, index) for role in ROLES for index in range(len(roles.get(role, ())))]
    if sum(role != "worker" for role, _ in tasks) > 1:
        raise ValueError("it has more than one chief")
    if not isinstance(task, dict) or not {"type", "index"} <= task.keys():
        raise ValueError('"task" must give the "type" and the "index" of this process')
    place = (task["type"], int(task["index"]) if str(task["index"]).isdecimal() else None)
    if place not in tasks:
        raise ValueError(f'"cluster" has no task {task["index"]} of type "{task["type"]}"')
    members = tuple(_member_at(roles[role][index]) for role, index in tasks)
    check_addresses(members)
    return Cluster(members=members, source="TF_CONFIG", index=tasks.index(place))


def _member_at(address: str) -> Member:
    host, port = split_address(address.strip().removeprefix("grpc://"))
    if port is None:
        raise ValueError(f"'{address}' has no port")
    return Member(host=host, port=port)


def _from_slurm(environment: Mapping[str, str], first_port: int | None) -> Cluster | None:
    # Only srun sets the step's variables: a batch script itself is one process.
    if "SLURM_STEP_NUM_TASKS" not in environment:
        return None
    try:
        hosts = expand_hostlist(environment["SLURM_STEP_NODELIST"])
        counts = _tasks_per_node(environment["SLURM_STEP_TASKS_PER_NODE"])
        node, place = int(environment["SLURM_NODEID"]), int(environment["SLURM_LOCALID"])
        # Every task must reach the same ports, and other jobs on these nodes different ones.
        slot = (int(environment["SLURM_JOB_ID"]) + 61 * int(environment["SLURM_STEP_ID"])) % 190
        first_port = first_port or 20000 + 64 * slot
        sharing = not _slurm_binds_gpus(environment)
        members = tuple(
            Member(host=host, port=first_port + n, gpu_share=(n, count) if sharing else (0, 1))
            for host, count in zip(hosts, counts, strict=True)
            for n in range(count)
        )
        if place >= counts[node]:
            raise ValueError(f"node {node} has no task {place}")
        check_addresses(members)
    except (KeyError, IndexError, ValueError) as error:
        cause = f"{error} is not set" if isinstance(error, KeyError) else error
        raise UserError(
            f"Cannot read this Slurm step's variables: {cause}. Pass all SLURM_ variables on to "
            "gacli, or describe the cluster in TF_CONFIG."
        ) from error
    # By node and place, not SLURM_PROCID, whose order depends on srun's --distribution.
    return Cluster(members=members, source="Slurm", index=sum(counts[:node]) + place)


def _slurm_binds_gpus(environment: Mapping[str, str]) -> bool:
    binding = environment.get("SLURM_GPU_BIND", "") + environment.get("SLURM_TRES_BIND", "")
    if binding:
        return "none" not in binding
    return "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get(
        "SLURM_TRES_PER_TASK", ""
    )


def _tasks_per_node(text: str) -> list[int]:
    """`2(x3),1` is three nodes with two tasks, and one with one."""
    counts = []
    for part in text.split(","):
        count, _, repeats = part.rstrip(")").partition("(x")
        counts += [int(count)] * int(repeats or 1)
    return counts


def expand_hostlist(text: str) -> list[str]:
    """`gpu[08-10,12],login` is gpu08, gpu09, gpu10, gpu12 and login."""
    hosts = []
    for pattern in re.findall(r"(?:[^,[]|\[[^]]*\])+", text):
        pieces = re.split(r"\[([^]]*)\]", pattern)
        choices = [_numbers(piece) if n % 2 else [piece] for n, piece in enumerate(pieces)]
        hosts += ["".join(choice) for choice in itertools.product(*choices)]
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers

"""Finding the cluster that the config or the environment describes."""

import json
import os
from collections.abc import Mapping
from typing import Any

from gacli.cluster.members import Cluster, Member, check_addresses, split_address
from gacli.cluster.resource_spec import read_resource_spec
from gacli.cluster.slurm import in_interactive_shell, read_slurm_step
from gacli.config.schema.strategy import StrategyConfig
from gacli.errors import UserError
from gacli.messages import did_you_mean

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
    """The cluster of the config, or else of the environment. It may have just one member."""
    if strategy.resource_spec:
        return _from_resource_spec(strategy)
    if strategy.workers:
        count = strategy.workers
        # Port 0 stands for a free one, which each attempt chooses anew.
        members = (Member(host="127.0.0.1", port=0, gpu_share=(n, count)) for n in range(count))
        return Cluster(members=tuple(members), source="strategy.workers")
    if strategy.name in ("one_device", "mirrored") or find_tpu(strategy, environment):
        return None
    cluster = read_tf_config(environment) or read_slurm_step(environment, strategy.port)
    if cluster is None and strategy.name == "multi_worker":
        if in_interactive_shell(environment):
            raise UserError(
                "strategy=multi_worker found no workers: under `srun --pty`, only this task runs "
                "what you type. Put `srun --overlap` before the command, or use strategy=auto."
            )
        raise UserError(
            "strategy=multi_worker found no workers. Set TF_CONFIG, start gacli with srun, or set "
            "strategy.resource_spec=FILE or strategy.workers=N. To train on this host alone, use "
            "strategy=auto."
        )
    return cluster


def find_multi_worker_cluster(strategy: StrategyConfig) -> Cluster | None:
    """The cluster, if it has more than one worker."""
    cluster = find_cluster(strategy)
    return cluster if cluster and len(cluster.members) > 1 else None


def find_external_cluster(strategy: StrategyConfig) -> Cluster | None:
    """The cluster, if other gacli commands, started by something else, train with this one."""
    cluster = find_multi_worker_cluster(strategy)
    return cluster if cluster and cluster.is_external else None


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


def read_tf_config(environment: Mapping[str, str]) -> Cluster | None:
    """The cluster in `TF_CONFIG`, as Kubeflow and cloud services set it."""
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
    own = (task["type"], int(task["index"]) if str(task["index"]).isdecimal() else None)
    if own not in tasks:
        raise ValueError(f'"cluster" has no task {task["index"]} of type "{task["type"]}"')
    members = tuple(_member_at(roles[role][index]) for role, index in tasks)
    check_addresses(members)
    return Cluster(members=members, source="TF_CONFIG", rank=tasks.index(own))


def _member_at(address: str) -> Member:
    host, port = split_address(address.strip().removeprefix("grpc://"))
    if port is None:
        raise ValueError(f"'{address}' has no port")
    return Member(host=host, port=port)

"""Three real workers. This also fails if an upgrade changes what `compat.collectives` leans on."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import collective_ops

from gacli.cluster.members import Cluster, Member
from gacli.errors import UserError
from gacli.launch.process.parent import call_in_child
from gacli.strategies import connect
from gacli.strategies.handshake import compare_devices
from gacli.strategies.health_check import HealthCheck
from tests.launch.processes import free_ports
from tests.strategies.test_connection import all_reduce_hints, config

RECEIVE, RECEIVE_WHOLE = tf.raw_ops.CollectiveBcastRecvV2, collective_ops.broadcast_recv
# Around the edges of the smallest and the largest message.
LENGTHS = [0, 1, 249, 250, 251, 256, 257, 5000, 2**24, 2**24 + 3]
# For each rank, its GPUs' UUIDs as letters and its `strategy.communication`.
HANDSHAKES = {
    "own GPUs": [("ab", "auto"), ("cd", "auto"), ("ef", "auto")],
    "one asks for the ring": [("ab", "auto"), ("cd", "ring"), ("ef", "auto")],
    "two share a GPU": [("ab", "auto"), ("cd", "auto"), ("ed", "auto")],
    "two share a GPU under NCCL": [("ab", "nccl"), ("ab", "nccl"), ("ef", "nccl")],
    "unequal counts": [("ab", "auto"), ("c", "auto"), ("ef", "auto")],
}


def values(rank):
    return ["é" * (length * rank // 12) + "x" * length for length in LENGTHS[:-2]]


def handshake(dist, cluster, uuids, communication):
    problems = ("The driver is old.",) if dist.rank == 2 else ()
    on_gpus = replace(
        dist, accelerator="gpu", devices=tuple(uuids), gpu_uuids=tuple(uuids), gpu_problems=problems
    )
    try:
        notices = compare_devices(on_gpus, cluster, communication)
    except UserError as error:
        return None, str(error)
    return all_reduce_hints(dist.strategy), " ".join(notice.text for notice in notices)


def initial_values(dist):
    """Whether both replicas start from the chief's value, and the messages that brought it."""

    def drawn(seed, size, dtype):
        return np.random.default_rng(seed).random(size, np.float32).astype(dtype)

    cases = {
        "small": (dist.rank, 5, "float32"),
        "large": (dist.rank, 2**22 + 3, "float32"),
        "last differs": (dist.rank // 2, 2**19 + 1, "bfloat16"),
        "alike": (0, 2**19, "float32"),
    }
    seen = {}
    for name, (seed, size, dtype) in cases.items():
        with (
            dist.strategy.scope(),
            mock.patch.object(tf.raw_ops, "CollectiveBcastRecvV2", wraps=RECEIVE) as pieces,
            mock.patch.object(collective_ops, "broadcast_recv", wraps=RECEIVE_WHOLE) as whole,
        ):
            weight = keras.Variable(drawn(seed, size, dtype), dtype=dtype)
        copies = dist.strategy.experimental_local_results(weight.value)
        is_chiefs = [np.array_equal(copy.numpy(), drawn(0, size, dtype)) for copy in copies]
        seen[name] = (is_chiefs, whole.call_count, pieces.call_count)
    return seen


def work(cluster):
    dist = connect(config("strategy.accelerator=cpu", "strategy.devices=2"), cluster)
    HealthCheck(cluster, timeout_seconds=30).wait_for_all(120, on_delay=print)
    seen = {name: handshake(dist, cluster, *case[dist.rank]) for name, case in HANDSHAKES.items()}
    seen["gathered"] = [dist.all_gather(value) for value in values(dist.rank)]
    contents = [random.Random(length).randbytes(length) for length in LENGTHS]
    seen["intact"] = [dist.broadcast(sent if dist.is_chief else None) == sent for sent in contents]
    seen["initial values"] = initial_values(dist)
    dist.exit_barrier()
    return seen | {"replicas": dist.replicas}


@pytest.fixture(scope="module")
def ranks():
    """What each rank saw."""
    closed_port, *ports = free_ports(4)
    members = tuple(Member(host="127.0.0.1", port=port) for port in ports)

    def start(rank):
        cluster = Cluster(members=members, source="Slurm", rank=rank)
        # A proxy that is set for downloads must not come between the workers.
        proxy = {"http_proxy": f"http://127.0.0.1:{closed_port}", "no_proxy": ""}
        return call_in_child("tests.strategies.test_collectives:work", cluster, environment=proxy)

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(start, range(3)))


def test_values_and_bytes_of_any_length_reach_every_worker(ranks):
    gathered = [list(row) for row in zip(*map(values, range(3)), strict=True)]
    for seen in ranks:
        assert seen["replicas"] == 6 and seen["gathered"] == gathered and all(seen["intact"])


def test_workers_start_from_the_chiefs_values_and_no_large_one_crosses_whole(ranks):
    both = [True, True]
    for seen in ranks[1:]:
        assert seen["initial values"] == {
            "small": (both, 1, 0),
            "large": (both, 0, 2),
            "last differs": (both, 0, 1),
            "alike": (both, 0, 0),
        }


def test_all_workers_take_nccl_only_if_no_two_share_a_gpu(ranks):
    for seen in ranks:
        assert seen["own GPUs"][0] == {"nccl"}
        assert seen["one asks for the ring"][0] == seen["two share a GPU"][0] == {"ring"}
        assert "nccl cannot work, because worker 0" in seen["two share a GPU under NCCL"][1]
        assert "has 2 GPU, worker 1" in seen["unequal counts"][1]


def test_the_chief_alone_names_a_shared_gpu_and_another_hosts_old_driver(ranks):
    chiefs, *others = (seen["two share a GPU"][1] for seen in ranks)
    assert others == ["", ""]
    assert re.search(r"worker 1 \S+ and worker 2 \S+ use the same GPU.*--gpus-per-task", chiefs)
    assert re.search(r"On worker 2 \S+ The driver is old", chiefs)

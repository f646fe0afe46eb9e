"""Starting a worker without TensorFlow's coordination service, and asking after its peers.

That service waits an hour for a missing worker, and ends a process without saying why. With the
health check below, gacli can name the worker that is missing.
"""

from collections.abc import Sequence
from unittest import mock

import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context


def start_worker(
    addresses: Sequence[str],
    index: int,
    devices: Sequence[str],
    implementation: tf.distribute.experimental.CommunicationImplementation,
) -> tf.distribute.MultiWorkerMirroredStrategy:
    """Listen at `addresses[index]`, with a replica on each of `devices`. Waits for no peer."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(addresses)}),
        task_type="worker",
        task_id=index,
        rpc_layer="grpc",
    )
    local_devices = tuple(f"/job:worker/task:{index}/device:{device}" for device in devices)
    context.context().configure_coordination_service(service_type="")
    with mock.patch.multiple(
        CollectiveAllReduceExtended,
        _enable_check_health=False,
        # The stock method gives a worker without GPUs one replica, whatever devices it has.
        _initialize_local_devices=lambda *_: (local_devices, devices[0].partition(":")[0]),
    ):
        return tf.distribute.MultiWorkerMirroredStrategy(
            resolver, tf.distribute.experimental.CommunicationOptions(implementation=implementation)
        )


def check_peer(index: int, timeout_seconds: float) -> None:
    """Raise an `OpError` unless that worker answers, and is the process that it was before."""
    context.context().check_collective_ops_peer_health(
        f"/job:worker/replica:0/task:{index}", round(timeout_seconds * 1000)
    )

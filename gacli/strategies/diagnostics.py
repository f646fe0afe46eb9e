"""The part of `gacli doctor` that needs TensorFlow. Each function runs in a fresh process."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from gacli.cluster.nvidia import dotted
from gacli.compat import cuda
from gacli.config.schema import Config
from gacli.errors import GacliError, UserError
from gacli.strategies import DistributedContext, connect
from gacli.strategies.connection import describe_auto
from gacli.strategies.devices import gpu_problems

STEPS = 5


def inspect_installation() -> dict[str, Any]:
    """Versions and devices as plain values, since the caller does not import TensorFlow."""
    try:
        auto = describe_auto()
    except UserError as error:
        auto = f"would stop: {error}"
    cuda_build = tf.test.is_built_with_cuda()
    gpus = tf.config.list_physical_devices("GPU")
    return {
        "versions": {"TensorFlow": tf.__version__, "Keras": keras.__version__},
        "gpus": [_describe(gpu) for gpu in gpus],
        "gpu_problems": gpu_problems(range(len(gpus))),
        "cuda_build": cuda_build,
        "libraries": cuda.loadable_libraries() if cuda_build else {},
        "cudnn": cuda.cudnn_version() if cuda_build else None,
        "auto": auto,
        "tfds_folder": str(tfds.core.constants.DATA_DIR),
    }


def _describe(gpu: tf.config.PhysicalDevice) -> str:
    card = tf.config.experimental.get_device_details(gpu)
    name, capability = card.get("device_name", gpu.name), card.get("compute_capability")
    return f"{name} (compute capability {dotted(capability)})" if capability else name


def run_checks(config: Config) -> list[tuple[str, bool, str]]:
    """Run the checks, and return each one's name, whether it passed, and what it saw."""
    dist = connect(config)
    devices = zip(dist.devices, dist.strategy.extended.worker_devices, strict=True)
    checks = [_attempt(label, _train, device) for label, device in devices]
    return [*checks, _attempt("all-reduce", _all_reduce, dist)]


def _attempt(name: str, check: Callable[[Any], str], subject: Any) -> tuple[str, bool, str]:
    try:
        return name, True, check(subject)
    except (tf.errors.OpError, GacliError) as error:
        return name, False, str(error).strip()


def _train(device: str) -> str:
    """Train a tiny conv net, which uses cuDNN and cuBLAS, and under XLA ptxas and libdevice."""
    random = np.random.default_rng(0)
    with tf.device(device):
        images = tf.constant(random.normal(size=(16, 8, 8, 1)), tf.float32)
        kernel = tf.Variable(random.normal(size=(3, 3, 1, 4)) / 3, dtype=tf.float32)
        head = tf.Variable(tf.zeros((6 * 6 * 4, 1)))

        def step() -> tf.Tensor:
            with tf.GradientTape() as tape:
                features = tf.tanh(tf.nn.conv2d(images, kernel, strides=1, padding="VALID"))
                loss = tf.reduce_mean(tf.square(tf.reshape(features, (16, -1)) @ head - 1))
            for weight, gradient in zip(
                (kernel, head), tape.gradient(loss, (kernel, head)), strict=True
            ):
                weight.assign_sub(0.02 * gradient)
            return loss

        compiled = [tf.function(step, jit_compile=jit) for jit in (False, True)]
        losses = [float(function()) for function in compiled for _ in range(STEPS)]
    seen = f"{STEPS} steps without XLA and {STEPS} with; loss {losses[0]:.2f} to {losses[-1]:.2f}"
    if not (np.diff(losses) < 0).all():
        raise GacliError(f"the loss did not fall: {seen}")
    return seen


def _all_reduce(dist: DistributedContext) -> str:
    def add_replica_ids() -> tf.Tensor:
        replica = tf.distribute.get_replica_context()
        number = tf.cast(replica.replica_id_in_sync_group + 1, tf.float32)
        return replica.all_reduce("SUM", tf.fill((1024,), number))

    totals = dist.strategy.experimental_local_results(
        tf.function(lambda: dist.strategy.run(add_replica_ids))()
    )
    expected = dist.replicas * (dist.replicas + 1) / 2
    if not all((total.numpy() == expected).all() for total in totals):
        raise GacliError(f"the replicas did not all get the sum, {expected:g}")
    return f"the right sum on {', '.join(dist.devices)}"

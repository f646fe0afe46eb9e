"""The recipe's settings that depend on the hardware, and those that hold for a whole process."""

import keras
import tensorflow as tf

from gacli.config.batch import plan_batches
from gacli.config.schema.root import Config, Precision
from gacli.strategies.context import DistributedContext


def resolve_auto_settings(config: Config, dist: DistributedContext) -> Config:
    """Fill in `global_batch_size=null` and `precision=auto` with the chief's values."""
    own = {
        "global_batch_size": plan_batches(config, dist.replicas).global_batch_size,
        "precision": _best_precision(dist) if config.precision == "auto" else config.precision,
    }
    chiefs = dist.all_gather(own)[0]
    changes = {key: chiefs[key] for key in own if getattr(config, key) in (None, "auto")}
    return config.model_copy(update=changes)


def apply_process_settings(config: Config) -> None:
    keras.utils.set_random_seed(config.seed)
    keras.config.set_dtype_policy(config.precision)
    tf.config.experimental.enable_tensor_float_32_execution(config.tf32)
    if config.deterministic:
        tf.config.experimental.enable_op_determinism()


def _best_precision(dist: DistributedContext) -> Precision:
    if dist.accelerator != "gpu":
        return "mixed_bfloat16" if dist.accelerator == "tpu" else "float32"
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    oldest = min(detail.get("compute_capability", (0, 0)) for detail in details)
    # Tensor cores came with compute capability 7, and bfloat16 with 8.
    return (
        "mixed_bfloat16" if oldest >= (8, 0) else "mixed_float16" if oldest >= (7, 0) else "float32"
    )

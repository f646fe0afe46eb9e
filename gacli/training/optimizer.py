"""The optimizer and its learning-rate schedule."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import keras
import tensorflow as tf

from gacli.config.schema import Config
from gacli.errors import UserError


@keras.saving.register_keras_serializable("gacli")
@dataclass
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """Rises from 0 to `peak` over the warm-up, then stays, or falls to 0 at `total_steps`."""

    name: str
    peak: float
    warmup_steps: int
    total_steps: int

    def __call__(self, step: Any) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        done = (step - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1)
        falling = {"linear": 1 - done, "cosine": (1 + tf.cos(math.pi * done)) / 2}
        rising = step / max(self.warmup_steps, 1)
        return self.peak * tf.where(step < self.warmup_steps, rising, falling.get(self.name, 1.0))

    def get_config(self) -> dict[str, Any]:
        return asdict(self)


def make_optimizer(config: Config, total_steps: int) -> keras.Optimizer:
    schedule, arguments = config.schedule, config.optimizer.arguments
    if schedule.warmup_steps > total_steps:
        raise UserError(
            f"schedule.warmup_steps={schedule.warmup_steps} is longer than the run, which has "
            f"{total_steps} steps. Shorten the warm-up or train for longer."
        )
    if isinstance(arguments.get("learning_rate"), int):  # Keras refuses 1 for 1.0.
        arguments["learning_rate"] = float(arguments["learning_rate"])
    optimizer = _construct(config, arguments)
    # A plain rate stays a variable, which callbacks such as ReduceLROnPlateau can set.
    if schedule.name != "constant" or schedule.warmup_steps:
        peak = arguments.get("learning_rate") or float(optimizer.learning_rate.numpy())
        optimizer.learning_rate = Schedule(schedule.name, peak, schedule.warmup_steps, total_steps)
    if config.precision == "mixed_float16":
        return keras.optimizers.LossScaleOptimizer(optimizer)
    return optimizer


def _construct(config: Config, arguments: dict[str, Any]) -> keras.Optimizer:
    target = config.optimizer.target
    try:
        optimizer = config.optimizer.locate()(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer: {target} refuses its arguments: {error}") from error
    if not isinstance(optimizer, keras.Optimizer):
        raise UserError(
            f"optimizer: {target} gave {type(optimizer).__name__}, not a Keras optimizer."
        )
    if hasattr(optimizer, "inner_optimizer") or optimizer.gradient_accumulation_steps:
        raise UserError(
            f"optimizer: {target} accumulates or scales the loss by itself. Give the plain "
            "optimizer, and set accum_steps or precision."
        )
    return optimizer

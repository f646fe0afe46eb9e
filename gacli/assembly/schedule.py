"""Learning-rate schedules."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from gacli.assembly.position import Position
from gacli.config.metric_names import direction_of
from gacli.config.schema import Config
from gacli.config.schema.schedule import ScheduleConfig, share_of
from gacli.errors import UserError


@keras.saving.register_keras_serializable("gacli")
@dataclass
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """Rises from 0 to `peak` over the warm-up, then stays or falls, to `final_ratio` at least."""

    name: str
    peak: float
    warmup_steps: int
    total_steps: int
    final_ratio: float = 0.0
    stable_steps: int = 0
    """Steps at the peak between the warm-up and a linear fall."""
    factor: float = 1.0
    cut_every: int | None = None
    cut_at: Sequence[int] = ()
    cuts: Any = 0.0
    """How many cuts `plateau` has made. It is an optimizer's variable, so checkpoints hold it."""

    def __call__(self, step: Any) -> tf.Tensor:
        steps = tf.cast(step, tf.float32)
        rising = steps / max(self.warmup_steps, 1)
        return self.peak * tf.where(steps < self.warmup_steps, rising, self._after_warmup(step))

    def _after_warmup(self, step: Any) -> tf.Tensor | float:
        if self.name == "constant":
            return 1.0
        if self.name in ("step", "plateau"):
            step = tf.cast(step, tf.int64)
            counts = [step >= cut for cut in self.cut_at] + [self.cuts]
            counts += [step // self.cut_every] if self.cut_every else []
            cuts = tf.add_n([tf.cast(count, tf.float32) for count in counts])
            return tf.maximum(self.factor**cuts, self.final_ratio)
        start = self.warmup_steps + self.stable_steps
        done = tf.maximum(tf.cast(step, tf.float32) - start, 0) / max(self.total_steps - start, 1)
        left = (1 + tf.cos(math.pi * done)) / 2 if self.name == "cosine" else 1 - done
        return self.final_ratio + (1 - self.final_ratio) * left

    def for_optimizer(self, optimizer: keras.Optimizer, peak: float) -> "Schedule":
        if self.name != "plateau":
            return replace(self, peak=peak)
        cuts = optimizer.add_variable((), aggregation="only_first_replica", name="plateau_cuts")
        return replace(self, peak=peak, cuts=cuts)

    def get_config(self) -> dict[str, Any]:
        return vars(self) | {"cuts": float(keras.ops.convert_to_numpy(self.cuts))}


def make_schedule(config: ScheduleConfig, steps_per_epoch: int, total_steps: int) -> Schedule:
    """The schedule for a top rate of 1, with every duration in steps."""
    warmup = config.warmup_steps or share_of(total_steps, config.warmup_ratio)
    if warmup > total_steps:
        raise UserError(
            f"schedule.warmup_steps={warmup} is longer than the run, which has "
            f"{total_steps} steps. Shorten the warm-up or train for longer."
        )
    schedule = Schedule(
        config.name, 1.0, warmup, total_steps, config.final_ratio, factor=config.factor
    )
    if config.name == "warmup_stable_decay":
        decay = share_of(total_steps, config.decay_ratio)
        if warmup + decay > total_steps:
            raise UserError(
                f"schedule.decay_ratio={config.decay_ratio} takes {decay:,} of the run's "
                f"{total_steps:,} steps, and the warm-up takes {warmup:,}. Shorten one of them."
            )
        return replace(schedule, stable_steps=total_steps - warmup - decay)
    if config.name != "step":
        return schedule
    every = config.every_steps or (config.every_epochs or 0) * steps_per_epoch
    cut_at = [epoch * steps_per_epoch for epoch in config.after_epochs]
    if not (every or cut_at):
        return replace(schedule, cut_at=[share_of(total_steps, share) for share in (0.5, 0.75)])
    if (first := every or cut_at[0]) >= total_steps:
        key = "after_epochs" if cut_at else "every_steps" if config.every_steps else "every_epochs"
        raise UserError(
            f"schedule.{key} first cuts the rate after step {first:,}, but the run has "
            f"{total_steps:,} steps. Cut sooner or train for longer."
        )
    return replace(schedule, cut_every=every, cut_at=[at for at in cut_at if at < total_steps])


class Plateau:
    """`schedule=plateau`: cuts the rate when `validation.metric` stops improving."""

    def __init__(
        self, config: Config, schedules: Sequence[Schedule], known: Collection[str]
    ) -> None:
        """`known` names all the metrics that the run reports."""
        self._config, self._metric = config.schedule, config.validation.metric
        self._schedules = schedules
        if self._metric not in known:
            raise UserError(
                f"schedule=plateau follows {self._metric}, but the data has no validation split. "
                "Set dataset.validation_fraction=0.1, or validation.metric=loss."
            )
        direction = direction_of(self._metric, config.validation.direction, "validation.direction")
        self._sign = 1 if direction == "max" else -1

    def observe(self, metrics: Mapping[str, float], position: Position) -> None:
        """Take in a validation, and cut the rate if that is due. The warm-up's do not count."""
        if position.step < self._schedules[0].warmup_steps:
            return
        score, best = metrics[self._metric], position.plateau_score
        gain = math.inf if best is None else self._sign * (score - best)
        if math.isfinite(score) and gain > self._config.min_delta:
            position.plateau_score, position.validations_on_plateau = score, 0
            return
        position.validations_on_plateau += 1
        if position.validations_on_plateau >= self._config.patience:
            position.validations_on_plateau = 0
            for schedule in self._schedules:
                schedule.cuts.assign(schedule.cuts.numpy() + 1)

"""The end of a step: from the summed gradient to new weights."""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import keras
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer, MultiOptimizer

from gacli.accumulation.accumulator import add_gradients, dense
from gacli.accumulation.clipping import adaptive_clip_grad
from gacli.accumulation.objective import weight_penalty
from gacli.accumulation.shards import Shards
from gacli.compat.variables import leaf_optimizers

# The smallest normal float16. Overflow at this scale means divergence.
_SMALLEST_SCALE = 2.0**-14


class StepOutcome(enum.IntEnum):
    APPLIED = 0
    NO_TARGETS = 1
    OVERFLOW = 2
    DIVERGED = 3


class StepReport(NamedTuple):
    """Float32 scalars, the same on every replica."""

    loss: tf.Tensor
    gradient_norm: tf.Tensor
    """Before any clipping."""
    learning_rate: tf.Tensor
    loss_scale: tf.Tensor
    outcome: tf.Tensor
    noise_variance: tf.Tensor = 0.0
    noise_signal: tf.Tensor = 0.0
    """The two parts of the gradient's squared norm, if a `NoiseMeter` has estimated them."""


@dataclass(frozen=True)
class Update:
    """Each replica runs this on its own copy of the weights, with the same gradient."""

    weights: Sequence[keras.Variable]
    optimizer: keras.Optimizer
    """Without the loss-scaling or accumulating wrapper. It may be a `MultiOptimizer`."""
    loss_scale: LossScaleOptimizer | None = None
    """Holds the dynamic scale. Its `apply` is not used, since it checks only the first replica."""
    adaptive_clipping: tuple[float, float] | None = None
    """`clip_factor` and `eps`."""
    regularize: bool = True
    """False when the gradient has the weight regularisers in it already."""
    shards: Shards | None = None
    """Set when each replica updates only a part of the weights, through `shards.run`."""

    def __post_init__(self) -> None:
        for weight in self.weights:
            if weight.overwrite_with_gradient:
                raise ValueError(
                    f"The weight '{weight.path}' has `overwrite_with_gradient` set, as in float8 "
                    "training, so its gradients cannot be summed. Use a mixed precision policy."
                )

    @classmethod
    def unwrapping(
        cls,
        weights: Sequence[keras.Variable],
        optimizer: keras.Optimizer,
        adaptive_clipping: tuple[float, float] | None = None,
        regularize: bool = True,
    ) -> "Update":
        if not isinstance(optimizer, LossScaleOptimizer):
            return cls(weights, optimizer, None, adaptive_clipping, regularize)
        # gacli's optimizer wrapper is a LossScaleOptimizer that may have its scaling switched off.
        scale = optimizer if getattr(optimizer, "mixed_precision", True) else None
        return cls(weights, optimizer.inner_optimizer, scale, adaptive_clipping, regularize)

    @property
    def scale_variables(self) -> list[keras.Variable]:
        scale = self.loss_scale
        return [] if scale is None else [scale.dynamic_scale, scale.step_counter]

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self.weights, *self.optimizer.variables, *self.scale_variables]

    @property
    def scale(self) -> tf.Tensor:
        """What to multiply the loss by, so that small float16 gradients do not round to zero."""
        if self.loss_scale is None:
            return tf.constant(self.optimizer.loss_scale_factor or 1, tf.float32)
        return self.loss_scale.dynamic_scale * 1.0

    def unscaled(self, gradients: list[tf.Tensor | None]) -> list[tf.Tensor | None]:
        if self.loss_scale is None and not self.optimizer.loss_scale_factor:
            return gradients
        scale = self.scale
        return [None if gradient is None else gradient / scale for gradient in gradients]

    @property
    def uses_ema(self) -> bool:
        return any(optimizer.use_ema for optimizer in leaf_optimizers(self.optimizer))

    @property
    def learning_rate(self) -> tf.Tensor:
        """For a `MultiOptimizer`, that of its last optimizer, which is its map's default."""
        return tf.cast(leaf_optimizers(self.optimizer)[-1].learning_rate, tf.float32) * 1.0

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Under EMA, swap the moving average in for the raw weights. Otherwise do nothing."""
        if not self.uses_ema:
            yield
            return
        raw = [weight.numpy() for weight in self.weights]
        self.optimizer.finalize_variable_values(self.weights)
        yield
        for weight, value in zip(self.weights, raw, strict=True):
            weight.assign(value)

    def __call__(
        self,
        gradients: list[tf.Tensor | None],
        loss: tf.Tensor,
        has_targets: tf.Tensor,
        also: Callable[[], None] = lambda: None,
    ) -> StepReport:
        """Apply an unscaled gradient and run `also`, or, if the step is skipped, do neither."""
        if self.regularize:
            gradients, loss = self._with_regularizers(gradients, loss)
        norm = tf.linalg.global_norm([g for g in gradients if g is not None] or [0.0])
        finite = tf.math.is_finite(norm) & tf.math.is_finite(loss)
        rate, scale = self.learning_rate, self.scale

        def apply() -> None:
            self._apply(gradients)
            also()

        tf.cond(finite & has_targets, apply, lambda: None)

        failure = tf.constant(float(StepOutcome.DIVERGED))
        if self.loss_scale is not None:
            failure = tf.where(scale > _SMALLEST_SCALE, float(StepOutcome.OVERFLOW), failure)
            _adjust_scale(self.loss_scale, finite, has_targets)
        outcome = tf.where(finite, float(StepOutcome.APPLIED), failure)
        return StepReport(
            loss, norm, rate, scale, tf.where(has_targets, outcome, float(StepOutcome.NO_TARGETS))
        )

    def _apply(self, gradients: list[tf.Tensor | None]) -> None:
        gradients = [
            None if gradient is None else tf.cast(gradient, weight.dtype)
            for gradient, weight in zip(gradients, self.weights, strict=True)
        ]
        if self.adaptive_clipping:
            gradients = adaptive_clip_grad(self.weights, gradients, *self.adaptive_clipping)
        pairs = list(zip(gradients, self.weights, strict=True))
        # A None makes Keras warn on every trace, but a MultiOptimizer needs one entry per weight.
        if not isinstance(self.optimizer, MultiOptimizer):
            pairs = [pair for pair in pairs if pair[0] is not None]
        if factor := self.optimizer.loss_scale_factor:  # The optimizer will divide by it.
            pairs = [(None if g is None else g * factor, weight) for g, weight in pairs]
        if pairs:
            self.optimizer.apply_gradients(pairs)

    def _with_regularizers(
        self, gradients: list[tf.Tensor | None], loss: tf.Tensor
    ) -> tuple[list[tf.Tensor | None], tf.Tensor]:
        with tf.GradientTape() as tape:
            penalty = weight_penalty(self.weights)
        extras = [dense(extra) for extra in tape.gradient(penalty, list(self.weights))]
        return add_gradients(gradients, extras), loss + penalty


def _adjust_scale(state: LossScaleOptimizer, finite: tf.Tensor, has_targets: tf.Tensor) -> None:
    """Halve the scale on overflow, and double it after a long run of good steps."""
    overflowed = has_targets & ~finite
    counted = tf.cast(state.step_counter, tf.int32) + tf.cast(has_targets, tf.int32)
    good_steps = tf.where(overflowed, 0, counted)
    grow = good_steps >= state.dynamic_growth_steps
    factor = tf.where(overflowed, 0.5, tf.where(grow, 2.0, 1.0))
    state.dynamic_scale.assign(tf.maximum(state.dynamic_scale * factor, _SMALLEST_SCALE))
    state.step_counter.assign(tf.cast(tf.where(grow, 0, good_steps), state.step_counter.dtype))

"""The wrapper in which the optimizer owns the accumulators."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from gacli.accumulation.accumulator import Accumulator, Gradient
from gacli.accumulation.arguments import positive_int
from gacli.accumulation.update import Update
from gacli.accumulation.window import Window
from gacli.compat.strategy import (
    move_optimizer,
    scope_of,
    separate_collective_keys,
    strategy_of_weights,
)
from gacli.compat.variables import (
    as_keras_variable,
    as_single_device,
    leaf_optimizers,
    strategy_of,
    variable_key,
)


# It is a LossScaleOptimizer so that `compile` does not put one around it, which would skip an
# overflowing micro-batch and apply the rest of its window.
@keras.saving.register_keras_serializable("gacli")
class GradientAccumulateOptimizer(LossScaleOptimizer):
    """Applies `optimizer` once for every `accum_steps` gradients that it is given.

    Between updates, the weights and the inner optimizer's state stay bit for bit the same.
    Schedules, clipping, weight decay and EMA all see updates, and not micro-batches. A window
    whose gradient is not finite is dropped on every replica.

    It sees only gradients, so it cannot accumulate a loss over the whole batch, such as Dice or a
    contrastive loss. `GradientAccumulateModel` can.

    Args:
        optimizer: A Keras optimizer, or its name.
        accum_steps: Calls per update.
        reduction: "MEAN" averages the window's gradients, and "SUM" adds them up.
        mixed_precision: Whether `scale_loss` scales dynamically. By default it does under the
            `mixed_float16` policy, and when `optimizer` is a `LossScaleOptimizer`.
    """

    def __init__(
        self,
        optimizer: keras.Optimizer | str | dict = "SGD",
        accum_steps: int = 1,
        reduction: str = "MEAN",
        name: str | None = None,
        *,
        mixed_precision: bool | None = None,
        **loss_scale_options: Any,
    ) -> None:
        accum_steps = positive_int("accum_steps", accum_steps)
        if not isinstance(reduction, str) or reduction.upper() not in ("MEAN", "SUM"):
            raise ValueError(f"`reduction` must be 'MEAN' or 'SUM', not {reduction!r}.")
        inner = _resolve(optimizer)
        if mixed_precision is None:
            float16 = keras.config.dtype_policy().name == "mixed_float16"
            mixed_precision = float16 or isinstance(inner, LossScaleOptimizer)
        if isinstance(inner, LossScaleOptimizer):
            loss_scale_options.setdefault("initial_scale", inner.initial_scale)
            loss_scale_options.setdefault("dynamic_growth_steps", inner.dynamic_growth_steps)
            inner = inner.inner_optimizer
        refuse_own_accumulation(inner)
        fixed_scale = inner.loss_scale_factor
        super().__init__(inner, name=name, **loss_scale_options)
        if not mixed_precision:  # The base class has cleared it, in favour of a dynamic scale.
            inner.loss_scale_factor = fixed_scale
        self.accum_steps = accum_steps
        self.reduction = reduction.upper()
        self.mixed_precision = mixed_precision
        # Keras divides by a fixed scale in any case, and so does this wrapper.
        self._loss_is_scaled = not mixed_precision and fixed_scale is not None

    @property
    def optimizer(self) -> keras.Optimizer:
        return self.inner_optimizer

    def build(self, var_list: Sequence[Any]) -> None:
        if self.built:
            return
        strategy = strategy_of_weights(var_list) or tf.distribute.get_strategy()
        separate_collective_keys(strategy)
        move_optimizer(self, strategy)
        with scope_of(strategy), tf.init_scope():
            super().build(var_list)
            weights = [as_keras_variable(variable) for variable in var_list]
            self._update = Update.unwrapping(weights, self, regularize=False)
            # The name scopes make the variables' paths unique, as an .h5 file needs.
            with keras.name_scope("gradients"):
                self.accumulator = Accumulator([variable.shape for variable in var_list])
            with keras.name_scope("weight"):
                self._weight = Accumulator([()])
            self._window = Window([self.accumulator, self._weight], self._apply_sums)
        move_optimizer(self, strategy)  # A MultiOptimizer may name its optimizers only when built.
        # Keras saves the variables that it finds in attributes, and so a half-full window.
        self._sums = self.accumulator.variables + self._counters

    @property
    def _counters(self) -> list[keras.Variable]:
        return self._window.calls.variables + self._weight.variables

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["replicas"] = strategy_of(self).num_replicas_in_sync

    def load_own_variables(self, store: Any) -> None:
        saved = {key: store[key] for key in list(store.keys())}
        replicas = strategy_of(self).num_replicas_in_sync
        saved_replicas = int(np.asarray(saved.pop("replicas", replicas)))
        super().load_own_variables(saved)
        if self.built and saved_replicas != replicas and len(saved) == len(self.variables):
            for counter in self._counters:  # Every replica counts, and the file holds their sum.
                counter.assign(counter.numpy() / saved_replicas * replicas)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        if not self.mixed_precision:
            return self.inner_optimizer.scale_loss(loss)
        # A loop that never asks for a dynamic scale must not have its gradients divided by one.
        self._loss_is_scaled = True
        return super().scale_loss(loss)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Gradient, Any]],
        experimental_aggregate_gradients: bool = True,
        weight: Any = None,
    ) -> keras.Variable:
        """As `apply`, from pairs. Returns the number of updates so far."""
        pairs = list(grads_and_vars)
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        self.apply(gradients, variables, experimental_aggregate_gradients, weight)
        return self.iterations

    def apply(
        self,
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Any] | None = None,
        experimental_aggregate_gradients: bool = True,
        weight: Any = None,
    ) -> None:
        """Add one micro-batch's gradients, and update the weights if that fills the window.

        Args:
            experimental_aggregate_gradients: True sums over the replicas, once per update. False
                says that the caller has summed already.
            weight: How much this call counts in the window, such as its number of examples or
                unmasked tokens. By default 1.
        """
        if isinstance(weight, int | float) and not weight >= 0:
            raise ValueError(f"`weight` must be 0 or more, not {weight!r}.")
        if all(gradient is None for gradient in grads):
            raise ValueError("`grads` holds no gradient for any variable.")
        if not self.built:
            if trainable_variables is None:
                raise ValueError("`trainable_variables` is needed until the optimizer is built.")
            self.build(trainable_variables)
        self._window.sum_over_replicas = experimental_aggregate_gradients
        in_order = self._in_built_order(grads, trainable_variables)
        weight = tf.cast(1 if weight is None else weight, tf.float32)
        with as_single_device(self.variables):
            factor = weight / self._update.scale if self._loss_is_scaled else weight
            self.accumulator.add(in_order, factor)
            self._weight.add([weight])
        self._window.count_call(self.accum_steps)

    def flush(self) -> None:
        """Apply a window that is not yet full. Call it inside or outside `strategy.run`."""
        if not self.built:
            return
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            self._window.flush()
        else:
            strategy_of(self).run(self._window.flush)

    def _apply_sums(self, gradients: list[tf.Tensor | None], weights: list[tf.Tensor]) -> None:
        weight = weights[0]
        if self._window.sum_over_replicas:
            # By convention a replica's loss is already divided by the number of replicas.
            weight /= tf.distribute.get_replica_context().num_replicas_in_sync
        if self.reduction == "MEAN":
            gradients = [None if g is None else tf.math.divide_no_nan(g, weight) for g in gradients]
        with as_single_device(self._update.variables, self.inner_optimizer):
            self._update(gradients, tf.zeros(()), has_targets=tf.greater(weight, 0))

    def _in_built_order(
        self, gradients: Sequence[Gradient], variables: Sequence[Any] | None
    ) -> Sequence[Gradient]:
        if variables is None:
            return gradients
        key = variable_key(self)
        given = dict(zip(map(key, variables), gradients, strict=True))
        ordered = [given.pop(key(weight), None) for weight in self._update.weights]
        if given:
            raise ValueError(
                "`trainable_variables` holds variables that this optimizer was not built for. "
                "Call `build` with all of them first, or make a new optimizer."
            )
        return ordered

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        # Before the first update the average is all zeros, and would wipe the weights.
        if int(self.iterations.numpy()) > 0:
            self.inner_optimizer.finalize_variable_values(var_list)

    def get_config(self) -> dict[str, Any]:
        return {
            "optimizer": keras.optimizers.serialize(self.inner_optimizer),
            "accum_steps": self.accum_steps,
            "reduction": self.reduction,
            "name": self.name,
            "mixed_precision": self.mixed_precision,
            "initial_scale": self.initial_scale,
            "dynamic_growth_steps": self.dynamic_growth_steps,
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Any = None
    ) -> "GradientAccumulateOptimizer":
        inner = keras.optimizers.deserialize(config["optimizer"], custom_objects)
        return cls(**config | {"optimizer": inner})


def refuse_own_accumulation(optimizer: keras.Optimizer) -> None:
    if any(one.gradient_accumulation_steps for one in leaf_optimizers(optimizer)):
        raise ValueError(
            "`optimizer` has `gradient_accumulation_steps` set and would accumulate a second time. "
            "Use `accum_steps` alone."
        )


def _resolve(optimizer: Any) -> keras.Optimizer:
    try:
        resolved = keras.optimizers.get(optimizer)
    except (ValueError, TypeError):
        resolved = None
    if resolved is None or isinstance(resolved, GradientAccumulateOptimizer):
        raise ValueError(
            f"`optimizer` must be a plain Keras optimizer or the name of one, not {optimizer!r}."
        )
    return resolved

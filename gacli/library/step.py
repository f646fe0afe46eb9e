"""What the model wrapper's kinds of step share. Their micro-batches come one per call."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras
import tensorflow as tf

from gacli.accumulation.accumulator import Gradient
from gacli.accumulation.collectives import all_sum
from gacli.accumulation.forward import Forward
from gacli.accumulation.layers.synchronized_norm import synchronizing
from gacli.accumulation.micro_batches import MicroBatch, rows_of
from gacli.accumulation.objective import Term, has_targets, weight_penalty
from gacli.accumulation.trace import ModelTrace
from gacli.accumulation.update import Update
from gacli.accumulation.window import Window
from gacli.compat.compiled import loss_trackers
from gacli.compat.variables import as_single_device

Result = TypeVar("Result")


class WindowedStep(abc.ABC):
    """One update from a window of calls. Create it in the strategy's scope."""

    _window: Window

    def __init__(
        self,
        forward: Forward,
        update: Update,
        trace: ModelTrace,
        synchronized: Sequence[keras.Layer],
        has_fixed_size: bool,
    ) -> None:
        """`synchronized` are the batch norm layers that span the replicas.

        With `has_fixed_size`, the model or a loss reads the size of its batch as it is traced.
        """
        self._has_fixed_size = has_fixed_size
        self.forward, self._update, self._trace = forward, update, trace
        self._synchronized = synchronized
        self._strategy = tf.distribute.get_strategy()

    @property
    @abc.abstractmethod
    def is_empty(self) -> bool:
        """Whether no batch waits for an update."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Update from whatever the window holds. Call it outside `strategy.run`."""

    def discard(self) -> None:
        """Empty the window without an update. Call it outside `strategy.run`."""
        self._strategy.run(self._window.reset)

    def _require_one_process(self, feature: str, remedy: str = "") -> None:
        replicas = self._strategy.num_replicas_in_sync
        if replicas > 1 and len(self._strategy.extended.worker_devices) < replicas:
            raise ValueError(
                f"Under plain `fit`, {feature} needs all replicas in one process. For several "
                f"workers, use `gacli train`{remedy and f', or {remedy}'}."
            )

    def _function(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Make a graph function of it, unless `compile` asked to run eagerly."""
        model = self.forward.compiled
        if model.run_eagerly:
            return function
        return tf.function(
            function,
            reduce_retracing=not self._has_fixed_size,
            jit_compile=model.jit_compile,
            autograph=False,
        )

    def _on_replicas(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._function(lambda *arguments: self._strategy.run(function, arguments))

    def _on_micro_batch(
        self,
        data: Any,
        first_position: tf.Tensor,
        action: Callable[[MicroBatch], Result],
        if_empty: Callable[[], Result],
    ) -> Result:
        """Run `action` on this replica's part of a batch, which a short batch may leave empty."""
        context, rows = tf.distribute.get_replica_context(), rows_of(data)
        with self._on_this_replica():
            step = tf.cast(self._update.optimizer.iterations, tf.int64)
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
            batch = MicroBatch(x, y, sample_weight, step, first_position + tf.range(rows))
            if context.num_replicas_in_sync == 1:
                return action(batch)
            if self._synchronized:  # The other replicas wait for this one at each such layer.
                with synchronizing(self.forward.model, self._synchronized, context):
                    return action(batch)
            return tf.cond(rows > 0, lambda: action(batch), if_empty)

    def _require_gradient(self, gradients: Sequence[Gradient]) -> None:
        weights = self._update.weights
        if (
            weights
            and all(g is None for g in gradients)
            and not any(w.regularizer for w in weights)
        ):
            raise ValueError(
                "No gradients provided for any variable: the loss does not depend on the trainable "
                "weights, or only through an operation that has no gradient."
            )

    def _log_loss(self, loss: tf.Tensor, terms: Sequence[Term], examples: tf.Tensor) -> None:
        """Update the logged losses. `terms` are needed only if there are several."""
        overall, by_output = loss_trackers(self.forward.compiled)
        overall.update_state(loss + weight_penalty(self._update.weights), examples)
        for tracker, term in zip(by_output, terms, strict=False):
            tracker.update_state(term._replace(factor=1.0).over(term.count), examples)

    def _apply(
        self,
        gradients: list[tf.Tensor | None],
        statistics: list[tf.Tensor],
        loss: tf.Tensor,
        counts: tf.Tensor,
    ) -> None:
        """Update this replica's weights and statistics from the whole window's values."""
        unshared = self._trace.unshared
        means = all_sum(unshared.parts_of_mean()) if unshared.weights else []
        with self._on_this_replica():
            unshared.assign(means)
            self._update(
                gradients,
                loss,
                has_targets(counts),
                also=lambda: self.forward.update_moving_statistics(statistics),
            )

    def _on_this_replica(self) -> AbstractContextManager[None]:
        variables = self.forward.variables + self._update.variables + self._window.variables
        return as_single_device(variables, self._update.optimizer)

"""The model wrapper's step for losses that are sums or means over examples."""

from typing import Any

import tensorflow as tf

from gacli.accumulation.accumulator import Accumulator, add_gradients
from gacli.accumulation.collectives import all_sum
from gacli.accumulation.micro_batches import MicroBatch, rows_of
from gacli.accumulation.objective import summary_of
from gacli.accumulation.window import Window
from gacli.library.step import WindowedStep


class OnePassStep(WindowedStep):
    """Sums unnormalised gradients, and divides them when the window closes.

    The denominators are not known until then, so terms that may differ in theirs (masked outputs,
    say) each need a set of sums. Most models have one set. A loss over the whole batch works here
    only if the window is one batch on one replica.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        per_example = self._trace.per_example_terms
        indices = range(len(per_example) - (not self._trace.adds_losses))
        together = [index for index in indices if per_example[index]]
        alone = [[index] for index in indices if index not in together]
        self._groups = [together, *alone] if together else alone

        shapes = [weight.shape for weight in self._update.weights]
        self._gradients = [Accumulator(shapes) for _ in self._groups]
        self._statistics = Accumulator(self.forward.statistics_shapes)
        self._totals = Accumulator([(len(per_example),), ()])  # Each term's count, and the loss.
        self._examples = Accumulator([()])  # Of all replicas.
        sums = [self._examples, self._totals, self._statistics, *self._gradients]
        self._window = Window(sums, self._divide_and_apply)
        self._close = self._on_replicas(self._window.close)

    @property
    def is_empty(self) -> bool:
        return self._window.is_empty

    def add(self, data: Any, accum_steps: int) -> dict[str, Any]:
        """On each replica: take its part of a batch, and update if the batch fills the window."""
        context = tf.distribute.get_replica_context()
        replica, replicas = context.replica_id_in_sync_group, context.num_replicas_in_sync
        sizes = all_sum(tf.one_hot(replica, replicas) * tf.cast(rows_of(data), tf.float32))
        earlier = tf.reduce_sum(sizes * tf.sequence_mask(replica, replicas, tf.float32))
        first_position = tf.cast(self._examples.read()[0] + earlier, tf.int32)
        examples = tf.reduce_sum(sizes)

        def accumulate(batch: MicroBatch) -> dict[str, Any] | None:
            logs = self._accumulate(batch, examples)
            return logs if replicas == 1 else None  # An empty replica would have none.

        logs = self._on_micro_batch(data, first_position, accumulate, if_empty=lambda: None)
        self._examples.add([examples])
        self._window.count_call(accum_steps)
        return logs or self.forward.compiled.get_metrics_result()

    def flush(self) -> None:
        if not self.is_empty:
            self._close()

    def _accumulate(self, batch: MicroBatch, all_examples: tf.Tensor) -> dict[str, Any]:
        scale, losses = self._update.scale, self.forward.losses
        with tf.GradientTape(persistent=len(self._groups) > 1) as tape:
            predictions, terms, statistics = self.forward(batch, training=True)
            if losses.couples_examples:
                terms = losses.whole_terms(summary_of(terms, batch))
            # A mean fits float16's range where a sum may not. Synchronized batch norm mixes the
            # replicas' gradients, so there all must divide by the same number.
            divisors = [all_examples if self._synchronized else term.count for term in terms]
            means = [term.over(divisor) for term, divisor in zip(terms, divisors, strict=True)]
            scaled = [tf.add_n([means[index] for index in group]) * scale for group in self._groups]
        by_group = [tape.gradient(loss, list(self._update.weights)) for loss in scaled]
        self._require_gradient([gradient for gradients in by_group for gradient in gradients])
        for (first, *_), gradients, sums in zip(
            self._groups, by_group, self._gradients, strict=True
        ):
            sums.add(gradients, (divisors[first] if terms[first].averaged else 1.0) / scale)
        self._statistics.add(statistics)
        loss = tf.add_n([term.over(term.count) for term in terms])
        self._totals.add([tf.stack([term.count for term in terms]), loss])
        self._log_loss(loss, terms, batch.examples)
        model = self.forward.compiled
        return model.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)

    def _divide_and_apply(self, _: list, totals: list, statistics: list, *by_group: list) -> None:
        counts, loss = totals
        gradients: list[tf.Tensor | None] = [None] * len(self._update.weights)
        for (first, *_), sums in zip(self._groups, by_group, strict=True):
            count = counts[first] if self._trace.averaged_terms[first] else 1.0
            means = [None if g is None else tf.math.divide_no_nan(g, count) for g in sums]
            gradients = add_gradients(gradients, means)
        self._apply(gradients, statistics, loss, counts)

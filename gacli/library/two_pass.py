"""The model wrapper's step for losses over the whole batch, by gradient caching.

The window keeps its batches in Python and not in variables, so they may be ragged, be strings or
differ in length.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from gacli.accumulation.accumulator import Accumulator, add_gradients
from gacli.accumulation.loss_gradient import LossGradient, loss_gradient
from gacli.accumulation.micro_batches import MicroBatch, rows_of
from gacli.accumulation.objective import summary_of
from gacli.accumulation.summary import Summary
from gacli.accumulation.window import Window
from gacli.library.step import WindowedStep


class _KeptBatch(NamedTuple):
    data: Any
    bounds: list[int]
    """Each replica's first position in the window, then the position after the last example."""


class TwoPassStep(WindowedStep):
    """Summarises each batch as it arrives, and runs them all again when the window closes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._require_one_process("a loss over the whole batch")
        self._gradients = Accumulator([weight.shape for weight in self._update.weights])
        self._statistics = Accumulator(self.forward.statistics_shapes)
        self._window = Window([self._gradients, self._statistics], self._add_own_part_and_apply)
        self._batches: list[_KeptBatch] = []
        self._summaries: list[Summary] = []
        self._state = [
            copy
            for variable in self._trace.pass_state
            for copy in self._strategy.experimental_local_results(variable.value)
        ]
        self._state_at_start: list[tf.Tensor] = []

        self._first_pass = self._on_replicas(self._summarise)
        self._loss = self._function(self._differentiate_loss)
        self._second_pass = self._on_replicas(self._backpropagate)
        self._close = self._on_replicas(self._window.close)
        self._logs = self._function(self.forward.compiled.get_metrics_result)

    @property
    def is_empty(self) -> bool:
        return not self._batches

    def add(self, data: Any, accum_steps: int) -> dict[str, Any]:
        """Outside `strategy.run`: take a batch, and update if it fills the window."""
        if self.is_empty:
            self._state_at_start = self._read_state()
        bounds = [self._batches[-1].bounds[-1] if self._batches else 0]
        for part in self._strategy.experimental_local_results(data):
            bounds.append(bounds[-1] + int(rows_of(part)))
        summaries = self._first_pass(data, tf.constant(bounds))
        self._batches.append(_KeptBatch(data, bounds))
        parts = self._strategy.experimental_local_results(summaries)
        self._summaries += [part for part in parts if len(part.positions)]
        self._require_one_shape()
        if len(self._batches) >= accum_steps:
            self.flush()
        return self._logs()

    def _require_one_shape(self) -> None:
        shapes = {
            str([tuple(rows.shape[1:]) for rows in tf.nest.flatten(summary.rows)])
            for summary in self._summaries
        }
        if len(shapes) > 1:
            self.discard()
            self._write_state(self._state_at_start)
            raise ValueError(
                "A loss over the whole batch needs outputs and targets of one shape in all of a "
                f"window's batches, but these have {' and '.join(sorted(shapes))}. Pad them to one "
                "shape, or write the loss as a `gacli.SummedLoss`. If it is a mean over examples, "
                "pass loss_scope='example'."
            )

    def flush(self) -> None:
        batches, summaries = self._batches, self._summaries
        self._batches, self._summaries = [], []
        if not summaries:
            return
        gradient, counts = self._loss(_combined(summaries))
        del summaries

        # Starting from the same seeds and statistics repeats the first pass, whose changes stand.
        state_at_end = self._read_state()
        self._write_state(self._state_at_start)
        for data, bounds in batches:
            rows = [None if g is None else g[bounds[0] : bounds[-1]] for g in gradient.of_rows]
            part = gradient._replace(of_weights=[], of_rows=rows)
            self._second_pass(data, tf.constant(bounds), part)
        self._write_state(state_at_end)
        self._close(gradient._replace(of_sums=[], of_rows=[]), counts)

    def discard(self) -> None:
        self._batches, self._summaries = [], []
        super().discard()

    def _summarise(self, data: Any, bounds: tf.Tensor) -> Summary:
        def summarise(batch: MicroBatch) -> Summary:
            predictions, terms, _ = self.forward(batch, training=True)
            model = self.forward.compiled
            model.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)
            return summary_of(terms, batch)

        spec = self._trace.summary_spec
        return self._on_micro_batch(data, _own(bounds), summarise, lambda: Summary.empty(spec))

    def _differentiate_loss(self, whole: Summary) -> tuple[LossGradient, tf.Tensor]:
        """Differentiate the loss once for all replicas, and give each term's count too."""
        losses = self.forward.losses
        with self._on_this_replica():
            gradient = loss_gradient(losses, whole, self._update.weights)
            terms = losses.whole_terms(whole) if len(losses.objects) > 1 else []
            self._log_loss(gradient.loss, terms, tf.cast(tf.size(whole.positions), tf.float32))
        return gradient, tf.stack([count for _, count, _ in whole.sums])

    def _backpropagate(self, data: Any, bounds: tf.Tensor, gradient: LossGradient) -> None:
        def backpropagate(batch: MicroBatch) -> None:
            scale = self._update.scale
            with tf.GradientTape() as tape:
                _, terms, statistics = self.forward(batch, training=True)
                summary = summary_of(terms, batch)._replace(positions=batch.positions - bounds[0])
                scaled = gradient.surrogate(summary) * scale
            gradients = tape.gradient(scaled, list(self._update.weights))
            self._require_gradient(gradients)
            self._gradients.add(gradients, 1 / scale)
            self._statistics.add(statistics)

        self._on_micro_batch(data, _own(bounds), backpropagate, if_empty=lambda: None)

    def _add_own_part_and_apply(
        self, gradients: list, statistics: list, gradient: LossGradient, counts: tf.Tensor
    ) -> None:
        """Weights that the loss reads get that part of their gradient once, after the sum."""
        gradients = add_gradients(gradients, gradient.of_weights)
        self._apply(gradients, statistics, gradient.loss, counts)

    def _read_state(self) -> list[tf.Tensor]:
        return [copy.read_value() for copy in self._state]

    def _write_state(self, values: Sequence[tf.Tensor]) -> None:
        for copy, value in zip(self._state, values, strict=True):
            copy.assign(value, read_value=False)


def _own(bounds: tf.Tensor) -> tf.Tensor:
    return bounds[tf.distribute.get_replica_context().replica_id_in_sync_group]


def _combined(parts: Sequence[Summary]) -> Summary:
    """Join the summaries of a window, which are in example order."""
    sums = tf.nest.map_structure(lambda *sums: tf.add_n(sums), *(part.sums for part in parts))
    rows = tf.nest.map_structure(lambda *rows: tf.concat(rows, 0), *(part[1:] for part in parts))
    return Summary(sums, *rows)

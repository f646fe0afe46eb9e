"""Gradient caching (Gao et al., 2021), for losses over the whole batch.

1. Run every micro-batch forward without a tape, and keep its summary.
2. Combine the summaries of all micro-batches and replicas.
3. Take the loss, and its gradient with respect to the summary and the loss's own weights, once.
4. Run every micro-batch again with a tape, and backpropagate its part of that gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from gacli.accumulation.accumulator import add_gradients, dense
from gacli.accumulation.micro_batches import MicroBatch, Share
from gacli.accumulation.objective import Losses, Term, summary_of
from gacli.accumulation.patches.recompute import Recompute
from gacli.accumulation.step import LocalSums, Step
from gacli.accumulation.summary import Summary, empty_summary, summarise_share
from gacli.accumulation.trimming import Trim, rows_at
from gacli.compat.variables import restoring


class LossGradient(NamedTuple):
    """The step's loss and its gradients, without the loss scale."""

    loss: tf.Tensor
    of_weights: list[tf.Tensor | None]
    """Through the loss alone, and not through the model."""
    of_sums: list[tf.Tensor | None]
    of_rows: list[tf.Tensor | None]

    def surrogate(self, part: Summary, trim: Trim | None = None) -> tf.Tensor:
        """A scalar that has the same gradient as the loss, with respect to a part's summary."""
        rows = [None if g is None else rows_at(g, part.positions, trim) for g in self.of_rows]
        pairs = zip(tf.nest.flatten(part[:2]), self.of_sums + rows, strict=True)
        products = (tf.reduce_sum(value * g) for value, g in pairs if g is not None)
        return sum((tf.cast(product, tf.float32) for product in products), tf.zeros(()))


def loss_gradient(
    losses: Losses, whole: Summary, weights: Sequence[keras.Variable]
) -> LossGradient:
    """`whole` summarises the whole step, in example order."""
    sums, rows = tf.nest.flatten(whole.sums), tf.nest.flatten(whole.rows)
    floats = [tensor for tensor in sums + rows if tensor.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        loss = losses.total(whole)
    of_weights, of_floats = tape.gradient(loss, (list(weights), floats))
    found = (None if g is None else tf.convert_to_tensor(g) for g in of_floats)
    of_summary = [next(found) if tensor.dtype.is_floating else None for tensor in sums + rows]
    return LossGradient(
        loss, [dense(g) for g in of_weights], of_summary[: len(sums)], of_summary[len(sums) :]
    )


def cached(step: Step, share: Share) -> LocalSums:
    """Takes a second pass only where the first one's activations cannot be kept."""
    if step.splitter.splits_share:
        return _two_passes(step, share)
    if tf.distribute.get_replica_context().num_replicas_in_sync == 1:
        total = step.forward.losses.total
        return step.backpropagate(share, lambda terms, batch: total(summary_of(terms, batch)))
    # A block is recomputed in the graph of its first call, and not across a conditional.
    if any(isinstance(patch, Recompute) for patch in step.forward.patches):
        return _two_passes(step, share)
    # XLA cannot hand the activations of a loop, such as an RNN's, from one program to another.
    if step.splitter.jit and step.trace.op_types & {"While", "StatelessWhile"}:
        return _two_passes(step, share)
    return _one_pass_on_replicas(step, share)


def _two_passes(step: Step, share: Share) -> LocalSums:
    def summarise(batch: MicroBatch) -> Summary:
        result = step.forward(step.prepare(batch, True), training=True)
        return summary_of(result.terms, batch)

    def surrogate(terms: list[Term], batch: MicroBatch) -> tf.Tensor:
        return gradient.surrogate(summary_of(terms, batch), batch.trim)

    # Seeds and statistics are put back, so that the second pass repeats the first.
    with step.on_this_replica(), restoring(step.trace.pass_state):
        empty = empty_summary(share, summarise, step.trace.summary_spec)
        local = summarise_share(step.splitter, share, summarise, empty)
    gradient = _gradient_of_whole_step(step, local)
    return _with_own_part(step, step.backpropagate(share, surrogate), gradient)


def _one_pass_on_replicas(step: Step, share: Share) -> LocalSums:
    def forward(batch: MicroBatch) -> tuple[Summary, list[tf.Tensor]]:
        result = step.forward_with_metrics(batch)
        return summary_of(result.terms, batch), result.statistics

    def nothing() -> tuple[Summary, list[tf.Tensor]]:
        empty = empty_summary(share, lambda batch: forward(batch)[0], step.trace.summary_spec)
        return empty, step.forward.no_statistics()

    tape = tf.GradientTape()
    with step.on_this_replica(), tape:
        local, statistics = tf.cond(
            share.examples > 0, lambda: step.splitter.whole(share, forward), nothing
        )
    gradient = _gradient_of_whole_step(step, local)
    with step.on_this_replica():
        with tape:
            scaled = gradient.surrogate(local) * step.update.scale
        gradients = [dense(g) for g in tape.gradient(scaled, list(step.update.weights))]
    counts = tf.stack([count for _, count, _ in local.sums])
    return _with_own_part(step, LocalSums(gradients, statistics, scaled, counts), gradient)


def _gradient_of_whole_step(step: Step, local: Summary) -> LossGradient:
    whole = local.across_replicas(step.splitter.share_size)
    with step.on_this_replica():
        losses, weights = step.forward.losses, step.update.weights
        return step.splitter.compiled(lambda: loss_gradient(losses, whole, weights))


def _with_own_part(step: Step, sums: LocalSums, gradient: LossGradient) -> LocalSums:
    """Every replica has computed the loss, so each adds a fraction and the sum counts it once."""
    fraction = 1 / tf.distribute.get_replica_context().num_replicas_in_sync
    with step.on_this_replica():
        factor = step.update.scale * fraction
    own = [None if g is None else g * factor for g in gradient.of_weights]
    return sums._replace(
        gradients=add_gradients(sums.gradients, own), loss=gradient.loss * fraction
    )

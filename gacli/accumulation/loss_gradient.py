"""The gradient of a loss over the whole batch, which each micro-batch then backpropagates."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from gacli.accumulation.accumulator import dense
from gacli.accumulation.objective import Losses
from gacli.accumulation.stages.program import Reduction, cut
from gacli.accumulation.summary import Summary
from gacli.accumulation.trimming import Trim, rows_at


class LossGradient(NamedTuple):
    """The step's loss and its gradients, without the loss scale."""

    loss: tf.Tensor
    of_weights: list[tf.Tensor | None]
    """The weights' gradients through the loss alone, and not through the model."""
    of_sums: list[tf.Tensor | None]
    of_rows: list[tf.Tensor | None]

    @property
    def of_summary(self) -> tuple[list[tf.Tensor | None], list[tf.Tensor | None]]:
        return self.of_sums, self.of_rows

    def surrogate(self, part: Summary, trim: Trim | None = None) -> tf.Tensor:
        """A scalar that has the same gradient as the loss, with respect to a part's summary."""
        rows = [None if g is None else rows_at(g, part.positions, trim) for g in self.of_rows]
        pairs = zip(tf.nest.flatten(part[:2]), self.of_sums + rows, strict=True)
        products = (tf.reduce_sum(value * g) for value, g in pairs if g is not None)
        return sum((tf.cast(product, tf.float32) for product in products), tf.zeros(()))


def loss_gradient(
    losses: Losses, whole: Summary, weights: Sequence[keras.Variable]
) -> LossGradient:
    """Differentiate the loss at `whole`, which summarises the whole step in example order."""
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


def surrogate_at_cut(
    part: Summary, reduction: Reduction, like: LossGradient, trim: Trim | None = None
) -> tf.Tensor:
    """Cut the pass at a micro-batch's summary, and return the surrogate for the loss.

    The total of `reduction` is a `LossGradient.of_summary`, and has the shapes of that of `like`.
    """
    of_sums, of_rows = cut(part, reduction, like.of_summary)
    return like._replace(of_sums=of_sums, of_rows=of_rows).surrogate(part, trim)

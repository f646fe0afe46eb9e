"""The pieces into which a step's examples are cut."""

from typing import Any, NamedTuple

import tensorflow as tf


class MicroBatch(NamedTuple):
    """The examples that a replica holds at once."""

    x: Any
    y: Any
    sample_weight: Any
    step: tf.Tensor
    positions: tf.Tensor
    """Each row's place in the step's global batch."""
    real: tf.Tensor | None = None
    """1.0 for an example and 0.0 for padding; None when there is no padding."""

    @property
    def examples(self) -> tf.Tensor:
        if self.real is None:
            return tf.cast(tf.size(self.positions), tf.float32)
        return tf.reduce_sum(self.real)


class Share(NamedTuple):
    """One replica's consecutive part of a step."""

    data: tuple
    """`(x, y)` or `(x, y, sample_weight)`. It may hold other steps' examples too."""
    first_row: tf.Tensor
    examples: tf.Tensor
    """The last replicas may have none."""
    step: tf.Tensor
    first_position: tf.Tensor

    def exact(self, start: tf.Tensor, size: int) -> MicroBatch:
        """Up to `size` examples from row `start` on, and no padding."""
        rows = tf.range(start, tf.minimum(start + size, self.examples))
        return self._take(rows, rows, real=None)

    def padded(self, start: tf.Tensor, size: int) -> MicroBatch:
        """Exactly `size` rows. Padding repeats the last example, as zeros might compute to NaN."""
        rows = start + tf.range(size)
        real = tf.cast(rows < self.examples, tf.float32)
        return self._take(tf.minimum(rows, self.examples - 1), rows, real)

    def _take(self, sources: tf.Tensor, rows: tf.Tensor, real: tf.Tensor | None) -> MicroBatch:
        sources += self.first_row
        x, y, *weight = tf.nest.map_structure(lambda part: tf.gather(part, sources), self.data)
        positions = self.first_position + rows
        return MicroBatch(x, y, weight[0] if weight else None, self.step, positions, real)

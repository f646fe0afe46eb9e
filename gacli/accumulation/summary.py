"""What the losses need of some examples, and how micro-batches and replicas combine it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from gacli.accumulation.collectives import all_gather, all_sum
from gacli.accumulation.micro_batches import MicroBatch, Share, Splitter


class Summary(NamedTuple):
    sums: Any
    """A nest of float32 tensors that add up."""
    rows: Any
    """A nest of tensors with a row for each example."""
    positions: tf.Tensor
    """Each row's position in the step's global batch."""

    @classmethod
    def empty(cls, spec: "Summary") -> "Summary":
        """The summary of no examples. `spec` has a `TensorSpec` in place of each tensor."""
        sums = tf.nest.map_structure(lambda s: tf.zeros(s.shape), spec.sums)
        rows = tf.nest.map_structure(lambda s: tf.zeros([0, *s.shape[1:]], s.dtype), spec[1:])
        return cls(sums, *rows)

    def with_any_rows(self) -> "Summary":
        """The same summary, but with a number of rows that is not known while it is traced."""

        def relaxed(part: tf.Tensor) -> tf.Tensor:
            return tf.compat.v1.placeholder_with_default(part, [None, *part.shape[1:]])

        return Summary(self.sums, *tf.nest.map_structure(relaxed, self[1:]))

    def across_replicas(self, most_rows: int) -> "Summary":
        """All replicas' summary, in example order. No replica may have over `most_rows` rows."""
        if tf.distribute.get_replica_context().num_replicas_in_sync == 1:
            return self
        # A collective must have the same shape at every step, so short shares are padded.
        rows = tf.nest.map_structure(lambda part: _padded(part, most_rows, 0), self.rows)
        rows, positions = all_gather((rows, _padded(self.positions, most_rows, -1)))
        order = tf.argsort(positions)[tf.math.count_nonzero(positions < 0, dtype=tf.int32) :]
        in_order = tf.nest.map_structure(lambda part: tf.gather(part, order), (rows, positions))
        return Summary(all_sum(self.sums), *in_order)


def empty_summary(
    share: Share, summarise: Callable[[MicroBatch], Summary], spec: Summary | None = None
) -> Summary:
    """What `summarise` gives for no examples. It is traced unless `spec` has all the shapes."""
    if spec is not None:
        sums, rows = tf.nest.flatten(spec.sums), tf.nest.flatten(spec.rows)
        shapes = [one.shape for one in sums] + [one.shape[1:] for one in rows]
        if all(shape.is_fully_defined() for shape in shapes):
            return Summary.empty(spec)
    # With a known batch size, TensorFlow can also work out shapes that the model computes.
    two_rows = share.padded(tf.constant(0), 2)._replace(real=None)
    traced = tf.function(lambda: summarise(two_rows), autograph=False).get_concrete_function()
    return Summary.empty(traced.structured_outputs)


class SummaryCollector:
    """Combines the summaries of a share's micro-batches in a loop, starting from `empty`."""

    def __init__(self, splitter: Splitter, share: Share, empty: Summary) -> None:
        self._trimming, self._cuts, self._empty = splitter.trimming, share.cuts, empty
        self._micro_batches = splitter.micro_batches(share)

    def start(self, part: Any = None) -> tuple:
        def array(no_rows: tf.Tensor) -> tf.TensorArray:
            no_rows = self._trimming.as_rows(no_rows) if self._trimming else no_rows
            # The first entry gives an empty share its shape.
            size, shape = self._micro_batches + 1, [None, *no_rows.shape[1:]]
            rows = tf.TensorArray(no_rows.dtype, size, infer_shape=False, element_shape=shape)
            return rows.write(0, no_rows)

        return self._empty.sums, [array(part) for part in tf.nest.flatten(self._empty[1:])]

    def add(self, state: tuple, index: tf.Tensor, part: Summary) -> tuple:
        sums, arrays = state
        pairs = zip(arrays, tf.nest.flatten(part[1:]), strict=True)
        sums = tf.nest.map_structure(_add, sums, part.sums)
        return sums, [array.write(index + 1, rows) for array, rows in pairs]

    def finish(self, state: tuple) -> Any:
        """The share's summary, with its rows in the order of its examples."""
        sums, arrays = state
        rows = tf.nest.pack_sequence_as(self._empty[1:], [one.concat() for one in arrays])
        if self._trimming and self._cuts:
            rows = self._trimming.by_example(rows, self._cuts)
        return Summary(sums, *rows)


def summarise_share(
    splitter: Splitter, share: Share, summarise: Callable[[MicroBatch], Summary], empty: Summary
) -> Summary:
    """Combine the summaries of a share's micro-batches, starting from `empty`."""
    collector = SummaryCollector(splitter, share, empty)
    return collector.finish(splitter.reduce(share, summarise, collector.add, collector.start()))


def _padded(part: tf.Tensor, rows: int, value: int) -> tf.Tensor:
    missing = tf.concat([[rows - tf.shape(part)[0]], tf.shape(part)[1:]], axis=0)
    filled = tf.concat([part, tf.fill(missing, tf.cast(value, part.dtype))], axis=0)
    return tf.ensure_shape(filled, [rows, *part.shape[1:]])


def _add(total: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
    """A loop's variables must keep their static shapes."""
    return total + tf.ensure_shape(part, total.shape)

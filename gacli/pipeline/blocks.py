"""The input pipeline: each worker decodes its own replicas' shares, and nothing else."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gacli.accumulation.micro_batches import Share
from gacli.accumulation.trimming import Cuts
from gacli.config.batch import ceil_div
from gacli.data.base import Split
from gacli.pipeline.cutting import CutShare, Cutter
from gacli.pipeline.example_order import ExampleOrder
from gacli.pipeline.heap import keep_freed_memory
from gacli.strategies.context import DistributedContext

# A larger share stays on the host, and goes to the device a micro-batch at a time.
DEVICE_BUDGET = 64 * 2**20
# Fetching costs a third of a millisecond, which is a whole step of a small model.
BLOCK_BYTES, MOST_STEPS_PER_BLOCK = 8 * 2**20, 64


class Block(NamedTuple):
    """One replica's shares of several consecutive steps."""

    data: tuple
    """Their examples one after another, then zeros up to one shape for every block."""
    examples: tf.Tensor
    """How many belong to each step."""
    first_step: tf.Tensor
    first_position: tf.Tensor
    cuts: tuple[tf.Tensor, ...] = ()
    """For trimmed text: the fields of `Cuts`, with a row for each step."""

    def share(self, index: tf.Tensor) -> Share:
        first_row = tf.gather(tf.cumsum(self.examples, exclusive=True), index)
        step = self.first_step + tf.cast(index, tf.int64)
        cuts = Cuts(*(tf.gather(field, index) for field in self.cuts)) if self.cuts else None
        return Share(
            self.data, first_row, tf.gather(self.examples, index), step, self.first_position, cuts
        )


def batch_spec(split: Split, rows: int) -> tuple:
    """The spec of `(x, y)` or `(x, y, sample_weight)`, as they are stored."""
    return _spec_of(_traced_fetch(split), min(rows, split.size))


def _traced_fetch(split: Split) -> Any:
    def fetch(indices: tf.Tensor) -> tuple:
        x, y, weight = split.fetch(indices)
        return (x, y) if weight is None else (x, y, weight)

    any_indices = tf.TensorSpec([None], tf.int64)
    return tf.function(fetch, autograph=False).get_concrete_function(any_indices)


def _spec_of(fetch: Any, rows: int) -> tuple:
    return tf.nest.map_structure(
        lambda part: tf.TensorSpec([rows, *part.shape[1:]], part.dtype), fetch.structured_outputs
    )


def _as_cuts(shares: list[CutShare], shapes: list[list[int]]) -> list[np.ndarray]:
    """The fields of `Cuts`, in these shapes, with a row for each share."""
    positions, order, bounds, lengths, counts = (np.zeros(shape, np.int32) for shape in shapes)
    for step, share in enumerate(shares):
        counts[step] = count = len(share.shapes)
        positions[step, : len(share.positions)] = share.positions
        order[step, : len(share.order)] = share.order
        bounds[step, 1 : count + 1] = np.cumsum([shape.rows for shape in share.shapes])
        lengths[step, :count] = [shape.length for shape in share.shapes]
    return [positions, order, bounds, lengths, counts]


class InputPipeline:
    def __init__(
        self,
        split: Split,
        order: ExampleOrder,
        dist: DistributedContext,
        whole_blocks: bool = False,
        cutter: Cutter | None = None,
    ) -> None:
        """With `whole_blocks`, empty steps fill an epoch's last block, so no block spans two."""
        self._order, self._dist, self._cutter = order, dist, cutter
        self._fetch = _traced_fetch(split)
        # No buffer is larger than the split, however large the batch is.
        self.share_size = min(order.plan.share_size, split.size)
        self.micro_batch_size = min(order.plan.micro_batch_size, split.size)
        self.spec = _spec_of(self._fetch, self.micro_batch_size)
        parts = tf.nest.flatten(self.spec)
        share_bytes = self.share_size * sum(
            s.shape[1:].num_elements() * s.dtype.size for s in parts
        )
        self.stays_on_host = share_bytes > DEVICE_BUDGET and self.share_size > self.micro_batch_size
        most = min(MOST_STEPS_PER_BLOCK, order.total_steps or order.steps_per_epoch)
        self.steps_per_block = max(1, min(BLOCK_BYTES // share_bytes, most))
        self.blocks_per_epoch = ceil_div(order.steps_per_epoch, self.steps_per_block)
        if whole_blocks:
            self._order = replace(
                order, steps_per_epoch=self.blocks_per_epoch * self.steps_per_block
            )

    def blocks(self, from_step: int = 0) -> Iterator[Any]:
        """A block for each of this worker's replicas at a time, for ever. Seeking reads nothing."""
        strategy = self._dist.strategy
        if self._dist.accelerator == "cpu" or self.stays_on_host:
            # A distributed iterator would only add two threads and a remote call for each block.
            plain = iter(self._dataset(from_step))
            spread = strategy.experimental_distribute_values_from_function
            blocks: Iterator[Any] = (spread(lambda _: next(plain)) for _ in itertools.count())
        else:
            blocks = iter(
                strategy.distribute_datasets_from_function(lambda _: self._dataset(from_step))
            )
        keep_freed_memory()
        return blocks

    def _dataset(self, from_step: int) -> tf.data.Dataset:
        local, steps = self._dist.replicas // self._dist.workers, self.steps_per_block
        rows, order, cutter = steps * self.share_size, self._order, self._cutter
        cut_shapes: list[list[int]] = []
        if cutter:
            most = self.share_size * cutter.lengths.shape[1] // cutter.texts_per_row
            cut_shapes = [[steps, size] for size in (self.share_size, most, most + 1, most)]
            cut_shapes.append([steps])

        def describe_block(number: np.ndarray) -> tuple[np.ndarray, ...]:
            first = from_step + int(number) // local * steps
            replica = self._dist.rank * local + int(number) % local
            numbers, cuts = range(first, first + steps), []
            if cutter:
                own = {step: cutter.shares(order, step)[replica] for step in numbers}
                shares = [order.at(step, share.positions) for step, share in own.items()]
                cuts = _as_cuts(list(own.values()), cut_shapes)
            else:
                shares = [order.indices(step, replica) for step in numbers]
            examples = np.array([len(share) for share in shares], np.int32)
            position = np.array(replica * self.share_size, np.int32)
            return np.concatenate(shares), examples, np.array(first, np.int64), position, *cuts

        def padded(part: tf.Tensor) -> tf.Tensor:
            after = [[0, rows - tf.shape(part)[0]]] + [[0, 0]] * (part.shape.rank - 1)
            return tf.ensure_shape(tf.pad(part, after), [rows, *part.shape[1:]])

        @tf.autograph.experimental.do_not_convert
        def block(number: tf.Tensor) -> Block:
            types, shapes = [tf.int64, tf.int32, tf.int64, tf.int32], [[None], [steps], [], []]
            types, shapes = types + [tf.int32] * len(cut_shapes), [*shapes, *cut_shapes]
            columns = tf.numpy_function(describe_block, [number], types, stateful=False)
            indices, examples, first_step, first_position, *cuts = map(
                tf.ensure_shape, columns, shapes
            )
            data = tf.nest.map_structure(padded, self._fetch(indices))
            return Block(data, examples, first_step, first_position, tuple(cuts))

        blocks = tf.data.Dataset.range(2**62).map(block, num_parallel_calls=local)
        options = tf.data.Options()
        # Nothing here is tuned. The tuner's thread can also miss the signal to stop, and the end
        # of the run then waits up to a minute for it.
        options.autotune.enabled = False
        # Unless the data is known to be endless, workers all-reduce an end-of-data flag each time.
        return blocks.repeat().prefetch(local).with_options(options)

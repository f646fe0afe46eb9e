"""The input pipeline: each worker decodes its own replicas' shares, and nothing else."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import tensorflow as tf

from gacli.accumulation.micro_batch import Share
from gacli.data.source import Split
from gacli.strategies.team import Team
from gacli.training.malloc import keep_freed_memory
from gacli.training.order import Order

# A share up to this size goes to the device whole, ahead of its step. Shares waiting in the
# pipeline take about as much again.
DEVICE_BUDGET = 64 * 2**20


class Feed:
    def __init__(self, split: Split, order: Order, team: Team) -> None:
        self.order = order
        self._split, self._team = split, team
        self._decode = tf.function(self._decoded, autograph=False).get_concrete_function(
            tf.TensorSpec([order.plan.share_size], tf.int64), tf.TensorSpec((), tf.int32)
        )
        self.spec = tf.nest.map_structure(
            tf.TensorSpec.from_tensor, self._decode.structured_outputs
        )

    @cached_property
    def share_bytes(self) -> int:
        return sum(s.shape.num_elements() * s.dtype.size for s in tf.nest.flatten(self.spec))

    @property
    def stays_on_host(self) -> bool:
        return self.share_bytes > DEVICE_BUDGET and self.order.plan.micro_batches > 1

    def iterate(self, from_step: int = 0) -> Callable[[], Any]:
        """Return a function that gives the next step's shares, for ever. Seeking reads nothing."""
        strategy = self._team.strategy
        if self._team.accelerator == "cpu" or self.stays_on_host:
            # A distributed iterator would only add two threads and a remote call for each share.
            shares = iter(self._dataset(from_step))
            take = partial(
                strategy.experimental_distribute_values_from_function, lambda _: next(shares)
            )
        else:
            on_devices = strategy.distribute_datasets_from_function(
                lambda _: self._dataset(from_step)
            )
            take = partial(next, iter(on_devices))
        keep_freed_memory()
        return take

    def _dataset(self, from_step: int) -> tf.data.Dataset:
        local = self._team.replicas // self._team.workers
        replicas = range(self._team.worker * local, (self._team.worker + 1) * local)

        def epoch_of_shares(epoch: tf.Tensor) -> tf.data.Dataset:
            indices, *scalars = tf.numpy_function(
                lambda epoch: self.order.shares(int(epoch), replicas, from_step),
                [epoch],
                [tf.int64, tf.int64, tf.int32, tf.int32],
                stateful=False,
            )
            indices.set_shape([None, self.order.plan.share_size])
            for column in scalars:
                column.set_shape([None])
            return tf.data.Dataset.from_tensor_slices((indices, *scalars))

        def share(indices: tf.Tensor, step: tf.Tensor, first: tf.Tensor, count: tf.Tensor) -> Share:
            return Share(self._decode(indices, count), step, first, count)

        plain = tf.autograph.experimental.do_not_convert
        ahead = max(local, min(DEVICE_BUDGET // self.share_bytes, 16 * local))
        return (
            tf.data.Dataset.range(from_step // self.order.steps_per_epoch, 2**31)
            .flat_map(plain(epoch_of_shares))
            .map(plain(share), num_parallel_calls=local if local > 1 else None)
            # Unless the data is known to be endless, workers vote on its end at every step.
            .repeat()
            .prefetch(ahead)
        )

    def _decoded(self, indices: tf.Tensor, count: tf.Tensor) -> tuple:
        """The real examples, then zeros up to one shape for every step."""
        rows = self.order.plan.share_size

        def padded(part: tf.Tensor) -> tf.Tensor:
            after = [[0, rows - count]] + [[0, 0]] * (part.shape.rank - 1)
            return tf.ensure_shape(tf.pad(part, after), [rows, *part.shape[1:]])

        x, y, weight = self._split.fetch(indices[:count])
        return tf.nest.map_structure(padded, (x, y) if weight is None else (x, y, weight))

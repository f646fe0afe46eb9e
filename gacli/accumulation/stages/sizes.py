"""How much waits between the stages of batch norm, and which cuts to keep so that less does."""

from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch, rows_of
from gacli.accumulation.patches.batch_norm import WholeBatchNorm
from gacli.accumulation.stages.program import Program, tensors_in
from gacli.accumulation.stages.reductions import LocalSum
from gacli.accumulation.stages.schedule import Schedule
from gacli.compat.variables import as_single_device

_MOST_SEGMENTS = 16


class Stored(NamedTuple):
    """An activation that crosses a cut, with its bytes."""

    size: int
    saved_at: int
    last_loaded_at: int


class StageSizes(NamedTuple):
    stored: list[Stored]
    largest_stage: int
    """The bytes of all the activations of the stage that has most."""
    cuts: int


def measure_stages(forward: Forward, norms: Sequence[keras.Layer], x: Any) -> StageSizes:
    """Trace a forward pass on the inputs `x`, cut at `norms`."""
    forward = forward.with_layout(WholeBatchNorm(norms), *forward.layout_patches)
    sample = MicroBatch(x, None, None, tf.zeros((), tf.int64), tf.range(rows_of((x,))))

    def work(batch: MicroBatch) -> tf.Tensor:
        outputs = tensors_in(forward.outputs(batch, training=True)[0])
        return tf.add_n([tf.reduce_sum(tf.cast(one, tf.float32)) for one in outputs])

    def size(tensor: tf.Tensor) -> int:
        return (tensor.shape.num_elements() or 0) * tensor.dtype.size

    with as_single_device(forward.variables):
        schedule = Schedule(Program(work, sample, LocalSum()))
    return StageSizes(
        [Stored(size(tensor), *levels) for tensor, *levels in schedule.crossings],
        max(sum(map(size, schedule.activations_of(stage))) for stage in schedule.stages),
        schedule.last_forward_level,
    )


def peak_size(stored: Sequence[Stored], segments: Sequence[int]) -> int:
    """The most bytes that wait at once."""
    kept, by_segment, by_level = 0, Counter[int](), Counter[int]()
    for size, saved_at, last_loaded_at in stored:
        by_level[saved_at] += size
        if (segment := bisect(segments, saved_at)) < bisect(segments, last_loaded_at):
            kept += size
        else:
            by_segment[segment] += size
    # A backward stage loads one cut's gradients, and saves the next one's.
    return kept + max(by_segment.values(), default=0) + 2 * max(by_level.values(), default=0)


def leanest_segments(stored: Sequence[Stored]) -> tuple[int, ...]:
    """Of the divisions into segments of about equal size, the one that stores least."""
    ordered = sorted(stored, key=lambda one: one.saved_at)
    ends = list(accumulate(one.size for one in ordered))

    def divided(count: int) -> tuple[int, ...]:
        marks = (ends[-1] * index / count for index in range(1, count))
        return tuple(sorted({ordered[bisect(ends, mark)].saved_at + 1 for mark in marks}))

    divisions = map(divided, range(1, _MOST_SEGMENTS + 1)) if ends and ends[-1] else [()]
    return min(divisions, key=lambda segments: peak_size(stored, segments))

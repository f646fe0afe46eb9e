"""Makes batch norm independent of the micro-batch: by the whole batch, by groups, or frozen."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.layers import ghost_norm
from gacli.accumulation.layers.batch_norm import AccumBatchNormalization
from gacli.accumulation.layers.ghost_norm import BatchNorm
from gacli.accumulation.patches import PassState
from gacli.accumulation.stages.program import Cut, cut
from gacli.accumulation.stages.reductions import Moments, Sum
from gacli.compat.layers import all_layers
from gacli.compat.variables import swapped


def trained_norms(model: keras.Model) -> list[BatchNorm]:
    """The batch-norm layers that normalise by the batch, and whose arithmetic gacli knows."""
    known = BatchNorm.call, AccumBatchNormalization.call
    return [
        layer
        for layer in all_layers(model)
        if type(layer).call in known and layer.built and layer.trainable
        if not getattr(layer, "renorm", False)
    ]


@dataclass(frozen=True)
class StockNorm:
    """Makes the layers run Keras's own batch norm or, if frozen, use their stored statistics."""

    layers: Sequence[BatchNorm]
    is_frozen: bool

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        def call(layer: BatchNorm, inputs: Any, training: Any = None, mask: Any = None) -> Any:
            return BatchNorm.call(layer, inputs, training and not self.is_frozen, mask)

        with ExitStack() as stack:
            for layer in self.layers if state.training else ():
                stack.enter_context(swapped(layer, "call", partial(call, layer)))
            yield


@dataclass(frozen=True)
class GhostNorm:
    """Makes the layers normalise fixed groups of examples, without moving their statistics."""

    layers: Sequence[BatchNorm]
    group_size: int | None
    """None takes each `AccumBatchNormalization`'s own."""

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        graph = tf.compat.v1.get_default_graph()

        def call(index: int, inputs: Any, training: Any = None, mask: Any = None) -> Any:
            layer = self.layers[index]
            # Statistics cannot leave a loop or a conditional. `trace_model` reports such a layer.
            if not training or tf.compat.v1.get_default_graph() is not graph:
                return BatchNorm.call(layer, inputs, training=training, mask=mask)
            size = self.group_size or layer.group_size
            outputs, sums = ghost_norm.normalize(layer, inputs, size, mask, state.batch.real)
            state.statistics[index] = state.statistics.get(index, 0.0) + sums
            return outputs

        with ExitStack() as stack:
            for index, layer in enumerate(self.layers if state.training else ()):
                stack.enter_context(swapped(layer, "call", partial(call, index)))
            yield


@dataclass(frozen=True)
class WholeBatchNorm:
    """Cuts the pass at the layers, so that they normalise by the moments of the whole batch.

    A training pass must then be traced as a `Program`, and `move_statistics` follows its run.
    """

    layers: Sequence[BatchNorm]

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        def call(layer: BatchNorm, inputs: Any, training: Any = None, mask: Any = None) -> Any:
            if not training:
                return BatchNorm.call(layer, inputs, training=False, mask=mask)
            assert state.batch.real is None, "Padded rows must not reach the moments."
            return _normalize_by_whole_batch(layer, tf.convert_to_tensor(inputs), mask)

        with ExitStack() as stack:
            for layer in self.layers if state.training else ():
                stack.enter_context(swapped(layer, "call", partial(call, layer)))
            yield


@dataclass(frozen=True)
class _LayerMoments(Moments):
    layer: BatchNorm


def move_statistics(totals: Mapping[Cut, Any]) -> None:
    """Move each layer's stored statistics once for each of its calls, in their order."""
    for one, total in totals.items():
        if isinstance(one.reduction, _LayerMoments):
            layer = one.reduction.layer
            for moving, value in ((layer.moving_mean, total[1]), (layer.moving_variance, total[2])):
                stored = tf.cast(moving.value, value.dtype)
                moving.assign(stored * layer.momentum + value * (1 - layer.momentum))


def _normalize_by_whole_batch(layer: BatchNorm, inputs: tf.Tensor, mask: Any) -> tf.Tensor:
    rank, dtype = inputs.shape.rank, tf.float64 if inputs.dtype == tf.float64 else tf.float32
    axis = layer.axis % rank
    others, channels = [one for one in range(rank) if one != axis], inputs.shape[axis]
    kept = None if mask is None else tf.cast(mask, dtype)[..., None]

    def spread(vector: tf.Tensor) -> tf.Tensor:
        return vector if axis == rank - 1 else tf.reshape(vector, [-1] + [1] * (rank - 1 - axis))

    def moments(x: tf.Tensor) -> tf.Tensor:
        if kept is None:
            count = tf.fill([channels], tf.cast(tf.size(x, tf.int64) // channels, dtype))
            return tf.stack([count, *tf.nn.moments(x, others)])
        count = tf.reduce_sum(tf.broadcast_to(kept, tf.shape(x)), others)
        mean = tf.math.divide_no_nan(tf.reduce_sum(x * kept, others), count)
        squares = tf.reduce_sum(tf.square(x - spread(mean)) * kept, others)
        return tf.stack([count, mean, tf.math.divide_no_nan(squares, count)])

    # Each stage casts for itself, so that what waits between them is in the narrower type.
    @tf.custom_gradient
    def normalize(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        part = tf.ensure_shape(moments(tf.cast(x, dtype)), [3, channels])
        count, mean, variance = tf.unstack(cut(part, _LayerMoments(layer)))
        inverse = tf.math.rsqrt(variance + layer.epsilon)
        centred, scale = tf.cast(x, dtype) - spread(mean), gamma * inverse

        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            upstream = tf.convert_to_tensor(upstream)
            wide = tf.cast(upstream, dtype)
            of_beta = tf.reduce_sum(wide, others)
            of_gamma = tf.reduce_sum(wide * centred, others) * inverse
            part = tf.ensure_shape(tf.stack([of_beta, of_gamma]), [2, channels])
            # Every value that is counted has moved the mean and the variance for all the others.
            by_mean, by_variance = tf.unstack(
                tf.math.divide_no_nan(cut(part, Sum()) * scale, count)
            )
            through_moments = centred * spread(by_variance * inverse) + spread(by_mean)
            if kept is not None:
                through_moments *= kept
            direct = tf.cast(upstream, dtype) * spread(scale)
            return tf.cast(direct - through_moments, x.dtype), of_gamma, of_beta

        return tf.cast(centred * spread(scale) + spread(beta), layer.compute_dtype), backward

    return normalize(
        inputs,
        tf.cast(layer.gamma.value, dtype) if layer.scale else tf.ones([channels], dtype),
        tf.cast(layer.beta.value, dtype) if layer.center else tf.zeros([channels], dtype),
    )

"""Adaptive gradient clipping (Brock et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gacli.accumulation.accumulator import Gradient
from gacli.accumulation.arguments import positive_float


def adaptive_clip_grad(
    parameters: Sequence[Any],
    gradients: Sequence[Gradient],
    clip_factor: float = 0.01,
    eps: float = 1e-3,
) -> list[tf.Tensor | None]:
    """Scale each unit's gradient down to at most `clip_factor × max(‖weights‖, eps)`.

    A unit is the whole tensor at rank 0 or 1, a slice over axis 0 at rank 2 or 3, and a slice over
    all axes but the last above that. Sparse gradients come back dense, and None stays None.
    """
    clip_factor, eps = positive_float("clip_factor", clip_factor), positive_float("eps", eps)
    if len(parameters) != len(gradients):
        raise ValueError(
            f"`parameters` has {len(parameters)} items and `gradients` has {len(gradients)}."
        )

    def clip(weights: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        limit = clip_factor * tf.maximum(_unit_norm(weights), eps)
        return gradient * (limit / tf.maximum(_unit_norm(gradient), limit))

    return [
        None if gradient is None else clip(*map(tf.convert_to_tensor, (weights, gradient)))
        for weights, gradient in zip(parameters, gradients, strict=True)
    ]


def _unit_norm(tensor: tf.Tensor) -> tf.Tensor:
    rank = tensor.shape.rank
    axes = None if rank <= 1 else [0] if rank <= 3 else list(range(rank - 1))
    return tf.sqrt(tf.reduce_sum(tf.square(tensor), axes, keepdims=True))

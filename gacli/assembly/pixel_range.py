"""Decides whether a model gets `uint8` inputs divided by 255, or as they are.

gacli's own models take [0, 1]. A user's may scale bytes itself, as EfficientNet does, and would
then see them scaled twice.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from gacli.compat.layers import all_layers, call_model, children
from gacli.compat.variables import swapped
from gacli.data.base import Data, scale_bytes
from gacli.errors import UserError

# A model that moves by less than this between black and white in [0, 1] expects a wider range.
_SMALL_CHANGE = 0.25
# Caffe's preprocessing subtracts a mean of about 120, and divides by nothing.
_LARGE_OFFSET = 20
# A model of one input has used it by then, after perhaps a position embedding or a class token.
_FIRST_LAYERS = 4


def with_pixel_range(data: Data, model: keras.Model, asked: Literal["auto", 1, 255]) -> Data:
    """Give the model bytes in the range that `model.pixel_range` asks for, and record it."""
    stored = data.train.fetch(tf.zeros(1, tf.int64))[0]
    if "intensity" in data.info.preprocessing and asked != 1:
        _refuse_second_scaling(model, stored, asked)
    has_bytes = any(leaf.dtype == tf.uint8 for leaf in tf.nest.flatten(stored))
    if not has_bytes or data.to_model_input is not scale_bytes:
        return data
    if asked != "auto":
        return data.with_pixel_range(asked)
    if not takes_raw_bytes(model, stored):
        return data.with_pixel_range(1)
    notice = "The model reads bytes itself, so they are not divided by 255 (model.pixel_range=255)."
    return replace(data.with_pixel_range(255), notices=(*data.notices, notice))


def _refuse_second_scaling(model: keras.Model, stored: Any, asked: str | int) -> None:
    """Images beyond 8 bits are floats, which `dataset.intensity` has scaled already."""
    if tf.nest.is_nested(stored) or stored.dtype == tf.uint8:
        return
    if asked == 255 or takes_raw_bytes(model, tf.zeros_like(stored, tf.uint8)):
        raise UserError(
            "The model takes pixels from 0 to 255, but dataset.intensity scales these images to "
            "about [0, 1]. Remove the model's own scaling, or start it with "
            "keras.layers.Rescaling(255), and leave model.pixel_range at auto."
        )


def takes_raw_bytes(model: keras.Model, stored: Any) -> bool:
    """Whether the model scales or embeds the `uint8` inputs in the batch `stored` itself.

    It looks at what reaches the first layer with weights, and so finds a `Rescaling`, a
    `Normalization`, a `preprocess_input` and a division in `call` alike.
    """
    black, unit, raw = (_first_inputs(model, stored, white) for white in (0, 1, 255))
    for (layer, zero), (_, in_unit), (_, in_bytes) in zip(black, unit, raw, strict=False):
        if not zero.shape == in_unit.shape == in_bytes.shape or np.array_equal(zero, in_bytes):
            continue
        small, large = np.abs(in_unit - zero).max(), np.abs(in_bytes - zero).max()
        # A function that saturates, or standardises each image, treats both ranges alike.
        divides = small < _SMALL_CHANGE and large > 16 * small
        centres = small < 2 and np.abs(zero).mean() > _LARGE_OFFSET
        return bool(divides or centres or isinstance(layer, keras.layers.Embedding))
    return False


class _SeenEnough(BaseException):
    """Ends a forward pass early. Keras would rewrite an `Exception` at every layer."""


def _first_inputs(
    model: keras.Model, stored: Any, white: int
) -> list[tuple[keras.Layer, np.ndarray]]:
    """What the first layers with weights get, when the bytes are noise from 0 to `white`."""
    seen: list[tuple[keras.Layer, np.ndarray]] = []

    def recorded(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Any:
        tensors = [one for one in keras.tree.flatten((args, kwargs)) if isinstance(one, tf.Tensor)]
        if tensors and tensors[0].dtype.is_numeric:
            seen.append((layer, tf.cast(tensors[0], tf.float32).numpy()))
        if len(seen) == _FIRST_LAYERS and not tf.nest.is_nested(stored):
            raise _SeenEnough
        return call(*args, **kwargs)

    def noise(leaf: tf.Tensor) -> tf.Tensor:
        if leaf.dtype != tf.uint8:
            return leaf
        return tf.constant(np.random.default_rng(0).random(leaf.shape, np.float32) * white)

    # The user's code may fail on noise, as a lookup does. What it had seen by then still counts.
    with ExitStack() as stack, suppress(_SeenEnough, Exception), keras.StatelessScope():
        for layer in filter(_learns, all_layers(model)):
            stack.enter_context(swapped(layer, "call", partial(recorded, layer, layer.call)))
        call_model(model, tf.nest.map_structure(noise, stored), training=False)
    return seen


def _learns(layer: keras.Layer) -> bool:
    """Whether the layer is a single one whose weights are more than the data's statistics."""
    is_single = isinstance(layer, keras.layers.RNN) or not children(layer)
    return is_single and bool(layer.weights) and not isinstance(layer, keras.layers.Normalization)

"""Faster forms of stock layers, which compute the same results in another order."""

import math
import re
import string
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import keras
import tensorflow as tf
from keras.layers import Conv2D, MaxPooling2D

from gacli.accumulation.layers.convolutions import FastConvolutions
from gacli.accumulation.patches import PassState, Patch
from gacli.compat import onednn
from gacli.compat.layers import all_layers
from gacli.compat.variables import swapped

# The patches of an image are copied out, which pays while they are no larger than a typical output.
MOST_PATCH_VALUES = 32


def fast_layers(model: keras.Model, accelerator: str, jit: bool = False) -> list[Patch]:
    """The patches that suit this device, with or without XLA."""
    if accelerator != "cpu":
        return [FlatProducts()]
    return [FlatProducts(), ThinConvolutions(model) if jit else FastConvolutions(model)]


class FlatProducts:
    """Multiplies a batch of sequences by a kernel as one matrix, with a row for each token.

    TensorFlow would broadcast the kernel, make its gradient once for each example, and then add
    those up. XLA on a CPU is also several times slower at a product that contracts two axes.
    Attention's two einsums become batched products, which transpose nothing of length × length.
    """

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        # `Dense` and `EinsumDense`, and so attention and adapters, all end in these functions.
        matmul = tf.matmul if state.training else partial(_for_inference, tf.matmul)
        with (
            swapped(tf, "matmul", partial(_matmul, matmul)),
            swapped(tf, "tensordot", partial(_tensordot, tf.tensordot)),
            swapped(tf, "einsum", partial(_einsum, tf.einsum)),
            swapped(tf.nn, "gelu", partial(_gelu, tf.nn.gelu)),
        ):
            yield


@dataclass(frozen=True)
class ThinConvolutions:
    """Runs convolutions over few channels, and max pooling, in forms that suit XLA on a CPU.

    TensorFlow's kernels for both are slow there, and XLA's are slower. Written as slices, a matrix
    product and maxima, they fuse with the bias and the activation.
    """

    model: keras.Model

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        layers = all_layers(self.model)
        with ExitStack() as stack:
            for layer in filter(is_thin, layers):
                stack.enter_context(swapped(layer, "convolution_op", partial(_convolve, layer)))
            for layer in filter(_has_tiles, layers):
                stack.enter_context(swapped(layer, "call", partial(_pool, layer)))
            yield


def _matmul(stock: Callable, a: Any, b: Any, *flags: Any, **options: Any) -> tf.Tensor:
    keeps_rows = not (flags or options.get("transpose_a") or options.get("adjoint_a"))
    if not (keeps_rows and _is_dense(a, b) and a.shape.rank > 2 and b.shape.rank == 2):
        return stock(a, b, *flags, **options)
    *leading, width = _sizes(a)
    rows = stock(tf.reshape(a, (-1, width)), b, **options)
    return tf.reshape(rows, (*leading, rows.shape[1]))


def _tensordot(stock: Callable, a: Any, b: Any, axes: Any, **options: Any) -> tf.Tensor:
    """Where a length is open, the stock form takes a dozen operations to work out its shapes."""
    is_product = isinstance(axes, list) and axes == [[-1], [0]] and _is_dense(a, b)
    if is_product and a.shape.rank > 2 and b.shape.rank == 2:
        return tf.matmul(a, b)
    return stock(a, b, axes, **options)


def _for_inference(stock: Callable, a: Any, b: Any, *flags: Any, **options: Any) -> tf.Tensor:
    """A training pass keeps the stock operation, which the planner and the stages know."""
    given = {name: value for name, value in options.items() if value is not None}
    is_plain = _is_dense(a, b) or (isinstance(a, tf.Tensor) and isinstance(b, tf.Tensor))
    if flags or given.keys() - {"transpose_a", "transpose_b"} or not is_plain:
        return stock(a, b, *flags, **options)
    return onednn.product(a, tf.convert_to_tensor(b), **given)


def _einsum(stock: Callable, equation: str, *operands: Any, **options: Any) -> tf.Tensor:
    """Rewrites an equation such as `abc,cde->abde`: a's last axes against b's first."""
    attention = _ATTENTION.get(_in_first_letters(equation))
    if attention and all(isinstance(one, tf.Tensor) for one in operands):
        return attention(*operands)
    match = re.fullmatch(r"((?:\.\.\.)?\w*)(\w+),\2(\w+)->\1\3", equation)
    if not (match and _is_dense(*operands)):
        return stock(equation, *operands, **options)
    (a, b), summed = operands, len(match[2])
    letters = "".join(match.groups()).lstrip(".")
    if len(set(letters)) < len(letters) or a.shape[-summed:] != b.shape[:summed]:
        return stock(equation, *operands, **options)  # It takes a diagonal, or broadcasts.
    width = math.prod(b.shape[:summed])
    rows = tf.matmul(tf.reshape(a, (-1, width)), tf.reshape(b, (width, -1)))
    return tf.reshape(rows, (*_sizes(a)[:-summed], *b.shape[summed:]))


def _gelu(stock: Callable, x: tf.Tensor, approximate: bool = False, **options: Any) -> tf.Tensor:
    """The stock form negates its inputs in a pass of its own, which is the slowest of five."""
    if approximate:
        return stock(x, approximate, **options)
    return x * (0.5 * tf.math.erfc(x * -math.sqrt(0.5)))


def _attention_scores(queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    return tf.matmul(_swap_heads(queries), _swap_heads(keys), transpose_b=True)


def _attended_values(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return _swap_heads(tf.matmul(weights, _swap_heads(values)))


def _grouped_scores(queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """Each key head has a group of query heads, which become further rows of its product."""
    rows, tokens, heads, group, size = _sizes(queries)
    by_head = tf.reshape(_swap_heads(queries), (rows, heads, tokens * group, size))
    scores = tf.matmul(by_head, _swap_heads(keys), transpose_b=True)
    return tf.reshape(scores, (rows, heads, tokens, group, _sizes(keys)[1]))


def _grouped_values(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    rows, heads, tokens, group, keys = _sizes(weights)
    mixed = tf.matmul(tf.reshape(weights, (rows, heads, tokens * group, keys)), _swap_heads(values))
    return _swap_heads(tf.reshape(mixed, (rows, heads, tokens, group, values.shape[-1])))


def _swap_heads(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, (0, 2, 1, *range(3, tensor.shape.rank)))


_ATTENTION: dict[str, Callable] = {
    "abcd,aecd->acbe": _attention_scores,
    "abcd,aecd->aceb": lambda keys, queries: _attention_scores(queries, keys),
    "abcd,adbe->acbe": _attended_values,
    "abcde,afce->acbdf": _grouped_scores,
    "abcde,aebf->acbdf": _grouped_values,
}


def _in_first_letters(equation: str) -> str:
    """Rename an equation's axes in order of appearance: `ij,jk->ik` becomes `ab,bc->ac`."""
    letters = dict.fromkeys(filter(str.isalpha, equation))
    return equation.translate(dict(zip(map(ord, letters), string.ascii_letters, strict=False)))


def _is_dense(inputs: Any, kernel: Any) -> bool:
    return (
        isinstance(inputs, tf.Tensor)
        and isinstance(kernel, tf.Tensor | tf.Variable | keras.Variable)
        and bool(inputs.shape.rank)
        and bool(kernel.shape.num_elements())
    )


def _sizes(tensor: tf.Tensor) -> list[Any]:
    """The tensor's sizes, static where they are known, so that a reshape keeps them."""
    return [tf.shape(tensor)[axis] if n is None else n for axis, n in enumerate(tensor.shape)]


def is_thin(layer: keras.Layer) -> bool:
    """Whether the layer is a plain convolution such as 3 × 3 over a grey or colour image."""
    return (
        type(layer) is Conv2D
        and layer.built
        and layer.data_format == "channels_last"
        and (layer.groups, *layer.strides, *layer.dilation_rate) == (1, 1, 1, 1, 1)
        and math.prod(layer.kernel.shape[:-1]) <= MOST_PATCH_VALUES
    )


def _has_tiles(layer: keras.Layer) -> bool:
    return (
        type(layer) is MaxPooling2D
        and (layer.data_format, layer.padding) == ("channels_last", "valid")
        and layer.strides == layer.pool_size
    )


def _convolve(layer: Conv2D, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    if not images.shape[1:].is_fully_defined():
        return Conv2D.convolution_op(layer, images, kernel)
    if layer.padding == "same":
        margins = [((size - 1) // 2, size // 2) for size in layer.kernel_size]
        images = tf.pad(images, [(0, 0), *margins, (0, 0)])
    rows, columns = layer.kernel_size
    height, width = images.shape[1] - rows + 1, images.shape[2] - columns + 1
    shifted = [
        images[:, top : top + height, left : left + width]
        for top in range(rows)
        for left in range(columns)
    ]
    kernel = tf.reshape(kernel, (-1, layer.filters))
    patches = tf.reshape(tf.concat(shifted, axis=-1), (-1, kernel.shape[0]))
    return tf.reshape(tf.matmul(patches, kernel), (-1, height, width, layer.filters))


def _pool(layer: MaxPooling2D, inputs: tf.Tensor) -> tf.Tensor:
    if not inputs.shape[1:].is_fully_defined():
        return MaxPooling2D.call(layer, inputs)
    rows, columns = layer.pool_size
    height, width, channels = inputs.shape[1] // rows, inputs.shape[2] // columns, inputs.shape[3]

    def largest(values: tf.Tensor, count: int, stride: int) -> tf.Tensor:
        # As in the stock layer, the first of equal values gets the whole gradient.
        return reduce(tf.maximum, tf.unstack(tf.reshape(values, (-1, count, stride)), axis=1))

    across = largest(inputs[:, : height * rows, : width * columns], columns, channels)
    return tf.reshape(largest(across, rows, width * channels), (-1, height, width, channels))

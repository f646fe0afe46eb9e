"""How the logits follow from the hidden states, so that they can be formed for a few tokens.

A model's declared head gives the formula. For any other model it is read from the traced graph.
The model is called as it is. If nothing then uses its whole logits, TensorFlow never computes them.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Self

import keras
import tensorflow as tf

from gacli.compat import onednn
from gacli.compat.layers import all_layers, replace_method
from gacli.compat.variables import is_watched
from gacli.stored.head import HeadPart, stored_product
from gacli.structure import declared_structure

Formula = Callable[[Sequence[tf.Tensor]], tf.Tensor]

_ELEMENTWISE = {
    "AddV2": tf.add,
    "BiasAdd": tf.add,
    "Sub": tf.subtract,
    "Mul": tf.multiply,
    "RealDiv": tf.realdiv,
    "Tanh": tf.tanh,
    "Identity": tf.identity,
}
# The attributes that say whether each operand is transposed.
_PRODUCTS = {
    **dict.fromkeys(("MatMul", onednn.MATMUL), ("transpose_a", "transpose_b")),
    "BatchMatMulV2": ("adj_x", "adj_y"),
}


class _NotLinear(Exception):
    pass


@dataclass
class Projection:
    """Matrix products, and any bias, scale, soft cap or sum after them. Each token is separate."""

    inputs: list[tf.Tensor] = field(default_factory=list)
    widths: dict[int, int] = field(default_factory=dict)
    """The width of each input that holds hidden states. The other inputs are the head's weights."""
    vocabulary_axes: dict[int, int] = field(default_factory=dict)
    """For each weight that has an entry for every token of the vocabulary, the axis of those."""
    stored: dict[int, list[HeadPart]] = field(default_factory=dict)
    """The parts of a head that is in a file. Its input is only a stand-in, of the right type."""
    logits: Formula = field(init=False)
    """Takes `inputs`, with any choice of rows from the hidden states."""

    @classmethod
    def behind(cls, logits: tf.Tensor) -> Self | None:
        """Search the graph. It gives None for eager logits, or ones made in some other way."""
        if not tf.is_symbolic_tensor(logits):
            return None
        projection = cls()
        try:
            projection.logits = projection._formula(logits)
        except _NotLinear:
            return None
        projection._reshape_states(0, tf.reshape, [-1])
        return projection

    def _formula(self, tensor: tf.Tensor) -> Formula:
        """The hidden states that this adds to `inputs` get the leading axes of `tensor`."""
        operation = onednn.product_behind(tensor)
        operands, first = operation.inputs, len(self.inputs)
        if product := stored_product(tensor):
            self.stored[first + 1] = product.parts
            states = product.states
            return self._factors(states, tf.zeros((), states.dtype), True, states.shape[-1])
        if operation.type in _PRODUCTS:
            flips_rows, flips_kernel = map(operation.get_attr, _PRODUCTS[operation.type])
            return self._product(operands[0], operands[1], flips_rows, flips_kernel)
        if operation.type == "Einsum" and len(operands) == 2:
            rows, kernel, out = re.split(",|->", operation.get_attr("equation").decode())
            if rows[:-1] == out[:-1] and kernel in (rows[-1] + out[-1], out[-1] + rows[-1]):
                return self._product(operands[0], operands[1], False, kernel[0] == out[-1])
        if operation.type == "Reshape" and operands[0].shape[-1:] == tensor.shape[-1:]:
            formula = self._formula(operands[0])
            self._reshape_states(first, tf.reshape, tf.cast(operands[1][:-1], tf.int32))
            return formula
        functions = _ELEMENTWISE | {"Cast": partial(tf.cast, dtype=tensor.dtype)}
        if not (function := functions.get(operation.type)):
            raise _NotLinear
        parts = [self._operand(operand, tensor) for operand in operands]
        # One product may be broadcast over the tokens of another.
        leading = [tf.shape(self.inputs[index])[:-1] for index in self.widths if index >= first]
        if len(leading) > 1:
            self._reshape_states(
                first, tf.broadcast_to, reduce(tf.broadcast_dynamic_shape, leading)
            )
        return lambda inputs: function(*(part(inputs) for part in parts))

    def _operand(self, operand: tf.Tensor, result: tf.Tensor) -> Formula:
        if operand.shape.rank in (0, 1):
            if operand.shape.rank and operand.shape == result.shape[-1:]:
                self.vocabulary_axes[len(self.inputs)] = 0
            return self._input(operand)
        if operand.shape[-1:] != result.shape[-1:]:
            raise _NotLinear
        return self._formula(operand)

    def _product(
        self, rows: tf.Tensor, kernel: tf.Tensor, flips_rows: bool, flips_kernel: bool
    ) -> Formula:
        if flips_rows or kernel.shape.rank != 2 or not kernel.shape.is_fully_defined():
            raise _NotLinear
        # A tied head transposes the embeddings, which would copy them for every micro-batch.
        if kernel.op.type == "Transpose" and _is_swap(kernel.op.inputs[1]):
            kernel, flips_kernel = kernel.op.inputs[0], not flips_kernel
        self.vocabulary_axes[len(self.inputs) + 1] = 0 if flips_kernel else 1
        return self._factors(rows, kernel, flips_kernel, kernel.shape[int(flips_kernel)])

    def _factors(
        self, rows: tf.Tensor, kernel: tf.Tensor, flips_kernel: bool, width: int
    ) -> Formula:
        self.widths[len(self.inputs)] = width
        left, right = self._input(rows), self._input(kernel)
        return lambda inputs: _matmul(left(inputs), right(inputs), flips_kernel)

    def _input(self, tensor: tf.Tensor) -> Formula:
        index = len(self.inputs)
        self.inputs.append(tensor)
        return lambda inputs: inputs[index]

    def _reshape_states(self, first: int, reshape: Callable, leading: Any) -> None:
        for index, width in self.widths.items():
            if index >= first:
                self.inputs[index] = reshape(self.inputs[index], tf.concat([leading, [width]], 0))


class DeclaredHead:
    """Notes the hidden states that reach a model's declared head, while a pass is traced."""

    def __init__(self, layer: keras.Layer) -> None:
        self._layer, self._is_tied = layer, isinstance(layer, keras.layers.Embedding)
        self._last: tuple[tf.Tensor, list[tf.Tensor]] | None = None
        replace_method(layer, "call", self._call)

    @classmethod
    def of(cls, model: keras.Model) -> Self | None:
        """None unless the head is one product and a bias. An adapter on it adds to that."""
        structures = filter(None, map(declared_structure, all_layers(model)))
        head = next((one.head for one in structures if one.head is not None), None)
        if head is None or "call" in vars(head) or head.quantization_mode:
            return None
        if type(head) is keras.layers.Dense:
            is_plain = head.activation is keras.activations.linear
        else:
            is_tied = type(head) is keras.layers.ReversibleEmbedding and head.tie_weights
            is_plain = is_tied and head.reverse_dtype is None and head.logit_soft_cap is None
        return cls(head) if is_plain else None

    def projection(self, logits: tf.Tensor) -> Projection | None:
        """None unless `logits` are the very tensor that the head last returned."""
        last, self._last = self._last, None
        if last is None or last[0] is not logits:
            return None
        states, kernel, *bias = last[1]
        width = states.shape[-1]
        projection = Projection([tf.reshape(states, [-1, width]), kernel, *bias], {0: width})
        projection.logits = lambda inputs: sum(
            inputs[2:], _matmul(inputs[0], inputs[1], self._is_tied)
        )
        return projection

    def _call(self, call: Callable, inputs: Any, **options: Any) -> Any:
        outputs, layer = call(inputs, **options), self._layer
        if tf.is_symbolic_tensor(outputs) and (options.get("reverse") or not self._is_tied):
            weights = [layer.embeddings] if self._is_tied else [layer.kernel, layer.bias]
            read = [tf.convert_to_tensor(one) for one in weights if one is not None]
            self._last = outputs, [inputs, *read]
        return outputs


def _matmul(rows: tf.Tensor, kernel: tf.Tensor, flips_kernel: bool) -> tf.Tensor:
    """TensorFlow's own CPU kernel takes twice as long as oneDNN's for so large a factor."""
    if not onednn.takes_products():
        return tf.matmul(rows, kernel, transpose_b=flips_kernel)

    is_frozen = not is_watched(kernel)

    @tf.custom_gradient
    def forward(rows: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
            factors = (upstream, rows) if flips_kernel else (rows, upstream)
            of_kernel = None if is_frozen else onednn.product(*factors, transpose_a=True)
            return onednn.product(upstream, kernel, transpose_b=not flips_kernel), of_kernel

        return onednn.product(rows, kernel, transpose_b=flips_kernel), backward

    return forward(rows, kernel)


def _is_swap(permutation: tf.Tensor) -> bool:
    axes = tf.get_static_value(permutation)
    return axes is not None and list(axes) == [1, 0]

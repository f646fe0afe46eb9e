"""A function and its gradient as two graph functions, with as little as possible between them.

TensorFlow's own gradient of a function keeps every tensor that any input's gradient would read,
if only for its shape. For a decoder's block under LoRA that is several times as much.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import tensorflow as tf

from gacli.compat.function_names import portable
from gacli.compat.graphs import READS_SHAPE, copy_operations
from gacli.compat.programs import compiles_parts, function_options

# These take next to no time beside a product, so the backward pass repeats them. Where a length is
# open, Keras transposes the input of each product, and an adapter would keep a copy of its own.
_CHEAP = {"Mul", "AddV2", "Sigmoid", "Cast", "Reshape", "Transpose", "Identity", "IdentityN"}


class TracedGradient:
    """`function` maps tensors to one tensor, and has no variable.

    It is traced once, for any device. Only the inputs that `differentiated` lists get a gradient.
    """

    def __init__(
        self,
        function: Callable[[list[tf.Tensor]], tf.Tensor],
        specs: list[tf.TensorSpec],
        differentiated: list[int],
    ) -> None:
        self._differentiated, compiles = differentiated, compiles_parts()
        traced: list[Any] = []

        def both(*inputs: tf.Tensor) -> None:
            watched = [inputs[index] for index in differentiated]
            with tf.GradientTape() as tape:
                tape.watch(watched)
                output = function(list(inputs))
            upstream = tf.compat.v1.placeholder(output.dtype, output.shape)
            gradients = tape.gradient(output, watched, upstream, "zero") if watched else []
            # A table's gradient comes as rows with their indices, which is not one tensor.
            gradients = list(map(tf.convert_to_tensor, gradients))
            traced.extend((list(inputs), output, upstream, gradients))

        # This is never run, but its layers have to know whether XLA will compile them.
        whole = tf.function(both, autograph=False, jit_compile=compiles or None)
        self._whole = whole.get_concrete_function(*specs)
        inputs, output, upstream, gradients = traced
        saved = {one.name: one for one in _saved_tensors(inputs, output, gradients)}
        # XLA would copy an input that is also an output, and most inputs are weights.
        self._reused = [index for index, one in enumerate(inputs) if one.name in saved]
        reused = [saved.pop(inputs[index].name) for index in self._reused]
        self._forward = _function_between(inputs, [output, *saved.values()], compiles)
        starts = [upstream, *reused, *saved.values()]
        self._backward = _function_between(starts, gradients, compiles)
        self._output_alone = cache(lambda: _function_between(inputs, [output], compiles))

    def __call__(self, inputs: list[tf.Tensor], saves: bool = True) -> tf.Tensor:
        """Unless it `saves`, the forward pass runs again if a gradient is asked for after all."""
        output, *saved = (self._forward if saves else self._output_alone())(*inputs)
        reused = [inputs[index] for index in self._reused]

        def backward(upstream: tf.Tensor) -> list[tf.Tensor | None]:
            computed = saved if saves else self._forward(*inputs)[1:]
            return [None, *self._backward(tf.convert_to_tensor(upstream), *reused, *computed)]

        # Without the output among its arguments, this would search all of the graph before it.
        @tf.custom_gradient
        def attach(*_: tf.Tensor) -> tuple[tf.Tensor, Callable]:
            return tf.stop_gradient(output), backward

        differentiated = [inputs[index] for index in self._differentiated]
        return attach(output, *differentiated) if differentiated else output


def _function_between(starts: list[tf.Tensor], ends: list[tf.Tensor], compiles: bool) -> Callable:
    """A copy of the operations that compute `ends` from `starts`."""
    names = [tensor.name for tensor in starts]
    needed = {tensor.op for tensor in _walk(ends, stop_at=names) if tensor.name not in names}

    def copied(*values: tf.Tensor) -> list[tf.Tensor]:
        copies, graph = dict(zip(names, values, strict=True)), starts[0].graph
        copy_operations(
            filter(needed.__contains__, graph.get_operations()), copies, starts[0].device
        )
        return [copies[tensor.name] for tensor in ends]

    specs = (tf.TensorSpec(one.shape, one.dtype) for one in starts)
    function = tf.function(copied, **function_options(compiles))
    return portable(function.get_concrete_function(*specs), with_onednn=not compiles).call_flat


def _saved_tensors(
    inputs: list[tf.Tensor], output: tf.Tensor, gradients: list[tf.Tensor]
) -> list[tf.Tensor]:
    """What the backward pass takes from the forward pass."""
    before_output = {tensor.name for tensor in _walk([output], stop_at=())}
    # Constants are left out, so that each pass has its own and can fold them.
    forward = {tensor.name: tensor for tensor in inputs}
    for operation in output.graph.get_operations():
        names = [tensor.name for tensor in operation.inputs]
        is_needed = any(tensor.name in before_output for tensor in operation.outputs)
        if (is_needed or operation.type in READS_SHAPE) and any(one in forward for one in names):
            forward |= {tensor.name: tensor for tensor in operation.outputs}

    read = {tensor.name for tensor in _walk(gradients, stop_at=forward)}
    saved, available = {tensor.name for tensor in inputs}, set[str]()
    for name, tensor in forward.items():
        sources = [one.name for one in tensor.op.inputs if one.name in forward]
        if tensor.op.type in _CHEAP and all(one in saved or one in available for one in sources):
            available.add(name)
        elif name in read or tensor.dtype == tf.int32:
            saved.add(name)
    return [tensor for tensor in _walk(gradients, stop_at=saved) if tensor.name in saved]


def _walk(ends: Sequence[tf.Tensor], stop_at: Collection[str]) -> list[tf.Tensor]:
    """`ends` and all that they are computed from, as far back as the names in `stop_at`."""
    seen: dict[str, tf.Tensor] = {}
    waiting = list(ends)
    while waiting:
        if (tensor := waiting.pop()).name not in seen:
            seen[tensor.name] = tensor
            waiting += [] if tensor.name in stop_at else tensor.op.inputs
    return list(seen.values())

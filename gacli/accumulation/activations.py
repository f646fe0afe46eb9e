"""Estimates the memory of a training pass from the traced forward graph.

It adds up the tensors that the backward pass will read, and allows for a few temporary ones.
Tensors whose size depends on the data, but for the experts', and those inside a loop, are missed.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.objective import summary_of
from gacli.accumulation.trimming import Trim
from gacli.compat.graphs import READS_SHAPE
from gacli.compat.layers import all_layers
from gacli.compat.variables import as_single_device, is_watched
from gacli.structure import declared_structure

# An operation's input, its output's gradient and its input's gradient, each at most the largest.
# XLA writes the last over one of the others.
_TEMPORARIES, _FUSED_TEMPORARIES = 3, 2
# These share their first input's memory, or are seldom kept beside it.
_VIEWS = {"Reshape", "Identity", "ExpandDims", "Squeeze", "StopGradient", "Transpose"}
# What the gradient of each kind of operation reads. Any other reads its inputs and outputs.
_READS_NOTHING = _VIEWS | {
    *("AddV2", "AddN", "Sub", "Neg", "BiasAdd", "Cast", "Sum", "Mean", "SelectV2"),
    *("ConcatV2", "Split", "SplitV", "Pack", "Unpack", "Pad", "Slice", "StridedSlice", "Tile"),
    *("BroadcastTo", "GatherV2", "ResourceGather"),
}
_READS_OUTPUT = {"Softmax", "LogSoftmax", "Tanh", "Sigmoid", "Relu", "Exp", "Sqrt", "Rsqrt"}
_PRODUCTS = {"MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_READS_OTHER_FACTOR = _PRODUCTS | {"Mul"}
# XLA repeats these inside the kernels that use their results, and so need not store those.
_FUSED = {
    *("AddV2", "Sub", "Mul", "Neg", "RealDiv", "BiasAdd", "Cast", "SelectV2", "Square", "Relu"),
    *("SquaredDifference", "Maximum", "Minimum", "Greater", "GreaterEqual", "Less", "BroadcastTo"),
}


class Activations(NamedTuple):
    kept: int
    """The bytes that wait from the forward pass to the backward pass."""
    working: int
    """The most that are needed beside them: one recomputed block's, and temporaries."""


def activation_bytes(
    forward: Forward, data_spec: tuple, lengths: tuple[int, int] | None = None, fused: bool = False
) -> Activations:
    """For a batch of `data_spec`, whose size is known, with whatever `forward` recomputes.

    `lengths` is the texts' length in `data_spec`, and the one that they will be trimmed to.
    `fused` says that XLA will compile the pass for a GPU.
    """
    found: list[Activations] = []

    @tf.function(autograph=False)
    def trace(data: tuple, positions: tf.Tensor) -> None:
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        trim = Trim(tf.constant(lengths[0]), lengths[0], longest=lengths[1]) if lengths else None
        batch = MicroBatch(x, y, weight, tf.zeros((), tf.int64), positions, trim=trim)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([one.value for one in forward.weights])
            summary = summary_of(forward(batch, training=True).terms, batch)
            sizes = _Sizes(tf.nest.flatten((data, positions)), forward.variables, lengths)
            sizes.expert_rows = _expert_rows(forward.model, x)
            found.append(_peak(tf.nest.flatten(summary), sizes, fused))

    rows = tf.nest.flatten(data_spec)[0].shape[0]
    with as_single_device(forward.variables):
        trace.get_concrete_function(data_spec, tf.TensorSpec([rows], tf.int32))
    return found[0]


class _Sizes:
    """Adds up the bytes of tensors that grow with the batch. A tensor and its views count once."""

    def __init__(
        self,
        data: list[tf.Tensor],
        variables: list[keras.Variable],
        lengths: tuple[int, int] | None,
    ) -> None:
        self._lengths = lengths
        self.expert_rows = 0
        """The tokens that an expert gets on average. The trace leaves their number open."""
        self._weight_shapes = {tuple(variable.shape) for variable in variables}
        self._from_data = {tensor.op for tensor in data}
        for operation in data[0].graph.get_operations():
            is_apart = operation.type in READS_SHAPE or _reads_weight(operation)
            if not is_apart and self._from_data & _sources(operation):
                self._from_data.add(operation)

    def __call__(self, tensors: Iterable[tf.Tensor]) -> int:
        distinct = {id(tensor): tensor for tensor in map(_underlying, tensors)}.values()
        return sum(self._bytes(tensor) for tensor in distinct if tensor.op in self._from_data)

    def _bytes(self, tensor: tf.Tensor) -> int:
        shape = tensor.shape
        if shape.rank == 2 and shape[0] is None:
            shape = tf.TensorShape([self.expert_rows, shape[1]])
        if not shape.is_fully_defined() or not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
            return 0
        # A function or a loop may return the weights that it was given.
        passes_on = _is_call(tensor.op) or tensor.op.type.endswith("While")
        if passes_on and tuple(shape) in self._weight_shapes:
            return 0
        size = shape.num_elements() * tensor.dtype.size
        if self._lengths is None:
            return size
        padded, trimmed = self._lengths
        is_attention = shape.rank > 3 and shape.as_list().count(padded) == 2
        return int(size * (trimmed / padded) ** (2 if is_attention else 1))


def _expert_rows(model: keras.Model, inputs: Any) -> int:
    structures = filter(None, map(declared_structure, all_layers(model)))
    if not (routes := next((one.routes for one in structures if one.routes), None)):
        return 0
    tokens = max(one.shape.num_elements() for one in tf.nest.flatten(inputs))
    return -(-tokens * routes.experts_per_token // routes.experts)


def _peak(results: list[tf.Tensor], sizes: _Sizes, fused: bool) -> Activations:
    """Call it while the tape is active."""
    operations = results[0].graph.get_operations()
    used = {tensor.op for tensor in results}
    differentiated = set(used)
    for operation in reversed(operations):
        if operation in used:
            used |= _sources(operation)
        if operation in differentiated and not _stops_gradient(operation):
            differentiated |= _sources(operation)

    # A recomputed block has its gradient stopped, and ends in the `IdentityN` of a custom one.
    kept: list[tf.Tensor] = []
    blocks: list[list[tf.Tensor]] = [[]]
    for operation in filter(used.__contains__, operations):
        (kept if operation in differentiated else blocks[-1]).extend(_read_by_gradient(operation))
        if operation.type == "IdentityN" and operation in differentiated:
            blocks.append([])
    if fused:
        kept, *blocks = map(_stored_by_xla, (kept, *blocks))
    largest = max(sizes([tensor]) for operation in used for tensor in operation.outputs)
    temporaries = largest * (_FUSED_TEMPORARIES if fused else _TEMPORARIES)
    return Activations(sizes(kept), max(map(sizes, blocks)) + temporaries)


def _stored_by_xla(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Put its sources in the place of each tensor that XLA would compute again from them."""
    stored, seen, waiting = [], set(), list(tensors)
    while waiting:
        if id(tensor := _underlying(waiting.pop())) not in seen:
            seen.add(id(tensor))
            if tensor.op.type in _FUSED and not _must_be_stored(tensor):
                waiting += tensor.op.inputs
            else:
                stored.append(tensor)
    return stored


def _must_be_stored(tensor: tf.Tensor) -> bool:
    """Whether it goes to a library's product, to a function, or out of a recomputed block."""
    return any(
        user.type in (*_PRODUCTS, "StopGradient")
        or _is_call(user)
        or (user.type in _VIEWS and _must_be_stored(user.outputs[0]))
        for user in tensor.consumers()
    )


def _read_by_gradient(operation: tf.Operation) -> list[tf.Tensor]:
    inputs = list(operation.inputs)
    if operation.type in _READS_NOTHING or not any(map(is_watched, inputs)):
        return []
    if operation.type in _READS_OTHER_FACTOR:
        return [one for one, other in zip(inputs, inputs[::-1], strict=True) if is_watched(other)]
    return [*operation.outputs, *([] if operation.type in _READS_OUTPUT else inputs)]


def _stops_gradient(operation: tf.Operation) -> bool:
    """A shared block's call has a custom gradient too, but that reads what the call returned."""
    return operation.type == "StopGradient" and not _is_call(operation.inputs[0].op)


def _reads_weight(operation: tf.Operation) -> bool:
    """A weight that is still in its file takes a scalar of the data, only to be read no sooner."""
    is_python = operation.type == "PyFuncStateless"
    return is_python and all(one.shape.rank == 0 for one in operation.inputs)


def _is_call(operation: tf.Operation) -> bool:
    return operation.type.endswith("PartitionedCall")


def _sources(operation: tf.Operation) -> set[tf.Operation]:
    return {tensor.op for tensor in operation.inputs}


def _underlying(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _VIEWS or tensor.op.type == "IdentityN":
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor

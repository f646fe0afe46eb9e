"""oneDNN's float32 kernels for a CPU, called by their private names.

TensorFlow turns oneDNN on for all operations or for none, and for none on a CPU without AVX-512.
Its convolutions and batched products are still twice as fast there as TensorFlow's own. Where a
build lacks them, or `TF_ENABLE_ONEDNN_OPTS=0` forbids them, these functions run the public
operations. So they do for the shapes that oneDNN leaves to its reference code, which is a hundred
times slower.
"""

import os
import platform
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import matmul as stock_matmul  # `FlatProducts` replaces `tf.matmul`.
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.framework import kernels, op_def_library

from gacli.compat.runtime import runs_on_cpu, uses_onednn
from gacli.compat.variables import inside_xla, unrecorded

_CONV = "_MklNativeConv2D"
_KERNEL_GRADIENT = "_MklNativeConv2DBackpropFilter"
MATMUL, _BATCH_MATMUL = "_MklMatMul", "_MklBatchMatMulV2"
_PRODUCTS = {"MatMul": MATMUL, "BatchMatMulV2": _BATCH_MATMUL}
_LABEL = "MklNameChangeOp"
_SAME_SIZE = {
    "strides": [1] * 4,
    "dilations": [1] * 4,
    "padding": "SAME",
    "explicit_paddings": [],
    "data_format": "NHWC",
    "use_cudnn_on_gpu": True,
}


@cache
def has_onednn() -> bool:
    is_forbidden = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    # On Arm these names lead to another library, which has only forward kernels.
    if is_forbidden or platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    names = (_CONV, _KERNEL_GRADIENT, *_PRODUCTS.values())
    return all(kernels.get_registered_kernels_for_op(name).kernel for name in names)


def takes_products() -> bool:
    """Whether what is being traced runs on a CPU, outside XLA, and can use these kernels."""
    return runs_on_cpu() and has_onednn() and not inside_xla()


def move_products(definition: FunctionDef) -> None:
    """Give a function's matrix products to oneDNN, unless TensorFlow will do so by itself."""
    for node in () if uses_onednn() else definition.node_def:
        if node.op in _PRODUCTS and node.attr["T"].type == tf.float32.as_datatype_enum:
            node.op = _PRODUCTS[node.op]
            node.attr["_kernel"].s = _LABEL.encode()


def product(
    a: tf.Tensor, b: tf.Tensor, transpose_a: bool = False, transpose_b: bool = False
) -> tf.Tensor:
    """`tf.matmul` of two matrices, or of two batches of them."""
    stock = partial(stock_matmul, transpose_a=transpose_a, transpose_b=transpose_b)
    is_private = takes_products() and not (uses_onednn() or tf.executing_eagerly())
    if not (is_private and a.dtype == b.dtype == tf.float32):
        return stock(a, b)

    def forward(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        if a.shape.rank == b.shape.rank == 2:
            return _private(MATMUL, a=a, b=b, grad_a=False, grad_b=False, **stock.keywords)
        flags = {"adj_x": transpose_a, "adj_y": transpose_b}
        return _private(_BATCH_MATMUL, x=a, y=b, grad_x=False, grad_y=False, **flags)

    def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            unused = stock(a, b)
        return tape.gradient(unused, [a, b], upstream)

    return _with_gradient(forward, backward, a, b)


def product_behind(tensor: tf.Tensor) -> tf.Operation:
    """The operation that made a tensor, looking through the gradient that `product` attaches."""
    operation = tensor.op
    is_own = operation.type == "IdentityN" and operation.inputs[0].op.type == MATMUL
    return operation.inputs[0].op if is_own and not tensor.value_index else operation


def convolved(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolve by a kernel of odd sides at a stride of 1, and keep the size."""
    if not has_onednn():
        return tf.raw_ops.Conv2D(input=images, filter=kernel, **_SAME_SIZE)

    def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        of_kernel = kernel_gradient(images, upstream, kernel.shape[:2])
        return convolved(upstream, reversed_kernel(kernel)), of_kernel

    def forward(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        arguments = {"input": images, "filter": kernel, **_SAME_SIZE}
        return tf.cond(
            tf.shape(images)[0] > 1,
            lambda: _private(_CONV, is_filter_const=False, **arguments),
            lambda: tf.raw_ops.Conv2D(**arguments),
        )

    return _with_gradient(forward, backward, images, kernel)


def kernel_gradient(images: tf.Tensor, upstream: tf.Tensor, size: tuple[int, ...]) -> tf.Tensor:
    """The gradient of `convolved` for a kernel of this height and width."""
    settings = {"filter_sizes": [*size, images.shape[-1], upstream.shape[-1]], **_SAME_SIZE}
    if not has_onednn() or min(images.shape[1:3]) < max(size):
        return tf.raw_ops.Conv2DBackpropFilter(input=images, out_backprop=upstream, **settings)

    def backward(kernel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return convolved(upstream, reversed_kernel(kernel)), convolved(images, kernel)

    def forward(images: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        return _private(_KERNEL_GRADIENT, input=images, out_backprop=upstream, **settings)

    return _with_gradient(forward, backward, images, upstream)


def mixed(matrix: np.ndarray, rows: tf.Tensor) -> tf.Tensor:
    """Multiply a small constant matrix by a few long rows."""
    return _with_gradient(partial(product, tf.constant(matrix)), partial(mixed, matrix.T), rows)


def reversed_kernel(kernel: tf.Tensor) -> tf.Tensor:
    """The kernel that carries a gradient back from a convolution's outputs to its inputs."""
    return tf.linalg.matrix_transpose(tf.reverse(kernel, list(range(kernel.shape.rank - 2))))


def _private(operation: str, **arguments: Any) -> tf.Tensor:
    """Add the operation to the graph that is being traced."""
    with tf.compat.v1.get_default_graph()._kernel_label_map({operation: _LABEL}):
        return op_def_library.apply_op(operation, name=operation.lstrip("_"), **arguments)


def _with_gradient(forward: Callable, backward: Callable, *inputs: tf.Tensor) -> tf.Tensor:
    """A tape would not see a private operation by itself."""

    @tf.custom_gradient
    def call(*tensors: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        with unrecorded():
            result = forward(*tensors)
        return result, lambda upstream: backward(tf.ensure_shape(upstream, result.shape))

    return call(*inputs)

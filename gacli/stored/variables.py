"""Variables whose values are in a file. Until `hold` loads one, each use of it reads the file."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from gacli.compat.deferred import allocate, is_deferred, set_initializer
from gacli.compat.variables import inside_xla, stored_value
from gacli.stored.files import StoredArray

_ATTRIBUTE = "_stored_source"


@dataclass(frozen=True)
class Source:
    """A stored array, and how a tensor of this shape and type follows from it."""

    array: StoredArray
    shape: tuple[int, ...]
    dtype: str
    is_transposed: bool = False
    offset: float = 0
    """What the tensor adds to the stored values."""
    is_rounded: bool = False
    """Whether the recipe asked for `dtype`, which otherwise holds the values exactly."""

    def read(self, after: tf.Tensor | None = None) -> tf.Tensor:
        """In a graph, the file is read only if the result is used, and after the scalar `after`."""
        array = self.array
        # TensorFlow may take an operation with no data input for a constant.
        ready = [] if after is None else [after]
        values = _from_python(lambda *_: array.read(), ready, array.dtype, array.shape)
        values = tf.cast(tf.transpose(values) if self.is_transposed else values, self.dtype)
        values = values + self.offset if self.offset else values
        return values if values.shape == self.shape else tf.reshape(values, self.shape)

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        """These rows of the stored array, in the stored type."""
        shape = ids.shape.concatenate(self.array.shape[1:])
        return _from_python(self.array.rows, [ids], self.array.dtype, shape)


def tie(variable: keras.Variable, source: Source) -> None:
    """Make a deferred variable take its value from `source`."""
    setattr(variable, _ATTRIBUTE, source)
    set_initializer(variable, lambda shape, dtype: source.read())


def source_of(variable: keras.Variable) -> Source | None:
    """Where the variable's first value is stored, whether or not it has been loaded."""
    return getattr(variable, _ATTRIBUTE, None)


def in_files(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    """Those of the variables that are not loaded."""
    return list(filter(is_deferred, variables))


def hold(variables: Iterable[keras.Variable]) -> None:
    """Load those of the variables that are not loaded. Call it in the strategy's scope."""
    for variable in in_files(variables):
        allocate(variable)


def read(sources: Sequence[Source], after: tf.Tensor) -> list[tf.Tensor]:
    """Read one after another, so that only one is ever held in both its forms."""
    values: list[tf.Tensor] = []
    after = _first_value(after) if after.shape.rank else tf.stop_gradient(after)
    for source in sources:
        with tf.control_dependencies(values[-1:]):
            values.append(source.read(after))
    return values


def read_during(sources: Sequence[Source], start: tf.Tensor, end: tf.Tensor) -> list[tf.Tensor]:
    """Read ahead, beside the work that follows `start` and gives `end`.

    A GPU gets the values meanwhile. A CPU's wait in the page cache, and so are not held twice.
    """
    if _on_gpu():
        return read(sources, start)

    def prefetch(_: Any) -> bool:
        for source in sources:
            source.array.prefetch()
        return True

    with tf.control_dependencies([_from_python(prefetch, [start], tf.bool, ())]):
        return read(sources, end)


def fetch(sources: Sequence[Source], after: tf.Tensor) -> list[tf.Tensor]:
    """The values of the sources, for the work that follows `after`.

    A program that runs in stages is cut here, and reads them once for all its micro-batches.
    """
    return getattr(tf.compat.v1.get_default_graph(), "fetch", read)(sources, after)


def read_ahead(groups: Iterable[Sequence[keras.Variable]]) -> Iterator[list[tf.Tensor]]:
    """Yield the values of each group of variables, while a thread reads those of the next."""

    def values_of(group: Sequence[keras.Variable]) -> list[tf.Tensor]:
        return list(map(stored_value, group))

    groups = list(groups)
    if not any(map(in_files, groups)):
        yield from map(values_of, groups)
        return
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(values_of, groups[0])
        for group in groups[1:]:
            values, coming = coming.result(), reader.submit(values_of, group)
            yield values
        yield coming.result()


def widened(weight: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
    """A 16-bit weight in the type of `inputs`, cast anew here and no sooner than they are ready.

    Otherwise every weight would be cast as the step starts, and kept until its backward pass.
    """
    if weight.dtype == inputs.dtype:
        return weight
    if inside_xla() and weight.dtype.size == 2:  # XLA ignores control dependencies.
        first = _first_value(inputs)
        zero = tf.cast(first < first, tf.uint16)
        bits = tf.bitwise.bitwise_xor(tf.bitcast(weight, tf.uint16), zero)
        weight = tf.bitcast(bits, weight.dtype)
    with tf.control_dependencies([inputs]):
        return tf.cast(weight, inputs.dtype)


def _on_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def _first_value(tensor: tf.Tensor) -> tf.Tensor:
    first = tf.reshape(tf.stop_gradient(tensor), [-1])[:1]
    return tf.reduce_sum(tf.cast(first, tf.float32))


def _from_python(function: Any, inputs: list[tf.Tensor], dtype: tf.DType, shape: Any) -> tf.Tensor:
    with tf.device("CPU:0"):
        values = tf.numpy_function(function, inputs, dtype, stateful=False)
    values.set_shape(shape)
    return values


def size_in_bytes(variables: Iterable[keras.Variable]) -> int:
    return sum(math.prod(one.shape) * tf.as_dtype(one.dtype).size for one in variables)

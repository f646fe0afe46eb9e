"""Reads a split that a user made in Python by index, whichever form it has.

Arrays and sequences of examples can be indexed as they are. A `tf.data.Dataset`, or anything that
gives batches, is read through once into temporary files, which are then memory-mapped.
"""

import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.compat.datasets import draws_at_random, has_batch_step, has_shuffle_step, is_endless
from gacli.data import checks
from gacli.data.splits import CHUNK_SIZE, chunks, digest
from gacli.errors import UserError

# Inputs, targets and any weights, of one example or of several. Each may be a nest of arrays.
Arrays = tuple[Any, ...]
ReadArrays = Callable[[np.ndarray], Arrays]

# Enough examples that a random flip shows in all but one of 65,000 runs.
REREAD = 16
# A generator does not say whether it ends.
MOST_UNCOUNTED_EXAMPLES = 10_000_000
FORMS = (
    "A split is a tuple of arrays (x, y) or (x, y, weights), a sequence of such tuples with one "
    "per example, or a tf.data.Dataset or keras.utils.PyDataset of them."
)
_NO_RANDOM_CHANGES = "Leave random changes to dataset.augment"


def is_stream(split: Any) -> bool:
    """Whether `split` is one of the two kinds of dataset that Keras's `fit` iterates over."""
    return isinstance(split, tf.data.Dataset | keras.utils.PyDataset)


def index_split(
    split: Any, name: str, batched: bool | None, reread: bool
) -> tuple[ReadArrays, int]:
    """Return a function from indices to arrays, and the number of examples.

    None leaves `batched` to the split's form. With `reread`, the examples are read a second time,
    to see that they stay the same.
    """
    is_indexed = hasattr(split, "__getitem__") and not isinstance(split, str | Mapping)
    if not (is_stream(split) or (is_indexed and hasattr(split, "__len__"))):
        raise UserError(f"the {name} split is a {type(split).__name__}. {FORMS}")
    if batched is None and (batched := gives_batches(split)) is None:
        raise UserError(
            f"each element of the {name} dataset has a first axis of unknown size, so it may be a "
            "batch or one example. Set dataset.batched=true or false."
        )
    if isinstance(split, tuple):
        arrays = as_arrays(split, name)
    elif batched or isinstance(split, tf.data.Dataset):
        arrays = read_through(split, name, batched, reread)
    else:
        return _index_examples(split, name, reread), len(split)
    return lambda indices: _rows(arrays, indices), _length(arrays, name)


def gives_batches(split: Any, input_shape: tuple[int | None, ...] | None = None) -> bool | None:
    """Whether each element of `split` is a batch, or None if it could be either.

    `input_shape` is that of the model's first input, with the batch axis, where that is known.
    """
    if not isinstance(split, tf.data.Dataset):
        return isinstance(split, keras.utils.PyDataset)
    specs = [one for one in tf.nest.flatten(split.element_spec) if isinstance(one, tf.TensorSpec)]
    shapes = [spec.shape for spec in specs if spec.shape.rank is not None]
    first_axes = {shape[0] for shape in shapes if shape.rank}
    if not specs or any(shape.rank == 0 for shape in shapes) or len(first_axes - {None}) > 1:
        return False
    inputs = specs[0]
    if input_shape and inputs.shape.rank:
        if inputs.shape[1:].is_compatible_with(input_shape[1:]):
            return True
        if inputs.shape.is_compatible_with(input_shape[1:]) and input_shape[1:] != (1,):
            return False
    if inputs.shape.rank == 1 and inputs.dtype.is_integer:
        return False  # Language models use `batch` to cut a stream of tokens into examples.
    if has_batch_step(split):
        return True
    return False if first_axes - {None} else None


def read_through(split: Any, name: str, batched: bool, reread: bool = True) -> Arrays:
    """Return all of the examples of a dataset, or of a sequence of batches.

    A resumed run and every worker must find the same example at each index. So with `reread`,
    a dataset that shuffles itself is sorted by content, and one whose examples change is refused.
    """
    is_dataset = isinstance(split, tf.data.Dataset)
    if is_endless(split) if is_dataset else _count_batches(split) is None:
        remedy = "Drop its repeat()" if is_dataset else "Give it a length"
        raise UserError(
            f"the {name} dataset never ends. {remedy}; epochs says how often it is read."
        )
    is_counted = not is_dataset or split.cardinality() >= 0
    arrays = _store(_batches(split, name, batched), name, is_counted)
    if not reread:
        return arrays
    if isinstance(split, keras.utils.PyDataset):
        split.on_epoch_end()  # This is where it would shuffle.

    hashes = (one for batch in _batches(split, name, batched) for one in _hashes(batch))
    again = list(itertools.islice(hashes, REREAD))
    starts_alike = again == list(_hashes(_rows(arrays, slice(REREAD))))
    is_random = is_dataset and draws_at_random(split)
    if starts_alike and not is_random and not (is_dataset and has_shuffle_step(split)):
        return arrays
    found = np.fromiter(_hashes(arrays), "S16")
    if is_random or not np.array_equal(
        np.sort(found), np.sort(np.fromiter(itertools.chain(again, hashes), "S16"))
    ):
        raise UserError(
            f"the {name} dataset gives other examples each time it is read, and gacli would keep "
            f"one draw for all epochs. {_NO_RANDOM_CHANGES}, and drop nothing after a shuffle: "
            "keep the last, short batch, and take() or skip() before it."
        )
    return _store((_rows(arrays, rows) for rows in chunks(np.argsort(found))), name, True)


def as_arrays(values: Any, name: str) -> Arrays:
    """Convert `(x, y)` or `(x, y, weights)`. Tuples and dicts nest, and a list is an array."""

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: convert(item) for key, item in value.items()}
        return tuple(map(convert, value)) if isinstance(value, tuple) else np.asarray(value)

    if not isinstance(values, tuple | list) or len(values) not in (2, 3):
        raise UserError(f"{name} is not (x, y) or (x, y, weights). {FORMS}")
    try:
        return tuple(map(convert, values[:2] if values[-1] is None else values))
    except ValueError as error:
        raise UserError(f"{name} has rows of differing length. Pad them to one.") from error


def form_of(arrays: Any, batch_axes: int = 1, dtypes: bool = True) -> Any:
    """Each array's dtype and the shape of one example, to compare and to show."""

    def describe(array: np.ndarray | None) -> str | None:
        if array is None:
            return None
        return f"{array.dtype if dtypes else ''}{list(array.shape[batch_axes:])}"

    return tf.nest.map_structure(describe, arrays)


def _index_examples(split: Any, name: str, reread: bool) -> ReadArrays:
    def read(indices: np.ndarray) -> Arrays:
        examples = [as_arrays(split[int(i)], f"{name}[{i}]") for i in indices]
        for index, example in zip(indices, examples, strict=True):
            if form_of(example, 0, dtypes=False) != form_of(examples[0], 0, dtypes=False):
                raise UserError(
                    f"{name}[{index}] has {form_of(example, 0)}, but {name}[{indices[0]}] has "
                    f"{form_of(examples[0], 0)}. Pad or resize to one shape or, if these are "
                    "batches, set dataset.batched=true."
                )
        return tf.nest.map_structure(lambda *leaves: np.stack(leaves), *examples)

    def first_examples() -> str:
        leaves = tf.nest.flatten(read(np.arange(min(len(split), REREAD))))
        return digest(*(leaf for leaf in leaves if leaf.dtype != object))

    if reread and len(split) and first_examples() != first_examples():
        raise UserError(
            f"the {name} split gives another example each time an index is read, so the run "
            f"could be neither repeated nor resumed. {_NO_RANDOM_CHANGES}."
        )
    return read


def _count_batches(split: Any) -> int | None:
    return split.num_batches if isinstance(split, keras.utils.PyDataset) else len(split)


def _batches(split: Any, name: str, batched: bool) -> Iterator[Arrays]:
    if not isinstance(split, tf.data.Dataset):
        if isinstance(split, keras.utils.PyDataset):
            split.on_epoch_begin()
        for index in range(_count_batches(split) or 0):
            yield as_arrays(split[index], f"{name}[{index}]")
        return
    ragged_or_sparse = tf.RaggedTensorSpec | tf.SparseTensorSpec
    if any(isinstance(spec, ragged_or_sparse) for spec in tf.nest.flatten(split.element_spec)):
        raise UserError(f"the {name} dataset is ragged or sparse. Make it dense, with one shape.")
    try:
        for batch in (split if batched else split.batch(CHUNK_SIZE)).as_numpy_iterator():
            yield as_arrays(batch, f"an element of {name}")
    except tf.errors.OpError as error:
        cause = error.message.rpartition("}} ")[2].partition(" [Op:")[0].strip()
        remedy = " Pad or resize its examples to one shape." * (
            cause.startswith("Cannot") and "batch" in cause
        )
        raise UserError(f"the {name} dataset failed: {cause}{remedy}") from error


def _store(batches: Iterable[Arrays], name: str, is_counted: bool) -> Arrays:
    """Join the batches on disk, so that neither they nor the result need fit in memory."""
    batches = (batch for batch in batches if _length(batch, f"a batch of {name}"))
    if (first := next(batches, None)) is None:
        raise UserError(f"the {name} split has no examples.")
    samples, size = tf.nest.flatten(first), 0
    for sample in samples:
        checks.require_numbers(sample, name)
    folder = tempfile.gettempdir()
    fitting = shutil.disk_usage(folder).free // 2 // sum(sample[:1].nbytes for sample in samples)

    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in samples]
        for batch in itertools.chain([first], batches):
            if form_of(batch) != form_of(first):
                raise UserError(
                    f"{name} starts with examples of {form_of(first)}, and goes on with "
                    f"{form_of(batch)}. Pad or resize all of them to one shape."
                )
            size += _length(batch, name)
            if size > fitting:
                raise UserError(
                    f"the {name} dataset would take over half of the free space in '{folder}'. "
                    "Make sure that it ends, or set TMPDIR to a folder with more room."
                )
            if size > MOST_UNCOUNTED_EXAMPLES and not is_counted:
                raise UserError(
                    f"the {name} dataset has not ended after {MOST_UNCOUNTED_EXAMPLES:,} examples. "
                    "Let it end after one epoch. If it does, give its length with "
                    "tf.data.experimental.assert_cardinality."
                )
            for file, leaf in zip(files, tf.nest.flatten(batch), strict=True):
                file.write(leaf.tobytes())
        stored = [
            np.asarray(np.memmap(file, sample.dtype, "r", shape=(size, *sample.shape[1:])))
            for file, sample in zip(files, samples, strict=True)
        ]
    return tf.nest.pack_sequence_as(first, stored)


def _hashes(arrays: Arrays) -> Iterator[bytes]:
    """A digest of each example."""
    for example in zip(*tf.nest.flatten(arrays), strict=True):
        yield hashlib.sha256(b"".join(leaf.tobytes() for leaf in example)).digest()[:16]


def _rows(arrays: Arrays, rows: np.ndarray | slice) -> Arrays:
    return tf.nest.map_structure(lambda array: array[rows], arrays)


def _length(arrays: Arrays, name: str) -> int:
    sizes = {array.shape[0] if array.ndim else 0 for array in tf.nest.flatten(arrays)}
    if len(sizes) != 1:
        raise UserError(f"the arrays of {name} differ in length: {sorted(sizes)}.")
    return sizes.pop()

"""Turn NumPy arrays, or a function that reads them, into a `Split`."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from gacli.config.schema.datasets.base import Cache
from gacli.data.base import Examples, Split
from gacli.data.checks import Converted

# CIFAR-10 fits, and it is a small part of what TensorFlow itself takes.
AUTO_CACHE_BYTES = 160 * 10**6
CHUNK_SIZE = 256
# Small examples are read more at a time, as each call of NumPy takes microseconds.
CHUNK_BYTES = 2**20
# One patch of a volume may take tens of megabytes.
PATCHES_AT_ONCE = 4

# Returns NumPy examples for one or more indices, and may be called from several threads.
Read = Callable[[np.ndarray], Examples]


def digest(*parts: str | bytes | np.ndarray | Converted | None) -> str:
    """Return a fingerprint of the parts' content."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | Converted):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            for piece in part.pieces() if isinstance(part, Converted) else [part]:
                hasher.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        else:
            hasher.update(_with_length(part))
    return hasher.hexdigest()[:32]


def digest_texts(texts: np.ndarray) -> str:
    """`digest(*texts)`, which is much slower for a long column of few categories."""
    hasher, spelled = hashlib.sha256(), lru_cache(4096)(_with_length)
    for piece in chunks(texts, 4096):
        hasher.update(b"".join(map(spelled, piece)))
    return hasher.hexdigest()[:32]


def _with_length(part: str | bytes | None) -> bytes:
    content = part if isinstance(part, bytes) else ascii(part).encode()
    return b"%d:%b" % (len(content), content)


def chunks(indices: np.ndarray, size: int = CHUNK_SIZE) -> Iterator[np.ndarray]:
    """Divide a pass over the data, so that it never holds much of it."""
    return (indices[start : start + size] for start in range(0, len(indices), size))


def target_chunks(split: Split) -> Iterator[Any]:
    """Yield a split's targets as arrays, in order and in one or more pieces."""
    if split.targets:
        yield split.targets()
        return
    for indices in chunks(
        np.arange(split.size), PATCHES_AT_ONCE if split.is_endless else CHUNK_SIZE
    ):
        with tf.device("CPU:0"):
            targets = split.fetch(tf.constant(indices, tf.int64))[1]
        yield tf.nest.map_structure(np.asarray, targets)


def is_held(cache: Cache, size_bytes: int) -> bool:
    return size_bytes <= AUTO_CACHE_BYTES if cache == "auto" else cache


def in_memory(examples: Examples, fingerprint: str) -> Split:
    with tf.device("CPU:0"):
        tensors = [tf.constant(array) for array in _leaves(examples)]
    structure = _structure(examples)
    return Split(
        size=len(tensors[0]),
        fetch=lambda indices: _pack(structure, [tf.gather(tensor, indices) for tensor in tensors]),
        fingerprint=fingerprint,
    )


def from_reader(
    read: Read, indices: np.ndarray, fingerprint: str, cache: Cache, threads: int = 1
) -> Split:
    """Serve `read(indices)` from memory, or stream it. Either way the examples are the same."""
    first = read(indices[:1])
    structure, samples = _structure(first), _leaves(first)

    pool, example_bytes = ThreadPoolExecutor(threads), sum(sample.nbytes for sample in samples)
    most_rows = max(CHUNK_SIZE, CHUNK_BYTES // example_bytes)

    def read_rows(rows: np.ndarray) -> list[np.ndarray]:
        arrays = [np.empty((len(rows), *sample.shape[1:]), sample.dtype) for sample in samples]

        def fill(piece: np.ndarray) -> None:
            for array, values in zip(arrays, _leaves(read(indices[rows[piece]])), strict=True):
                array[piece] = values

        pieces = chunks(np.arange(len(rows)), min(most_rows, 1 + len(rows) // threads))
        list(pool.map(fill, pieces) if threads > 1 else map(fill, pieces))
        return arrays

    if is_held(cache, len(indices) * example_bytes):
        with pool:
            return in_memory(_pack(structure, read_rows(np.arange(len(indices)))), fingerprint)

    def fetch(rows: tf.Tensor) -> Examples:
        dtypes = [tf.as_dtype(sample.dtype) for sample in samples]
        tensors = tf.numpy_function(read_rows, [rows], dtypes, stateful=False)
        shaped = [
            tf.ensure_shape(tensor, (None, *sample.shape[1:]))
            for tensor, sample in zip(tf.nest.flatten(tensors), samples, strict=True)
        ]
        return _pack(structure, shaped)

    return Split(size=len(indices), fetch=fetch, fingerprint=fingerprint)


def _leaves(examples: Examples) -> list[np.ndarray]:
    return [leaf for leaf in tf.nest.flatten(examples) if leaf is not None]


def _structure(examples: Examples) -> Examples:
    """Keep the nesting, and let go of the arrays."""
    inputs, targets, weights = tf.nest.map_structure(lambda leaf: leaf is not None, examples)
    return inputs, targets, weights


def _pack(structure: Examples, leaves: list[Any]) -> Examples:
    remaining = iter(leaves)
    inputs, targets, weights = tf.nest.map_structure(
        lambda present: next(remaining) if present else None, structure
    )
    return inputs, targets, weights

"""Reads the arrays of a safetensors file, whole or by rows, and notices if the file changes.

It maps nothing: mapped pages count as the process's memory, and crash it if the file shrinks.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import safetensors
import tensorflow as tf

from gacli.errors import GacliError

FLOATS = {"F64": tf.float64, "F32": tf.float32, "F16": tf.float16, "BF16": tf.bfloat16}
PART_VALUES = 2**24
# TensorFlow uses an array in place only if it starts at a multiple of this.
_ALIGNMENT = 64
_LENGTH_BYTES = 8
# Linux may ignore the part of one request that lies beyond this.
_ADVISED_BYTES = 2**17

# TensorFlow passes on only the text of an error in a Python function.
_failures: list[GacliError] = []


@dataclass(frozen=True)
class StoredFile:
    path: Path
    state: tuple[int, ...]
    """As `_state` gave it when the header was read."""

    def read_into(self, arrays: Iterable[tuple[int, np.ndarray]]) -> None:
        """Fill each array from its offset in the file."""
        try:
            with self.path.open("rb", buffering=0) as file:
                filled = all(read_at(file.fileno(), *one) for one in arrays)
                # Looking afterwards also catches a write during the reading.
                if filled and _state(file.fileno()) == self.state:
                    return
            cause = "has changed since gacli first read it"
        except OSError as error:
            cause = f"can no longer be read ({error.strerror})"
        with keeping_read_errors():
            raise GacliError(
                f"The base model's file {self.path} {cause}. No step or output has used other "
                "weights. Put the file back as it was, then resume or run the command again."
            )


@dataclass(frozen=True)
class StoredArray:
    file: StoredFile
    offset: int
    kind: str
    """The type by its name in safetensors. Only those in `FLOATS` can be read."""
    shape: tuple[int, ...]

    @property
    def dtype(self) -> tf.DType:
        return FLOATS[self.kind]

    def read(self) -> np.ndarray:
        array = aligned(self.shape, self.dtype.as_numpy_dtype)
        self.file.read_into([(self.offset, array)])
        return array

    def prefetch(self) -> None:
        """Ask the system to bring the array into its page cache. `read` reports any failure."""
        with suppress(OSError, AttributeError), self.file.path.open("rb") as file:  # Not on macOS.
            for offset in range(self.offset, self._offset_of(self.shape[0]), _ADVISED_BYTES):
                os.posix_fadvise(file.fileno(), offset, _ADVISED_BYTES, os.POSIX_FADV_WILLNEED)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """The same as `read()[ids]`. It reads only those rows, and each of them once."""
        distinct, places = np.unique(ids, return_inverse=True)
        if distinct.size and not 0 <= distinct[0] <= distinct[-1] < self.shape[0]:
            raise IndexError(f"A token is outside the table's {self.shape[0]:,} rows.")
        rows = np.empty((len(distinct), *self.shape[1:]), self.dtype.as_numpy_dtype)
        offsets = map(self._offset_of, distinct.tolist())
        self.file.read_into(zip(offsets, rows[:, None], strict=True))
        return rows[places.reshape(np.shape(ids))]

    def parts(self, most_values: int = PART_VALUES) -> list[Self]:
        """Cut the array into runs of rows, of about equal size."""
        rows, *others = self.shape
        size = math.ceil(rows / math.ceil(math.prod(self.shape) / most_values))
        return [
            replace(self, offset=self._offset_of(start), shape=(min(size, rows - start), *others))
            for start in range(0, rows, size)
        ]

    @cached_property
    def digest(self) -> bytes:
        hasher = hashlib.sha256()
        for part in self.parts():
            hasher.update(bytes_of(part.read()))
        return hasher.digest()

    def _offset_of(self, row: int) -> int:
        return self.offset + row * math.prod(self.shape[1:]) * self.dtype.size


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of a safetensors file, by name."""
    with path.open("rb") as opened:
        file = StoredFile(path.absolute(), _state(opened.fileno()))
        # The library checks the header against the file, but does not give the offsets.
        with safetensors.safe_open(path, "numpy") as checked:
            names = checked.keys()
        length = int.from_bytes(opened.read(_LENGTH_BYTES), "little")
        header, start = json.loads(opened.read(length)), _LENGTH_BYTES + length
    return {
        name: StoredArray(file, start + one["data_offsets"][0], one["dtype"], tuple(one["shape"]))
        for name, one in zip(names, map(header.get, names), strict=True)
    }


@contextmanager
def raising_read_errors() -> Iterator[None]:
    """If a read fails inside a graph, raise its own error in the place of TensorFlow's."""
    try:
        yield
    except tf.errors.OpError as error:
        # An input pipeline reads ahead, so its failure may have been kept some time ago.
        if _failures and type(_failures[-1]).__name__ in error.message:
            raise _failures.pop() from error
        raise


@contextmanager
def keeping_read_errors() -> Iterator[None]:
    """Put it around a read that a graph calls, for `raising_read_errors`."""
    try:
        yield
    except GacliError as error:
        _failures[:] = [error]
        raise


def aligned(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> np.ndarray:
    """An empty array that TensorFlow can take over without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def read_at(descriptor: int, offset: int, array: np.ndarray) -> bool:
    """Fill the array from an open file, and say whether the file was long enough."""
    rest = bytes_of(array)
    while rest and (count := os.preadv(descriptor, [rest], offset)):
        rest, offset = rest[count:], offset + count
    return not rest


def _state(descriptor: int) -> tuple[int, ...]:
    """No program can set the time of the last change back, as it can that of the last write."""
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

"""Random access to the records of a prepared tfds set."""

import hashlib
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from gacli.data.holdout import Part, whole
from gacli.data.splits import chunks, digest
from gacli.data.tfds.features import Record, parse
from gacli.errors import UserError
from gacli.messages import did_you_mean

# Returns the serialised `tf.train.Example` at each index.
ReadRecords = Callable[[np.ndarray], list[bytes]]

# A TFRecord is: the data's length (8 bytes), a checksum of that (4), the data, its checksum (4).
_HEADER_BYTES = 12
_CHECKSUM_BYTES = 4
# Every start takes the fingerprint, so it reads no more than this. CIFAR-10 fits whole.
_FINGERPRINT_RECORDS = 100_000
_FINGERPRINT_BYTES = 160 * 10**6
# Other formats do not say how long their records are.
_FINGERPRINT_RECORDS_OF_UNKNOWN_LENGTH = 1024


def find_ranges(builder: Any, split: str, key: str) -> list[Any]:
    """Return the runs of records, each within one file, that a split or slice names."""
    splits = builder.info.splits
    try:
        ranges = [run for run in splits[split].file_instructions if run.take]
    except (AssertionError, KeyError, ValueError) as error:
        sizes = ", ".join(f"{name} ({splits[name].num_examples:,} examples)" for name in splits)
        raise UserError(
            f"dataset.{key}: '{split}' does not lie in {builder.name}, which has "
            f"{sizes}.{did_you_mean(split, splits)} "
            "A slice looks like train[:512] or train[10%:90%]."
        ) from error
    if not ranges:
        raise UserError(f"dataset.{key}: the slice '{split}' of {builder.name} has no examples.")
    return ranges


def overlap(ranges: list[Any], others: list[Any]) -> bool:
    return any(
        run.skip < other.skip + other.take and other.skip < run.skip + run.take
        for run in ranges
        for other in others
        if run.filename == other.filename
    )


def sample(part: Part[ReadRecords]) -> list[Record]:
    """Return up to 200 records, evenly spaced."""
    return parse(part.store(part.indices[:: 1 + len(part.indices) // 200]))


def open_records(builder: Any, split: str, ranges: list[Any]) -> Part[ReadRecords]:
    try:
        if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            return _open_tfrecords(ranges)
        return _open_data_source(builder, split)
    except (OSError, EOFError, RuntimeError) as error:
        raise UserError(
            f"Cannot read the prepared set in '{builder.data_dir}': {error}. "
            "Remove that folder and prepare the set again."
        ) from error


def _open_tfrecords(ranges: list[Any]) -> Part[ReadRecords]:
    """Index TFRecord files, which have no index of their own, by hopping from header to header."""
    indexed = [_index(Path(run.filename), run.skip, run.take) for run in ranges]
    offsets, lengths = np.concatenate(indexed).T
    files = np.repeat(np.arange(len(ranges), dtype=np.int32), [run.take for run in ranges])

    def read(indices: np.ndarray) -> list[bytes]:
        records = [b""] * len(indices)
        # A set may have more shards than a process may hold open.
        for file in np.unique(files[indices]):
            rows = np.flatnonzero(files[indices] == file)
            spans = np.stack([rows, lengths[indices[rows]], offsets[indices[rows]]], axis=1)
            with Path(ranges[file].filename).open("rb", buffering=0) as shard:
                for row, length, offset in spans.tolist():
                    records[row] = os.pread(shard.fileno(), length, offset)
        return records

    stride = max(len(lengths) / _FINGERPRINT_RECORDS, lengths.sum() / _FINGERPRINT_BYTES)
    content = _digest_features(read, np.arange(0, len(lengths), math.ceil(stride)))
    return whole(read, len(lengths), digest(lengths, content))


def _index(path: Path, skip: int, take: int) -> np.ndarray:
    """Return the offset and length of each record."""
    entries = []
    with path.open("rb", buffering=0) as shard:
        descriptor, offset, size = shard.fileno(), _HEADER_BYTES, path.stat().st_size
        length = int.from_bytes(shard.read(8), "little")
        for _ in range(skip + take):
            if offset + length + _CHECKSUM_BYTES > size:
                raise EOFError(f"{path.name} is cut short or damaged")
            entries.append((offset, length))
            header = offset + length + _CHECKSUM_BYTES
            offset = header + _HEADER_BYTES
            length = int.from_bytes(os.pread(descriptor, 8, header), "little")
    return np.array(entries[skip:], np.int64)


def _open_data_source(builder: Any, split: str) -> Part[ReadRecords]:
    """Open ArrayRecord or Parquet files, which have an index of their own."""
    source = builder.as_data_source(
        split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
    )

    one_at_a_time = threading.Lock()  # its readers keep a position

    def read(indices: np.ndarray) -> list[bytes]:
        with one_at_a_time:
            return list(source.__getitems__(indices.tolist()))

    size = len(source)
    indices = np.arange(0, size, math.ceil(size / _FINGERPRINT_RECORDS_OF_UNKNOWN_LENGTH))
    return whole(read, size, digest(str(size), _digest_features(read, indices)))


def _digest_features(read: ReadRecords, indices: np.ndarray) -> bytes:
    """Hash each record's features by name, since protobuf writes them in any order."""
    hasher = hashlib.sha256()
    for chunk in chunks(indices):
        for record in parse(read(chunk)):
            for name in sorted(record):
                hasher.update(name.encode() + record[name].SerializeToString())
    return hasher.digest()

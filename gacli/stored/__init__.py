"""Frozen weights that stay in their safetensors files, and are read when they are needed."""

from gacli.stored.files import StoredArray, keeping_read_errors, raising_read_errors, stored_arrays
from gacli.stored.variables import (
    Source,
    fetch,
    hold,
    in_files,
    read_ahead,
    read_during,
    size_in_bytes,
    source_of,
    tie,
    widened,
)

__all__ = [
    "Source",
    "StoredArray",
    "fetch",
    "hold",
    "in_files",
    "keeping_read_errors",
    "raising_read_errors",
    "read_ahead",
    "read_during",
    "size_in_bytes",
    "source_of",
    "stored_arrays",
    "tie",
    "widened",
]

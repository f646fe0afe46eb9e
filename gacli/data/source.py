"""What every dataset offers to training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

# Inputs, targets, and sample weights or None. Inputs and targets may be nested.
Examples = tuple[Any, Any, Any]


@dataclass(frozen=True, kw_only=True)
class Split:
    size: int
    fetch: Callable[[tf.Tensor], Examples]
    """Decode the examples at these int64 indices, of which there may be none.

    It is traced into a `tf.data` map and may run on several threads at once. Every axis of the
    result but the first has a static size.
    """
    fingerprint: str
    """Changes when the examples do, and not when their files move to another folder or host."""


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """What was learned from the training data. It is saved with the run, as `data.json`."""

    input_shape: tuple[int, ...]
    input_dtype: str
    """Of the inputs as the model gets them, after `Data.to_model_input`."""
    target_shape: tuple[int, ...]
    classes: int | None = None
    """One more than the largest label; None for regression."""
    class_names: tuple[str, ...] | None = None
    vocabulary_size: int | None = None
    """Set when the inputs are tokens."""


@dataclass(frozen=True, kw_only=True)
class Data:
    train: Split
    validation: Split | None
    info: DataInfo
    to_model_input: Callable[[Any], Any]
    """The last, cheap step of decoding, such as scaling bytes to [0, 1].

    It runs on the device, one micro-batch at a time, so it must suit XLA.
    """
    notices: tuple[str, ...] = ()

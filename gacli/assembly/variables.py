"""Snapshots and digests of variables."""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import keras
import tensorflow as tf


def snapshot(
    variables: Sequence[keras.Variable], strategy: tf.distribute.Strategy
) -> Callable[[], None]:
    """Returns a function that gives each local replica's variables their present values back."""
    copies = [copy for one in variables for copy in strategy.experimental_local_results(one.value)]
    values = [tf.convert_to_tensor(copy) for copy in copies]

    def restore() -> None:
        for copy, value in zip(copies, values, strict=True):
            copy.assign(value)

    return restore


def weights_digest(weights: Iterable[keras.Variable]) -> str:
    hasher = hashlib.sha256()
    for weight in weights:
        hasher.update(weight.numpy().tobytes())
    return hasher.hexdigest()[:16]

"""`dataset.augment.function`: the user's own augmentation, one example at a time on the host."""

import hashlib
import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from gacli.config.schema.section import Target
from gacli.data.base import Examples, Split
from gacli.errors import UserError
from gacli.models.instantiate import describe, instantiate

KEY = "dataset.augment.function"
# A function that acts by chance may do nothing on any one trial.
TRIALS = 16


class OwnFunction:
    """Applies the user's function eagerly, so it may use NumPy, TensorFlow or any image library."""

    def __init__(self, config: Target, seed: int, split: Split) -> None:
        self._name, self._seed = f"{KEY}: {config.target}", seed
        is_class = inspect.isclass(config.locate())
        self._function = instantiate(config, KEY, {"_partial_": not is_class})
        self._example = split.fetch(tf.zeros(1, tf.int64))[:2]
        first = [part[0].numpy() for part in tf.nest.flatten(self._example)]
        for position in range(TRIALS):
            once, again = (self._apply(first, 0, position) for _ in range(2))
            if any(a.tobytes() != b.tobytes() for a, b in zip(once, again, strict=True)):
                raise UserError(
                    f"{self._name} gave two results for one example and seed, so the run could not "
                    "be repeated or resumed. Draw only from numpy.random.default_rng(seed), or "
                    "with TensorFlow's stateless functions."
                )

    def __call__(self, examples: Examples, steps: tf.Tensor, positions: tf.Tensor) -> Examples:
        def each_row(steps: np.ndarray, positions: np.ndarray, *parts: np.ndarray) -> list:
            results = [np.empty_like(part) for part in parts]
            for row, place in enumerate(zip(steps.tolist(), positions.tolist(), strict=True)):
                changed = self._apply([part[row] for part in parts], *place)
                for result, values in zip(results, changed, strict=True):
                    result[row] = values
            return results

        parts = tf.nest.flatten(examples[:2])
        types = [part.dtype for part in parts]
        results = tf.numpy_function(each_row, [steps, positions, *parts], types, stateful=False)
        shaped = [
            tf.ensure_shape(one, part.shape) for one, part in zip(results, parts, strict=True)
        ]
        inputs, targets = tf.nest.pack_sequence_as(examples[:2], shaped)
        return inputs, targets, examples[2]

    def _apply(self, parts: list[np.ndarray], step: int, position: int) -> list[np.ndarray]:
        digest = hashlib.sha256(f"{self._seed}/function/{step}/{position}".encode()).digest()
        # NumPy's generators and TensorFlow's stateless functions both take this form of seed.
        seed = (np.frombuffer(digest[:8], "<u4") >> 1).astype(np.int32)
        given = tf.nest.pack_sequence_as(self._example, [part.copy() for part in parts])
        try:
            with tf.device("CPU:0"):
                returned = self._function(*given, seed)
        except Exception as error:
            raise UserError(
                f"{self._name}, called with (inputs, target, seed), raised {describe(error)}"
            ) from error
        results = tf.nest.flatten(returned)
        if not isinstance(returned, tuple | list) or (len(returned), len(results)) != (
            2,
            len(parts),
        ):
            raise UserError(
                f"{self._name} must return (inputs, target), each as the array or the arrays that "
                "it came in."
            )
        return [self._like(part, one) for part, one in zip(parts, results, strict=True)]

    def _like(self, given: np.ndarray, returned: Any) -> np.ndarray:
        result = np.asarray(returned)
        if result.shape != given.shape or not np.can_cast(result.dtype, given.dtype, "same_kind"):
            raise UserError(
                f"{self._name} got {given.dtype} of shape {given.shape}, and returned "
                f"{result.dtype} of shape {result.shape}. Keep the shape and type, since "
                "validation and predictions use the examples as they are."
            )
        return result.astype(given.dtype, copy=False)

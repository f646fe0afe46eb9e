"""The codec of a user's dataset whose inputs are a dict or a tuple of arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from gacli.data import checks, numpy_files
from gacli.data.base import DataInfo, NewInputs
from gacli.data.codec import Codec, Notify
from gacli.errors import UserError


class NamedInputsCodec(Codec):
    """Reads an `.npz` that has an array for each input, named as in an exported model."""

    def __init__(self, info: DataInfo, stored: Any) -> None:
        """`stored` is a batch of inputs as the dataset gives them, before bytes are scaled."""
        super().__init__(info)
        self._stored = stored

    def read(self, path: Path, notify: Notify) -> NewInputs:
        specs = tf.nest.flatten(self.serving_specs(self._stored))
        arrays = numpy_files.read_numpy_file(path) if path.suffix.lower() == ".npz" else {}
        if not all(spec.name in arrays for spec in specs):
            keywords = ", ".join(f"{spec.name}=..." for spec in specs)
            raise UserError(
                f"This model takes several inputs, and '{path}' is not an .npz with an array for "
                f"each. Write one with numpy.savez(path, {keywords})."
            )
        leaves = [_fitted(arrays[spec.name], spec, f"'{path}': {spec.name}") for spec in specs]
        if len(sizes := set(map(len, leaves))) > 1:
            raise UserError(f"The arrays of '{path}' differ in length: {sorted(sizes)}.")
        return NewInputs(
            [str(row) for row in range(sizes.pop())],
            lambda rows: tf.nest.pack_sequence_as(self._stored, [leaf[rows] for leaf in leaves]),
        )


def _fitted(given: np.ndarray, spec: tf.TensorSpec, name: str) -> np.ndarray:
    # Bytes are scaled and other types are not, so mixing them up would be wrong by 255 times.
    values = checks.as_inputs(given, name)
    is_like = (values.dtype == np.uint8) == (spec.dtype == tf.uint8)
    if not is_like or not spec.shape.is_compatible_with(values.shape):
        raise UserError(
            f"{name} holds {given.dtype} of shape {given.shape[1:]}, but the run was trained on "
            f"{spec.dtype.name} of shape {tuple(spec.shape[1:])}. Save it in the same way."
        )
    if spec.dtype == tf.int32:
        return checks.as_integers(values, name, "The run was trained on whole numbers.")
    return values.astype(spec.dtype.as_numpy_dtype, copy=False)

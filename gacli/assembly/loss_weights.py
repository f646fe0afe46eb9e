"""The file beside a saved model that holds the variables of its loss, such as a learned scale."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from gacli.errors import UserError
from gacli.runs.files import replacing


def save_loss_weights(variables: Sequence[keras.Variable], model_path: Path) -> None:
    if variables:
        arrays = {f"{index}/{one.name}": one.numpy() for index, one in enumerate(variables)}
        with replacing(_beside(model_path)) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)


def load_loss_weights(variables: Sequence[keras.Variable], model_path: Path) -> bool:
    """Returns False if the loss has variables and the run saved none."""
    path = _beside(model_path)
    if not variables or not path.is_file():
        return not variables
    try:
        with np.load(path) as saved:
            for variable, value in zip(variables, saved.values(), strict=True):
                variable.assign(value)
    except Exception as error:  # from zipfile, NumPy or Keras
        raise UserError(
            f"'{path}' is damaged, or does not fit the weights of task.loss. Restore the file, or "
            "the loss that the run trained with."
        ) from error
    return True


def _beside(model_path: Path) -> Path:
    return model_path.with_suffix(".loss.npz")

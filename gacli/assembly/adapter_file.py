"""The file beside a LoRA run's saved model that holds its adapters, unmerged."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from gacli.errors import UserError
from gacli.models.lora import Lora
from gacli.runs.files import replacing


def save_adapters(lora: Lora, path: Path) -> None:
    settings = {
        "alphas": {name: adapter.alpha for name, adapter in lora.adapters.items()},
        "token_ids": {name: one.ids.tolist() for name, one in lora.token_adapters.items()},
        "dropout": lora.dropout,
        "targets": lora.targets,
    }
    arrays = {name: weight.numpy() for name, weight in lora.weights.items()}
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, settings=json.dumps(settings), **arrays)


def read_adapters(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the settings, and the arrays under the names of `Lora.weights`."""
    try:
        with np.load(path) as saved:
            arrays = dict(saved)
        return json.loads(str(arrays.pop("settings"))), arrays
    except Exception as error:  # from the file system, zipfile or NumPy
        raise UserError(f"'{path}' is missing or damaged. Restore the file.") from error


@contextmanager
def with_adapters_from(path: Path, lora: Lora) -> Iterator[None]:
    """Within the block, the model has the file's values. No variable changes."""
    _, arrays = read_adapters(path)
    with keras.StatelessScope([(weight, arrays[name]) for name, weight in lora.weights.items()]):
        yield

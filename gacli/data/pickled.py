"""Data that `gacli.train` was given and an `.npz` cannot hold: nested arrays, or a `Data`."""

import pickle
from pathlib import Path
from typing import Any

from gacli.config.schema.datasets.python import CustomDatasetConfig, PickledDataConfig
from gacli.data.base import Data
from gacli.data.custom import open_custom
from gacli.data.targets import Request
from gacli.errors import UserError


def open_pickled(config: PickledDataConfig, request: Request) -> Data:
    """The pickle holds what a user's own `_target_` would return."""
    keys: dict[str, Any] = dict(config) | {"target": f"{__name__}.unpickle"}
    return open_custom(CustomDatasetConfig(**keys), request)


def unpickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return pickle.load(file)
    except Exception as error:  # Unpickling imports modules and runs code.
        raise UserError(
            f"Cannot load '{path}': {error}. It needs the Python version that wrote it, and your "
            "own modules in import_dir."
        ) from error

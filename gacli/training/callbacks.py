"""What gacli does for the user's Keras callbacks."""

import inspect
from typing import Any

import keras
import numpy as np

from gacli.config.direction import direction_of


def settle_mode(callback: keras.callbacks.Callback, key: str) -> None:
    """Keras infers `mode="auto"` from the compiled metrics, and gacli's are not compiled."""
    monitor = getattr(callback, "monitor", None)
    if isinstance(monitor, str) and getattr(callback, "mode", None) == "auto":
        callback.mode = direction_of(monitor, "auto", f"{key}.mode")


def callback_state(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """A callback's public numbers, such as ReduceLROnPlateau's `wait` and `best`."""
    # Settings come from the config. Keras negates `min_delta` once, and would do so again.
    settings = inspect.signature(type(callback)).parameters
    return {
        name: value.item() if isinstance(value, np.number) else value
        for name, value in vars(callback).items()
        if isinstance(value, int | float | np.number)
        and not name.startswith("_")
        and name not in settings
    }

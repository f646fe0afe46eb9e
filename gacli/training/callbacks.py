"""The user's Keras callbacks, and the state that lets them go on after a resume."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np

from gacli.compat.compiled import saved_as
from gacli.compat.fit import watches_batches
from gacli.compat.variables import swapped
from gacli.training.engine import Engine
from gacli.training.state import Arrays

# For each callback, its attributes as JSON. The name of an array stands for that array.
States = list[dict[str, Any]]
# Workers that share a disk would write these files over one another.
WRITERS = (keras.callbacks.CSVLogger, keras.callbacks.ModelCheckpoint, keras.callbacks.TensorBoard)


class UserCallbacks:
    def __init__(
        self, callbacks: Sequence[keras.callbacks.Callback], *, resuming: bool, is_chief: bool
    ) -> None:
        self.watch_batches = any(map(watches_batches, callbacks))
        for callback in callbacks:
            if resuming and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True
        self.all = [
            keras.callbacks.Callback() if isinstance(one, WRITERS) and not is_chief else one
            for one in callbacks
        ]

    @contextmanager
    def saving_what_is_scored(self, engine: Engine) -> Iterator[None]:
        """What a callback keeps is the plain model, with the weights that validation saw."""
        with ExitStack() as stack:
            stack.enter_context(saved_as(engine.model, engine.parts.model, engine.weights_to_save))
            for one in self.all:
                if getattr(one, "restore_best_weights", False):
                    hook = engine.weights_to_save()(one.on_epoch_end)
                    stack.enter_context(swapped(one, "on_epoch_end", hook))
            yield

    def around_validation(self, validate: Callable[[], dict[str, float]]) -> dict[str, float]:
        for callback in self.all:
            callback.on_test_begin()
        scores = validate()
        for callback in self.all:
            callback.on_test_end({name.removeprefix("val_"): one for name, one in scores.items()})
        return scores

    def read(self) -> tuple[States, Arrays]:
        arrays: Arrays = {}

        def as_json(value: Any, name: str) -> Any:
            if isinstance(value, list):
                return [as_json(item, f"{name}/{place}") for place, item in enumerate(value)]
            if isinstance(value, np.ndarray):
                arrays[name] = value
                return name
            return value.item() if isinstance(value, np.number) else value

        states = [
            {key: as_json(value, f"callbacks/{place}/{key}") for key, value in _state(one).items()}
            for place, one in enumerate(self.all)
        ]
        return states, arrays

    def write(self, states: States, arrays: Mapping[str, np.ndarray]) -> None:
        def restored(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(restored, value))
            return arrays[value] if isinstance(value, str) else value

        for callback, state in zip(self.all, states, strict=False):
            vars(callback).update({key: restored(value) for key, value in state.items()})


def _state(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """Public numbers and arrays, such as EarlyStopping's `wait`, `best` and `best_weights`."""
    if isinstance(callback, keras.callbacks.CSVLogger):  # Its file says where it stands.
        return {}
    # Settings come from the config. Keras negates `min_delta` once, and would do so again.
    settings = {
        name for kind in type(callback).__mro__[:-1] for name in inspect.signature(kind).parameters
    }
    return {
        name: value
        for name, value in vars(callback).items()
        if _is_numeric(value) and not name.startswith("_") and name not in settings
    }


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_numeric, value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | np.number)

"""The user's Keras callbacks: making and checking them, and their state for checkpoints."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from gacli.accumulation.update import Update
from gacli.compat.compiled import saved_as
from gacli.compat.fit import watches_batches
from gacli.compat.variables import swapped
from gacli.config.metric_names import direction_of
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.messages import did_you_mean
from gacli.models.instantiate import instantiate
from gacli.training.checkpoints import Arrays

RUN_DIR = "{run_dir}"
SET_THE_RATE = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
# These change the weights in ways that a checkpoint does not record.
REPLACED = {
    keras.callbacks.BackupAndRestore: "use resume=auto",
    keras.callbacks.SwapEMAWeights: "gacli will score and save the average by itself",
}
# For each callback, its attributes as JSON. The name of an array stands for that array.
States = list[dict[str, Any]]
# Workers that share a disk would write these files over one another.
WRITERS = (keras.callbacks.CSVLogger, keras.callbacks.ModelCheckpoint, keras.callbacks.TensorBoard)


def make_callbacks(
    config: Config, folder: Path, metrics: Collection[str], steps_per_epoch: int
) -> list[Callback]:
    """`metrics` names all that the run reports, in training and validation."""
    made: list[Callback] = []
    for index, target in enumerate(config.callbacks):
        key = f"callbacks.{index}"
        callback = instantiate(
            target.model_copy(update=_with_folder(target.arguments, folder)), key
        )
        if not isinstance(callback, Callback):
            raise UserError(
                f"{key}: {target.target} gave {type(callback).__name__}, not a Keras Callback."
            )
        _refuse_conflict(callback, key, config)
        if monitor := _monitor_of(callback):
            # A callback of the user's own may add to the logs that later ones see.
            if all(type(one).__module__.startswith("keras.") for one in (*made, callback)):
                _refuse_unknown_metric(key, monitor, metrics)
            _refuse_metric_missing_at_epoch_end(
                key, monitor, config.validation.every_steps, steps_per_epoch
            )
            # Keras infers the mode from the compiled metrics, and gacli's are not compiled.
            if getattr(callback, "mode", None) == "auto":
                callback.mode = direction_of(monitor, "auto", f"{key}.mode")
        made.append(callback)
    return made


def _with_folder(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {name: _with_folder(item, folder) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_folder(item, folder) for item in value]
    return value.replace(RUN_DIR, str(folder)) if isinstance(value, str) else value


def _monitor_of(callback: Callback) -> str | None:
    unused = isinstance(callback, keras.callbacks.ModelCheckpoint) and not callback.save_best_only
    monitor = getattr(callback, "monitor", None)
    return monitor if isinstance(monitor, str) and not unused else None


def _refuse_conflict(callback: Callback, key: str, config: Config) -> None:
    name = type(callback).__name__
    for kind, instead in REPLACED.items():
        if isinstance(callback, kind):
            raise UserError(f"{key}: {name} would spoil a resume. Remove it, and {instead}.")
    if isinstance(callback, SET_THE_RATE) and config.schedule.sets_rate:
        raise UserError(
            f"{key}: {name} sets the learning rate, and so does `schedule`. Remove the callback, "
            "or use schedule=constant with no warm-up."
        )


def _refuse_unknown_metric(key: str, monitor: str, metrics: Collection[str]) -> None:
    if monitor not in (*metrics, "learning_rate"):
        raise UserError(
            f"{key}.monitor={monitor} is not one of this run's metrics: "
            f"{', '.join(metrics)}.{did_you_mean(monitor, metrics)}"
        )


def _refuse_metric_missing_at_epoch_end(
    key: str, monitor: str, every: int | None, steps_per_epoch: int
) -> None:
    if monitor.startswith("val_") and every and steps_per_epoch % every:
        raise UserError(
            f"{key} looks for {monitor} after each epoch of {steps_per_epoch:,} steps, but "
            f"validation.every_steps={every} does not validate then. Choose a divisor of "
            f"{steps_per_epoch}, or use validation.patience and best.keras in the callback's place."
        )


def refuse_unsettable_rate(callbacks: Sequence[Callback], optimizer: keras.Optimizer) -> None:
    for index, callback in enumerate(callbacks):
        if isinstance(callback, SET_THE_RATE) and isinstance(
            optimizer, keras.optimizers.MultiOptimizer
        ):
            raise UserError(
                f"callbacks.{index}: {type(callback).__name__} sets one learning rate, and a "
                "MultiOptimizer has several. Use `schedule`, which scales each of them."
            )


class UserCallbacks:
    def __init__(self, callbacks: Sequence[Callback], *, is_chief: bool) -> None:
        self.watch_batches = any(map(watches_batches, callbacks))
        self.all = [
            Callback() if isinstance(one, WRITERS) and not is_chief else one for one in callbacks
        ]

    def append_to_logs(self) -> None:
        for callback in self.all:
            if isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True

    @contextmanager
    def saving_plain_model(
        self, compiled: keras.Model, plain: keras.Model, update: Update
    ) -> Iterator[None]:
        """Make callbacks save the unwrapped model, and keep the weights that validation scores."""
        with ExitStack() as stack:
            stack.enter_context(saved_as(compiled, plain, update.averaged_weights))
            for one in self.all:
                if getattr(one, "restore_best_weights", False):
                    hook = update.averaged_weights()(one.on_epoch_end)
                    stack.enter_context(swapped(one, "on_epoch_end", hook))
            yield

    def with_test_hooks(self, validate: Callable[[], dict[str, float]]) -> dict[str, float]:
        for callback in self.all:
            callback.on_test_begin()
        scores = validate()
        for callback in self.all:
            callback.on_test_end({name.removeprefix("val_"): one for name, one in scores.items()})
        return scores

    def read_state(self) -> tuple[States, Arrays]:
        arrays: Arrays = {}

        def as_json(value: Any, name: str) -> Any:
            if isinstance(value, list):
                return [as_json(item, f"{name}/{index}") for index, item in enumerate(value)]
            if isinstance(value, np.ndarray):
                arrays[name] = value
                return name
            return value.item() if isinstance(value, np.number) else value

        states = [
            {key: as_json(value, f"callbacks/{index}/{key}") for key, value in _state(one).items()}
            for index, one in enumerate(self.all)
        ]
        return states, arrays

    def write_state(self, states: States, arrays: Mapping[str, np.ndarray]) -> None:
        def restored(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(restored, value))
            return arrays[value] if isinstance(value, str) else value

        for callback, state in zip(self.all, states, strict=False):
            vars(callback).update({key: restored(value) for key, value in state.items()})


def _state(callback: Callback) -> dict[str, Any]:
    """Public numbers and arrays, such as EarlyStopping's `wait`, `best` and `best_weights`."""
    if isinstance(callback, keras.callbacks.CSVLogger):  # Its state is in its file.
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

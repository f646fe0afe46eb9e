"""The model and data of a call, as files that the run's folder keeps.

Training runs in another process, and so does any later command. Each file is named by its content,
so that `resume=auto` tells one call's inputs from another's.
"""

import hashlib
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.runs.config_file import PYTHON_INPUTS
from gacli.runs.events import Notice
from gacli.runs.files import replacing, writing
from gacli.runs.folder import RunFolder
from gacli.runs.trust import remember, risk_in_file, untrusted

if TYPE_CHECKING:
    import keras

SPLITS = ("train", "validation", "test")
DATA_FORMS = (
    "Give (x, y), (x, y, weights), a tf.data.Dataset or a keras.utils.PyDataset, a dict of those "
    "under 'train', 'validation' and 'test', or a gacli.data.Data. For anything else, write a "
    "function and name it in dataset._target_."
)


@dataclass
class Inputs:
    arguments: list[str] = field(default_factory=list)
    """The overrides that choose the files, whose folder is not yet known."""
    files: dict[str, Callable[[Path], Any]] = field(default_factory=dict)
    """What writes each file, by its name."""
    own_code: dict[str, Any] | None = None
    """The caller's classes and functions in the model, by the names that Keras saves."""
    compiled_model: "keras.Model | None" = None
    """The caller's model, if it has a loss that its file lacks."""
    notices: list[Notice] = field(default_factory=list)

    def add_file(self, key: str, name: str, write: Callable[[Path], Any]) -> None:
        self.arguments.append(f"{key}=/{PYTHON_INPUTS}/{name}")
        self.files[name] = write


def add_model(inputs: Inputs, model: "keras.Model") -> None:
    import keras

    from gacli.assembly.build import COMPILED
    from gacli.compat.layers import sublayers
    from gacli.models.build import check_saves
    from gacli.models.fingerprint import layer_settings

    if not isinstance(model, keras.Model):
        raise UserError(f"model must be a keras.Model, not a {type(model).__name__}.")
    if model.compiled:
        inputs.compiled_model = model if getattr(model, "loss", None) is not None else None
        inputs.notices.append(Notice(COMPILED))
    check_saves(model)
    layers = [model, *sublayers(model)]
    design = _digest([json.dumps([layer_settings(layer) for layer in layers])])
    name = f"model-{design}-{_digest(weight.numpy() for weight in model.weights)}.keras"
    inputs.arguments.append("model=file")
    inputs.add_file("model.path", name, partial(_save_model, model))

    own_code = _own_code(layers)
    if own_code or any(isinstance(layer, keras.layers.Lambda) for layer in layers):
        inputs.own_code = own_code
        inputs.add_file("model.code", f"code-{design}.pkl", partial(_pickle, "model", own_code))


def check_loss(inputs: Inputs, config: Config, folder: RunFolder) -> None:
    """Refuse a compiled loss as the training process would, which never sees it."""
    if inputs.compiled_model is not None and not folder.has_trained():
        from gacli.models.build import check_compiled_loss

        check_compiled_loss(inputs.compiled_model, config)


def _save_model(model: "keras.Model", path: Path) -> None:
    from gacli.compat.compiled import uncompiled

    with uncompiled(model), warnings.catch_warnings():
        # The run builds a model that has no weights yet, from its own seed.
        warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
        model.save(path)


def _own_code(layers: Sequence["keras.Layer"]) -> dict[str, Any]:
    """Find the layers' classes, activations, regularisers and so on that Keras lacks."""
    import keras

    found = {}
    for layer in layers:
        for part in (layer, *vars(layer).values()):
            if inspect.isfunction(part):
                code: Any = part
            elif hasattr(type(part), "get_config"):
                code = type(part)
            else:
                continue
            # Keras wraps each layer's `build`, and saves a lambda's code itself.
            is_saved_by_name = not hasattr(code, "__wrapped__") and code.__name__ != "<lambda>"
            if is_saved_by_name and not str(code.__module__).startswith("keras."):
                found[code.__name__] = found[keras.saving.get_registered_name(code)] = code
    return found


def add_data(inputs: Inputs, data: Any, model: "keras.Model | None" = None) -> None:
    if isinstance(data, tuple | list | Mapping) or _is_stream(data):
        data = _named_splits(data, model)
        if arrays := _plain_arrays(data):
            name = f"data-{_digest(_leaves(arrays))}.npz"
            inputs.arguments.append("dataset=arrays")
            inputs.add_file("dataset.path", name, lambda path: np.savez(path, **arrays))
            return
        content = _digest(_leaves(data))
    else:
        from gacli.data import Data

        if not isinstance(data, Data):
            raise UserError(f"data cannot be a {type(data).__name__}. {DATA_FORMS}")
        content = _digest(split.fingerprint for split in data.splits)
    inputs.arguments.append("dataset._target_=gacli.data.pickled.open_pickled")
    inputs.add_file("dataset.path", f"data-{content}.pkl", partial(_pickle, "data", data))


def _named_splits(data: Any, model: "keras.Model | None") -> dict[str, Any]:
    if not isinstance(data, Mapping):
        is_pair = isinstance(data, tuple | list) and len(data) == 2  # As in `keras.datasets`.
        is_pair = is_pair and all(type(split) is tuple or _is_stream(split) for split in data)
        data = dict(zip(SPLITS, data, strict=False)) if is_pair else {"train": data}
    if "train" not in data:
        raise UserError(f"data has no key 'train'. {DATA_FORMS}")
    splits = {name: value for name, value in data.items() if value is not None or name == "train"}
    for name in [name for name in SPLITS if name in splits]:
        if _is_stream(splits[name]):
            splits[name] = _read_stream(splits[name], name, model)
        elif isinstance(splits[name], tuple | list) and len(splits[name]) in (2, 3):
            splits[name] = _as_split(splits[name], name)
        else:
            raise UserError(f"The {name} data is not (x, y) or (x, y, weights). {DATA_FORMS}")
    return splits


def _is_stream(split: Any) -> bool:
    """Whether it is a `tf.data.Dataset` or a `PyDataset`. Asking does not import TensorFlow."""
    if "tensorflow" not in sys.modules:
        return False
    from gacli.data.python_splits import is_stream

    return is_stream(split)


def _read_stream(split: Any, name: str, model: "keras.Model | None") -> tuple[Any, ...]:
    """A pipeline cannot be pickled, so the run keeps its examples."""
    from gacli.data.python_splits import gives_batches, read_through

    shapes = [tuple(one.shape) for one in getattr(model, "inputs", None) or ()]
    # In doubt it gives batches, as `fit` requires.
    batched = gives_batches(split, shapes[0] if len(shapes) == 1 else None) is not False
    try:
        return read_through(split, name, batched)
    except UserError as error:
        raise UserError(f"data: {error}") from error


def _as_split(parts: Sequence[Any], name: str) -> tuple[Any, ...]:
    """A list of arrays is several inputs or targets, as in Keras, if their lengths allow that."""

    def holds_arrays(part: Any) -> bool:
        return isinstance(part, list) and all(getattr(item, "ndim", 0) for item in part)

    parts = parts[:2] if parts[-1] is None else parts
    nested = _as_arrays(tuple(tuple(part) if holds_arrays(part) else part for part in parts), name)
    lengths = {leaf.shape[:1] for leaf in _leaves(nested) if isinstance(leaf, np.ndarray)}
    return nested if len(lengths) == 1 else _as_arrays(tuple(parts), name)


def _as_arrays(value: Any, split: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_arrays(item, split) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_as_arrays(item, split) for item in value)
    try:
        array = np.asarray(value)
        return np.array(array.tolist()) if array.dtype == object else array  # Pandas gives objects.
    except ValueError as error:
        raise UserError(f"The {split} data has rows of differing length. Pad them.") from error


def _plain_arrays(splits: Mapping[str, Any]) -> dict[str, Any] | None:
    """Put the splits under the names of `dataset=arrays`, if that can hold them."""
    train, validation = splits["train"], splits.get("validation", ())
    is_flat = all(isinstance(array, np.ndarray) for array in (*train, *validation))
    if not is_flat or len(validation) > 2 or splits.keys() - {"train", "validation"}:
        return None
    names = (*("x_train", "y_train", "w_train")[: len(train)], "x_test", "y_test")
    return dict(zip(names, (*train, *validation), strict=False))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = tuple(value.items())
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _digest(values: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for array in map(np.ascontiguousarray, values):
        hasher.update(f"{array.dtype}{array.shape}".encode())
        is_objects = array.dtype == object  # Their bytes are only addresses.
        hasher.update(repr(array.tolist()).encode() if is_objects else array.view("B").data)
    return hasher.hexdigest()[:12]


def _pickle(argument: str, value: Any, path: Path) -> None:
    with path.open("wb") as file:
        try:
            cloudpickle.dump(value, file)
        except OSError:
            raise
        except Exception as error:  # An object's own `__reduce__` may raise anything.
            group = "dataset" if argument == "data" else argument
            raise UserError(
                f"Cannot pickle the {argument} for the training process: {error}. Let its code "
                f"refer to no such object, or build it in a module and name it in {group}._target_."
            ) from error


def match_earlier_inputs(inputs: Inputs, config: Config, folder: RunFolder) -> Config:
    """Refuse other data or layers than the run in `folder` began with."""
    store = folder.path / PYTHON_INPUTS
    for name in [name for name in inputs.files if not (store / name).exists()]:
        kind, design, *_ = name.split("-")
        if kind == "model" and (same := next(store.glob(f"model-{design}-*"), None)):
            # A script that runs again builds its model again, with new random weights.
            del inputs.files[name]
            model = config.model.model_copy(update={"path": same})
            config = config.model_copy(update={"model": model})
            text = "The run began with other weights than this model's, and goes on from its own."
            inputs.notices.append(Notice(text, warning=True))
        elif any(store.glob(f"{kind}-*")):
            raise UserError(
                f"{folder.path} holds a run with other {'data' if kind == 'data' else 'layers'}. "
                "Pass what it began with, or choose another run_dir."
            )
    return config


@contextmanager
def stored(files: Mapping[str, Callable[[Path], Any]], folder: RunFolder) -> Iterator[None]:
    """Write the files that `folder` lacks, and remove them again if no run comes to use them.

    A file that can run code is written again unless this user is known to have written it.
    """
    store, written = folder.path / PYTHON_INPUTS, []
    has_code = any(name.startswith("code-") for name in files)
    try:
        with writing(folder.path):
            for name, write in files.items():
                path = store / name
                runs_code = path.suffix == ".pkl" or (has_code and path.suffix == ".keras")
                if not path.exists():
                    written.append(path)
                elif not (runs_code and untrusted(risk_in_file("", path))):
                    continue
                store.mkdir(parents=True, exist_ok=True)
                with replacing(path) as scratch:
                    write(scratch)
                if runs_code:
                    remember(risk_in_file("", path))
        yield
    finally:
        with suppress(OSError):
            config = folder.config.read_bytes() if folder.config.exists() else b""
            for path in written:
                if path.name.encode() not in config:
                    path.unlink(missing_ok=True)
            store.rmdir()

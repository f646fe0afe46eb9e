"""`model=file`: a saved Keras model, with its weights."""

import json
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras

from gacli.config.schema.models import FileConfig, ModelConfig
from gacli.config.schema.section import Target
from gacli.errors import UserError
from gacli.models.adapting import follow_global_policy
from gacli.models.spec import Problem


def build(config: FileConfig, problem: Problem) -> keras.Model:
    config.check_files()
    model = load(config.path, config.custom_objects, read_code(config))
    follow_global_policy(model)
    return model


def read_code(config: ModelConfig) -> Mapping[str, Any] | None:
    if not (isinstance(config, FileConfig) and config.code):
        return None
    try:
        return pickle.loads(config.code.read_bytes())
    except Exception as error:  # Unpickling imports modules and runs code.
        raise UserError(
            f"model.code: cannot load '{config.code}': {error}. It needs the Python version that "
            "wrote it, and your own modules in import_dir."
        ) from error


def load(
    path: Path, custom_objects: Iterable[str] = (), code: Mapping[str, Any] | None = None
) -> keras.Model:
    """Load without the file's optimizer, loss and metrics. Only `code` turns safe mode off."""
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"'{path}' is not a whole .keras file. Copy it again, or save it again from Keras 3."
        )
    known = {name.rpartition(".")[2]: Target(_target_=name).locate() for name in custom_objects}
    try:
        # An absolute path, which Keras cannot take for an address to download from.
        return keras.saving.load_model(
            path.absolute(), {**(code or {}), **known}, compile=False, safe_mode=code is None
        )
    except Exception as error:  # a damaged file fails in zipfile, json, h5py or Keras
        raise UserError(f"Cannot load '{path}': {explain(error)}") from error


def saved_loss(path: Path) -> Any:
    """The loss that a file was compiled with, as its name or its settings. Nothing is imported."""
    with zipfile.ZipFile(path) as archive:
        compiled = json.loads(archive.read("config.json")).get("compile_config") or {}
    return _described(compiled.get("loss"))


def _described(loss: Any) -> Any:
    if isinstance(loss, list):
        return list(map(_described, loss))
    if not (isinstance(loss, dict) and "class_name" in loss):
        return loss
    settings = loss.get("config")
    if loss["class_name"] == "function":
        return settings
    settings = settings if isinstance(settings, dict) else {}
    name = settings.get("name") or loss["class_name"]
    return SimpleNamespace(name=name, label_smoothing=settings.get("label_smoothing"))


def explain(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        if not isinstance(error, TypeError):  # Keras wraps each level's failure in a TypeError
            break
        error = cause
    # Keras appends the whole config of the layer at fault.
    message = str(error).partition("Full object config")[0].strip()
    if "safe_mode" in message:
        return (
            "it holds Python code, such as a Lambda layer, which gacli does not run from a file. "
            "Build the model in a function, and name that in model._target_."
        )
    if "Could not locate" in message:
        return (
            f"{message.partition('. ')[0]}. Name it in model.custom_objects, "
            "such as model.custom_objects=[my_layers.MyLayer]."
        )
    if "unexpected keyword argument" in message:
        return f"{message[:400]}. Let that class take **kwargs, and pass them to super().__init__."
    return f"{message[:400]} Save it again from Keras 3."

"""Private access to keras-hub's converters of Hugging Face and timm models."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from unittest import mock

import keras


@contextmanager
def recording_tensors() -> Iterator[set[str]]:
    """Collect the names that converters ask safetensors files for. A name may lack its prefix."""
    from keras_hub.src.utils.transformers.safetensor_utils import SafetensorLoader

    names: set[str] = set()
    get_tensor = SafetensorLoader.get_tensor

    def recording(loader: Any, hf_weight_key: str) -> Any:
        names.add(hf_weight_key)
        return get_tensor(loader, hf_weight_key)

    with mock.patch.object(SafetensorLoader, "get_tensor", recording):
        yield names


def load_hidden_head_layers(classifier: keras.Model, folder: str) -> None:
    """Load a timm classifier's head but for its last layer, which may have other classes.

    keras-hub leaves all of a head random, and MobileNet's and VGG's have hidden layers.
    """
    from keras_hub.src.utils.preset_utils import get_preset_loader
    from keras_hub.src.utils.transformers.safetensor_utils import SafetensorLoader

    last = set(map(id, classifier.weights[-2:]))

    class Loader(SafetensorLoader):
        def port_weight(
            self, keras_variable: Any, hf_weight_key: str, hook_fn: Callable | None = None
        ) -> None:
            if id(keras_variable) not in last:
                super().port_weight(keras_variable, hf_weight_key, hook_fn)

    preset = get_preset_loader(folder)
    # MobileNet's converter prints each weight's name.
    with Loader(folder, prefix="") as loader, redirect_stdout(io.StringIO()):
        preset.converter.convert_head(classifier, loader, preset.config)

"""From the `model` group to a Keras model."""

import inspect
import json
from typing import Any

import keras

from gacli.config.schema.models import (
    ApplicationConfig,
    FileConfig,
    ModelConfig,
    TransformerConfig,
)
from gacli.config.schema.section import Target
from gacli.errors import UserError
from gacli.models import application, custom, mixed
from gacli.models.instantiate import describe
from gacli.models.pretrained import Decoder, Encoder, Family, open_family
from gacli.models.spec import Problem

# gacli's step takes the place of these, so a model's own version would never run.
REMEDIES = {
    "train_step": "Move its loss to task.loss or add_loss(), and the rest to a callback",
    "test_step": "Move what it measures to task.metrics",
    "compute_loss": "Move its loss to task.loss, and any extra term to add_loss()",
    "compute_metrics": "Move what it measures to task.metrics",
}


def own_tokenizer(config: ModelConfig, embeds: bool = False) -> Any:
    family = open_family(config)
    return family.tokenizer if family else None


def trained_image_size(config: ModelConfig, family: Family | None) -> tuple[int, int] | None:
    """The height and width that a pretrained network was trained at."""
    if family:
        return family.image_size
    return application.trained_size(config.name) if isinstance(config, ApplicationConfig) else None


def build_model(config: ModelConfig, problem: Problem, family: Family | None = None) -> keras.Model:
    """Build the model. A subclassed one may have no weights until it is first called.

    `family` is the preset of `model=hub`, if the caller has resolved it already.
    """
    if isinstance(config, Target):
        model = custom.build(config, problem)
    else:
        build: Any = family.build if family else Target(_target_=config.target).locate()
        is_mixed = problem.inputs and not isinstance(config, FileConfig)
        model = mixed.build(config, problem, build) if is_mixed else build(config, problem)
    for method, remedy in REMEDIES.items():
        if getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method):
            raise UserError(
                f"{type(model).__name__} has its own {method}(), which gacli cannot split into "
                f"micro-batches and will not bypass. {remedy}; then remove the method."
            )
    return model


def is_known_to_ignore_padding(config: ModelConfig, problem: Problem) -> bool:
    """Whether gacli wrote the network, which then masks what follows a text's last token."""
    is_native = isinstance(open_family(config), Decoder | Encoder)
    return is_native or isinstance(config, TransformerConfig)


def check_saves(model: keras.Model) -> list[str]:
    """Refuse now a model that cannot be written, and return notices if it cannot be read back."""
    try:
        json.dumps(keras.saving.serialize_keras_object(model))
    except Exception as error:
        raise UserError(
            "Keras cannot save this model. Give each class that takes more than numbers and "
            f"strings a get_config() method. {describe(error)}"
        ) from error
    return [
        f"keras.saving.load_model will not read model.keras until {name}.__init__ takes **kwargs "
        "and passes them to super().__init__. gacli's own commands will."
        for name in sorted(
            {type(one).__name__ for one in _rebuilt(model) if _refuses_own_config(one)}
        )
    ]


def _rebuilt(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that loading makes from their configs. A subclass's own code makes its parts."""
    if isinstance(layer, keras.Sequential | keras.Function):
        return [one for inner in layer.layers for one in _rebuilt(inner)]
    return [layer]


def _refuses_own_config(layer: keras.Layer) -> bool:
    kind = type(layer)
    stock = kind.from_config.__module__.startswith("keras.")
    takes = inspect.signature(kind.__init__).parameters.values()
    if not stock or any(one.kind is one.VAR_KEYWORD for one in takes):
        return False
    return not set(layer.get_config()) <= {one.name for one in takes}

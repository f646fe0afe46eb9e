"""From the `model` group to a Keras model."""

import json

import keras

from gacli.config.models import ApplicationConfig, HubConfig, ModelConfig
from gacli.config.section import Target
from gacli.errors import UserError
from gacli.models import application, custom, hub
from gacli.models.problem import Problem
from gacli.models.targets import describe

# gacli's step takes the place of these, so a model's own version would never run.
REMEDIES = {
    "train_step": "Move its loss to task.loss or add_loss(), and the rest to a callback",
    "test_step": "Move what it measures to task.metrics",
    "compute_loss": "Move its loss to task.loss, and any extra term to add_loss()",
    "compute_metrics": "Move what it measures to task.metrics",
}


def own_tokenizer(config: ModelConfig) -> hub.PresetTokenizer | None:
    prepare = hub.preprocessing(config.preset) if isinstance(config, HubConfig) else None
    return prepare if isinstance(prepare, hub.PresetTokenizer) else None


def trained_image_size(config: ModelConfig) -> tuple[int, int] | None:
    if isinstance(config, HubConfig):
        return getattr(hub.preprocessing(config.preset), "image_size", None)
    return application.trained_size(config.name) if isinstance(config, ApplicationConfig) else None


def build_model(config: ModelConfig, problem: Problem) -> keras.Model:
    """The model, which if it is subclassed may have no weights until it is first called."""
    if isinstance(config, Target):
        model = custom.build(config, problem)
    else:
        model = Target(_target_=config.target).locate()(config, problem)
    for method, remedy in REMEDIES.items():
        if getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method):
            raise UserError(
                f"{type(model).__name__} has its own {method}(), which gacli cannot split into "
                f"micro-batches and will not bypass. {remedy}; then remove the method."
            )
    return model


def check_saves(model: keras.Model) -> None:
    """Find out before training, not after it, that the model cannot be written."""
    try:
        json.dumps(keras.saving.serialize_keras_object(model))
    except Exception as error:
        raise UserError(
            "Keras cannot save this model. Give each class that takes more than numbers and "
            f"strings a get_config() method. {describe(error)}"
        ) from error

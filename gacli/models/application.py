"""`model=application`: a network from `keras.applications`, under a new head."""

import sys
from collections.abc import Callable
from typing import Any

import keras

from gacli.config.schema.models import ApplicationConfig
from gacli.errors import UserError
from gacli.messages import did_you_mean
from gacli.models.adapting import as_rgb, resized
from gacli.models.spec import Problem, dropout

# The image size that each network was trained at, where that is not 224.
TRAINED_SIZES = {
    "EfficientNetB1": 240,
    "EfficientNetB2": 260,
    "EfficientNetB3": 300,
    "EfficientNetB4": 380,
    "EfficientNetB5": 456,
    "EfficientNetB6": 528,
    "EfficientNetB7": 600,
    "EfficientNetV2B1": 240,
    "EfficientNetV2B2": 260,
    "EfficientNetV2B3": 300,
    "EfficientNetV2S": 384,
    "EfficientNetV2M": 480,
    "EfficientNetV2L": 480,
    "InceptionResNetV2": 299,
    "InceptionV3": 299,
    "NASNetLarge": 331,
    "Xception": 299,
}


def find(name: str) -> tuple[Callable[..., keras.Model], Callable[..., Any]]:
    """The function that builds a network, and the one that prepares its input."""
    networks = [network for network in dir(keras.applications) if network[0].isupper()]
    if name not in networks:
        suggestion = did_you_mean(name, networks) or f" It has {', '.join(networks)}."
        raise UserError(f"model.name: keras.applications has no '{name}'.{suggestion}")
    make_network = getattr(keras.applications, name)
    # Not every network is listed in its family's public module: MobileNetV3's are not.
    return make_network, sys.modules[make_network.__module__].preprocess_input


def trained_size(name: str) -> tuple[int, int]:
    find(name)  # a mistyped name should not wait for the data
    side = TRAINED_SIZES.get(name, 224)
    return side, side


def build(config: ApplicationConfig, problem: Problem) -> keras.Model:
    make_network, preprocess = find(config.name)
    inputs = problem.input()
    images = as_rgb(inputs, problem, "application")

    def network_for(size: tuple[int, ...]) -> keras.Model:
        weights = "imagenet" if config.pretrained else None
        return make_network(include_top=False, weights=weights, input_shape=(*size, 3))

    try:
        try:
            network = network_for(images.shape[1:3])
        except ValueError:  # below the network's least size, or its weights need one size
            images = resized(images, trained_size(config.name))
            network = network_for(images.shape[1:3])
    except Exception as error:  # Keras raises a bare Exception when a download fails
        if not config.pretrained:
            raise
        raise UserError(
            f"Cannot get the ImageNet weights of {config.name}: {error}. Connect once, or copy "
            "that file into ~/.keras/models, or set model.pretrained=false."
        ) from error

    backbone = keras.Model(network.input, network.output, name="backbone")
    x = backbone(preprocess(images * 255.0))
    x = keras.layers.GlobalAveragePooling2D(name="pool")(x)
    x = dropout(x, config.dropout, "head_dropout")
    return keras.Model(inputs, problem.head(x), name="application")

"""The layers inside a model. Keras's public `layers` stops at a layer that is not a model."""

import keras


def sublayers(model: keras.Layer) -> list[keras.Layer]:
    """Every layer inside `model`, at any depth, once, each before those that it holds."""
    found: dict[int, keras.Layer] = {}
    for child in model._flatten_layers(include_self=False, recursive=False):
        found |= {id(layer): layer for layer in (child, *sublayers(child))}
    return list(found.values())

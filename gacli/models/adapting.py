"""Fits a network that was built elsewhere to a run: to its images, and to its precision."""

import keras

from gacli.compat.layers import sublayers
from gacli.errors import UserError
from gacli.models.spec import Problem

# Others (float64, pure float16, quantised) store their weights differently, and stay as they are.
FLOAT32_WEIGHTS = {"float32", "mixed_float16", "mixed_bfloat16"}


def as_rgb(inputs: keras.KerasTensor, problem: Problem, model: str) -> keras.KerasTensor:
    images = problem.with_channels(inputs, model)
    channels = images.shape[-1]
    if channels not in (1, 3):
        raise UserError(
            f"model={model} takes grey or RGB images with the channels last, but an example has "
            f"shape {problem.input_shape}. Use model=cnn or model=resnet for other channels."
        )
    return images if channels == 3 else keras.ops.repeat(images, 3, axis=-1)


def resized(images: keras.KerasTensor, size: tuple[int, int]) -> keras.KerasTensor:
    if tuple(images.shape[1:3]) == size:
        return images
    return keras.layers.Resizing(*size, dtype="float32", name="resize")(images)


def follow_global_policy(model: keras.Model) -> None:
    """Give the layers the global dtype policy, in place of the one that they were built under."""
    policy = keras.config.dtype_policy().name
    layers = [model, *sublayers(model)]
    weighted = [
        index
        for index, layer in enumerate(layers)
        if layer.weights and not any(inner.weights for inner in sublayers(layer))
    ]
    # The last layer with weights and all that follow it stay in float32, unless that is everything.
    head = weighted[-1] if len(weighted) > 1 else max(weighted, default=0) + 1
    for index, layer in enumerate(layers):
        if layer.dtype_policy.name in FLOAT32_WEIGHTS and not isinstance(
            layer, keras.layers.InputLayer
        ):
            layer.dtype_policy = policy if index < head else "float32"

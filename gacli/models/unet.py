"""`model=unet`: a U-Net (Ronneberger et al., 2015), for an output at each pixel."""

import keras
from keras import layers

from gacli.config.schema.models import UnetConfig
from gacli.errors import UserError
from gacli.models.spec import Problem, dropout
from gacli.structure import GraphBlock, Structure, declare


def build(config: UnetConfig, problem: Problem) -> keras.Model:
    inputs = problem.input()
    x, shape = problem.with_channels(inputs, "unet"), problem.output_shape
    if shape[:2] != x.shape[1:3] or len(shape) > 3:
        raise UserError(
            f"model=unet gives an output for each pixel, but the task needs shape {shape} for an "
            f"image of shape {problem.input_shape}. Use data with masks, or model=cnn or resnet."
        )
    skips, blocks = [], []

    def convolutions(x: keras.KerasTensor, filters: int, name: str) -> keras.KerasTensor:
        for part in (f"{name}_a", f"{name}_b"):
            blocks.append(GraphBlock(x, x := normalized_conv(x, filters, part)))
        return x

    for level, filters in enumerate(config.filters[:-1], start=1):
        skips.append(x := convolutions(x, filters, f"down{level}"))
        x = layers.MaxPooling2D(padding="same", name=f"down{level}_pool")(x)
    x = dropout(convolutions(x, config.filters[-1], "bottom"), config.dropout, "bottom_dropout")
    for level, skip in reversed(list(enumerate(skips, start=1))):
        x = convolutions(joined(x, skip, f"up{level}"), skip.shape[-1], f"up{level}")
    outputs = layers.Conv2D((*shape, 1)[2], 1, dtype="float32", name="head")(x)
    return declare(keras.Model(inputs, outputs, name="unet"), Structure(blocks=blocks))


def normalized_conv(x: keras.KerasTensor, filters: int, name: str) -> keras.KerasTensor:
    options = {"padding": "same", "use_bias": False, "kernel_initializer": "he_normal"}
    x = layers.Conv2D(filters, 3, name=f"{name}_conv", **options)(x)
    # Each image is normalised alone, so a micro-batch of one trains the same weights.
    x = layers.GroupNormalization(groups=1, name=f"{name}_norm")(x)
    return layers.ReLU(name=f"{name}_relu")(x)


def joined(x: keras.KerasTensor, skip: keras.KerasTensor, name: str) -> keras.KerasTensor:
    """Double the size of `x`, and concatenate the features of that size from the way down."""
    x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2, name=f"{name}_grow")(x)
    # Pooling rounded an odd side up, which leaves one line too many now.
    extra = [(0, x.shape[axis] - skip.shape[axis]) for axis in (1, 2)]
    if x.shape != skip.shape:
        x = layers.Cropping2D(extra, name=f"{name}_crop")(x)
    return layers.Concatenate(name=f"{name}_join")([skip, x])

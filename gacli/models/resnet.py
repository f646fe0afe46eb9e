"""`model=resnet`: a small residual network with batch norm."""

import keras
from keras import layers

from gacli.config.schema.models import ResnetConfig
from gacli.models.spec import Problem, dropout
from gacli.structure import GraphBlock, Structure, declare

# Keras's 0.99 leaves the moving statistics far behind for the first several hundred steps.
MOMENTUM = 0.9


def build(config: ResnetConfig, problem: Problem) -> keras.Model:
    inputs = problem.input()
    x = problem.with_channels(inputs, "resnet")
    x = layers.ReLU(name="stem_relu")(normalized_conv(x, config.filters[0], 3, 1, "stem"))
    blocks = []
    for stage, filters in enumerate(config.filters, start=1):
        for block in range(1, config.blocks + 1):
            strides = 2 if stage > 1 and block == 1 else 1
            name = f"stage{stage}_block{block}"
            blocks.append(GraphBlock(x, x := residual_block(x, filters, strides, name)))
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    x = dropout(x, config.dropout, "head_dropout")
    return declare(keras.Model(inputs, problem.head(x), name="resnet"), Structure(blocks=blocks))


def residual_block(
    x: keras.KerasTensor, filters: int, strides: int, name: str
) -> keras.KerasTensor:
    shortcut = x if strides == 1 else normalized_conv(x, filters, 1, strides, f"{name}_shortcut")
    x = layers.ReLU(name=f"{name}_a_relu")(normalized_conv(x, filters, 3, strides, f"{name}_a"))
    x = normalized_conv(x, filters, 3, 1, f"{name}_b")
    return layers.ReLU(name=f"{name}_relu")(layers.Add(name=f"{name}_add")([shortcut, x]))


def normalized_conv(
    x: keras.KerasTensor, filters: int, size: int, strides: int, name: str
) -> keras.KerasTensor:
    # A bias before batch norm has a true gradient of zero, and Adam would magnify its rounding.
    x = layers.Conv2D(
        filters,
        size,
        strides,
        padding="same",
        use_bias=False,
        kernel_initializer="he_normal",
        name=f"{name}_conv",
    )(x)
    return layers.BatchNormalization(momentum=MOMENTUM, name=f"{name}_norm")(x)

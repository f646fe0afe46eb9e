"""`model=cnn`: convolutions with max pooling, then dense layers."""

import keras
from keras import layers

from gacli.config.schema.models import CnnConfig
from gacli.errors import UserError
from gacli.models.spec import Problem, dropout
from gacli.structure import GraphBlock, Structure, declare


def build(config: CnnConfig, problem: Problem) -> keras.Model:
    inputs = problem.input()
    x = problem.with_channels(inputs, "cnn")
    lost_pixels = config.kernel_size - 1 if config.padding == "valid" else 0
    blocks = []
    for number, filters in enumerate(config.filters, start=1):
        if min(x.shape[1:3]) - lost_pixels < 2:
            raise UserError(
                f"Images of shape {problem.input_shape} are too small for convolution {number} "
                "of model=cnn. Shorten model.filters, or set model.padding=same."
            )
        convolved = layers.Conv2D(
            filters,
            config.kernel_size,
            padding=config.padding,
            activation="relu",
            name=f"conv{number}",
        )(x)
        blocks.append(GraphBlock(x, x := layers.MaxPooling2D(name=f"pool{number}")(convolved)))
    x = layers.Flatten(name="flatten")(x)
    for number, width in enumerate(config.hidden, start=1):
        dense = layers.Dense(width, activation="relu", name=f"dense{number}")
        blocks.append(GraphBlock(x, x := dense(dropout(x, config.dropout, f"dropout{number}"))))
    x = dropout(x, config.dropout, "head_dropout")
    # A single block would be computed again at once, which saves no memory.
    structure = Structure(blocks=blocks if len(blocks) > 1 else ())
    return declare(keras.Model(inputs, problem.head(x), name="cnn"), structure)

"""`model=mlp`: dense layers over the flattened input."""

import keras
from keras import layers

from gacli.config.schema.models import MlpConfig
from gacli.errors import UserError
from gacli.models.spec import Problem, dropout
from gacli.structure import GraphBlock, Structure, declare


def build(config: MlpConfig, problem: Problem) -> keras.Model:
    if problem.causal:
        raise UserError(
            "model=mlp sees the whole sequence at once, and with it the tokens that it should "
            "predict. Use model=transformer for task=language_model."
        )
    if problem.pad_id is not None:
        raise UserError("model=mlp takes numbers, but the data is text. Use model=transformer.")
    inputs = problem.input()
    x = layers.Flatten(name="flatten")(inputs)
    if "float" not in problem.input_dtype:
        x = keras.ops.cast(x, "float32")
    blocks = []
    for number, width in enumerate(config.hidden, start=1):
        start = x
        x = layers.Dense(width, activation="relu", name=f"dense{number}")(x)
        x = dropout(x, config.dropout, f"dropout{number}")
        blocks.append(GraphBlock(start, x))
    # A single block would be computed again at once, which saves no memory.
    structure = Structure(blocks=blocks if len(blocks) > 1 else ())
    return declare(keras.Model(inputs, problem.head(x), name="mlp"), structure)

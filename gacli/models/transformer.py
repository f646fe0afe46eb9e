"""`model=transformer`: a small causal model over tokens."""

import keras
from keras import layers, ops

from gacli.config.schema.models import TransformerConfig
from gacli.errors import UserError
from gacli.models.spec import Problem, dropout
from gacli.structure import GraphBlock, Structure, declare


def build(config: TransformerConfig, problem: Problem) -> keras.Model:
    if len(problem.input_shape) != 1 or problem.vocabulary_size is None:
        raise UserError(
            "model=transformer takes a sequence of integer tokens, but an example is "
            f"{problem.input_dtype} of shape {problem.input_shape}. Use dataset=text, or "
            "dataset=arrays with a row of tokens per example."
        )
    (length,) = problem.input_shape
    vocabulary_size = config.vocabulary_size or problem.vocabulary_size
    if vocabulary_size < problem.vocabulary_size:
        raise UserError(
            f"The data has tokens up to {problem.vocabulary_size - 1}, but model.vocabulary_size "
            f"is {vocabulary_size}. Raise it, or leave it unset."
        )

    tokens = problem.input()
    positions = ops.cumsum(ops.ones_like(tokens, dtype="int32"), axis=1) - 1
    x = layers.Embedding(vocabulary_size, config.width, name="token_embedding")(tokens)
    x += layers.Embedding(length, config.width, name="position_embedding")(positions)
    blocks = []
    for number in range(1, config.layers + 1):
        blocks.append(GraphBlock(x, x := block(x, config, f"block{number}")))
    x = layers.LayerNormalization(name="final_norm")(x)

    head = None
    if problem.causal or problem.output_shape[:-1] == (length,):  # a target for each token
        units = vocabulary_size if problem.causal else problem.output_shape[-1]
        head = layers.Dense(units, dtype="float32", name="head")
        outputs = head(x)
    else:
        outputs = problem.head(mean_over_tokens(x, tokens, problem.pad_id))
    structure = Structure(blocks=blocks, head=head, ignores_padding=True)
    return declare(keras.Model(tokens, outputs, name="transformer"), structure)


def block(x: keras.KerasTensor, config: TransformerConfig, name: str) -> keras.KerasTensor:
    # Padding is on the right, so the causal mask already hides it from every real token.
    normalized = layers.LayerNormalization(name=f"{name}_attention_norm")(x)
    attended = layers.MultiHeadAttention(
        config.heads,
        config.width // config.heads,
        dropout=config.dropout,
        # The key bias has a true gradient of zero, and Adam would magnify its rounding.
        use_bias=False,
        name=f"{name}_attention",
    )(normalized, normalized, use_causal_mask=True)
    x += dropout(attended, config.dropout, f"{name}_attention_dropout")

    hidden_width = config.feed_forward_width or 4 * config.width
    hidden = layers.LayerNormalization(name=f"{name}_feed_forward_norm")(x)
    hidden = layers.Dense(hidden_width, activation="gelu", name=f"{name}_expand")(hidden)
    hidden = layers.Dense(config.width, name=f"{name}_project")(hidden)
    return x + dropout(hidden, config.dropout, f"{name}_feed_forward_dropout")


def mean_over_tokens(
    x: keras.KerasTensor, tokens: keras.KerasTensor, pad_id: int | None
) -> keras.KerasTensor:
    x = ops.cast(x, "float32")
    if pad_id is None:
        return ops.mean(x, axis=1)
    real = ops.expand_dims(ops.cast(ops.not_equal(tokens, pad_id), "float32"), -1)
    # Keras's masked pooling divides by zero on a row that is all padding.
    return ops.sum(x * real, axis=1) / ops.maximum(ops.sum(real, axis=1), 1.0)

"""`loss_chunk_tokens`: whether a language model's loss may take its logits in chunks."""

import keras

from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.tasks.logits import TokenCrossEntropy
from gacli.tasks.rewards import Rewards

REMEDY = "Set loss_chunk_tokens=auto, which forms whole logits where they are needed."


def set_chunks(config: Config, model: keras.Model, loss: keras.Loss) -> None:
    """Call it before the model is traced."""
    reader = None if isinstance(model, Rewards) else _reader_of_whole_logits(config)
    if reader and isinstance(config.loss_chunk_tokens, int):
        raise UserError(
            f"loss_chunk_tokens={config.loss_chunk_tokens}: {reader} needs whole logits. {REMEDY}"
        )
    if token_loss := _token_loss(model, loss):
        token_loss.chunk_tokens = None if reader else config.loss_chunk_tokens


def traced_chunk(config: Config, model: keras.Model, loss: keras.Loss) -> tuple[int, int] | None:
    """The shape of a chunk's logits in the model's trace, or None if they were whole."""
    token_loss = _token_loss(model, loss)
    shape = token_loss.chunk_shape if token_loss else None
    if shape is None and isinstance(config.loss_chunk_tokens, int):
        raise UserError(
            f"loss_chunk_tokens={config.loss_chunk_tokens}: the model does not end in a linear "
            f"layer, with at most a bias, a scale, a soft cap or a softmax after it. {REMEDY}"
        )
    return shape


def _token_loss(model: keras.Model, loss: keras.Loss) -> TokenCrossEntropy | None:
    if isinstance(model, Rewards):
        return model.cross_entropy
    return loss if isinstance(loss, TokenCrossEntropy) else None


def _reader_of_whole_logits(config: Config) -> str | None:
    task = config.task
    readers = {
        "task.loss": task.loss,
        "task.metrics": task.metrics,
        "task.loss_scope=batch": task.loss_scope == "batch",
    }
    return next((key for key, is_set in readers.items() if is_set), None)

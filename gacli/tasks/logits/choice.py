"""`loss_chunk_tokens`: whether a language model's loss may take its logits in chunks."""

import keras

from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.tasks import make_task

REMEDY = "Set loss_chunk_tokens=auto, which forms whole logits where they are needed."


def set_chunks(config: Config, model: keras.Model, loss: keras.Loss) -> None:
    """Give the task's loss its chunk size. Call it before the model is traced."""
    task = make_task(config.task)
    reader = task.whole_logits_reader()
    if reader and isinstance(config.loss_chunk_tokens, int):
        raise UserError(
            f"loss_chunk_tokens={config.loss_chunk_tokens}: {reader} needs whole logits. {REMEDY}"
        )
    if token_loss := task.token_loss(model, loss):
        token_loss.chunk_tokens = None if reader else config.loss_chunk_tokens
        token_loss.watch_head_of(model)


def traced_chunk(config: Config, model: keras.Model, loss: keras.Loss) -> tuple[int, int] | None:
    """The shape of a chunk's logits in the model's trace, or None if they were whole."""
    token_loss = make_task(config.task).token_loss(model, loss)
    shape = token_loss.chunk_shape if token_loss else None
    if shape is None and isinstance(config.loss_chunk_tokens, int):
        raise UserError(
            f"loss_chunk_tokens={config.loss_chunk_tokens}: the model does not end in a linear "
            f"layer, with at most a bias, a scale, a soft cap or a softmax after it. {REMEDY}"
        )
    return shape

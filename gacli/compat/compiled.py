"""What `compile` attaches to a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from gacli.compat.variables import swapped


class LossCall(NamedTuple):
    loss: keras.Loss
    factor: float
    targets: Any
    predictions: Any
    sample_weight: tf.Tensor | None


def compiled_losses(model: keras.Model) -> list[tuple[keras.Loss, float]]:
    """Each loss of a built model, and its weight in the total, in the order of `loss_calls`."""
    entries = model._compile_loss._flat_losses if model._compile_loss else []
    return [(one.loss, 1.0 if one.loss_weights is None else one.loss_weights) for one in entries]


def give_loss_all_outputs(model: keras.Model) -> None:
    """Make a model's single loss get nested outputs whole. Keras would call it for each leaf.

    Of a dict of losses, each gets the target of its name, and the output of its name or place.
    """
    compiled = model._compile_loss
    if isinstance(model.loss, Mapping):
        names = list(model.loss)

        def call(y: Any, y_pred: Any, weight: Any) -> Any:
            outputs = (
                y_pred if isinstance(y_pred, Mapping) else dict(zip(names, y_pred, strict=True))
            )
            losses = compiled._flat_losses
            return sum(one.loss(y[one.name], outputs[one.name], weight) for one in losses)

        compiled._flat_losses = [compiled.Loss((), model.loss[name], None, name) for name in names]
        compiled.call, compiled.built = call, True
        return
    compiled._flat_losses = [compiled.Loss((), model.loss, None, model.loss.name)]
    compiled.call = lambda *arguments: compiled._flat_losses[0].loss(*arguments)
    compiled.built = True


def loss_calls(model: keras.Model, y: Any, y_pred: Any, sample_weight: Any) -> list[LossCall]:
    """Let Keras match the compiled losses to the outputs, and return the calls it would make."""
    compiled, calls = model._compile_loss, []
    if compiled is None:
        return []

    def recording(entry: Any) -> Any:
        def record(targets: Any, predictions: Any, weight: Any) -> float:
            factor = 1.0 if entry.loss_weights is None else entry.loss_weights
            calls.append(LossCall(entry.loss, factor, targets, predictions, weight))
            return 0.0

        return entry._replace(loss=record)

    with (
        swapped(compiled, "_flat_losses", [recording(entry) for entry in compiled._flat_losses]),
        swapped(compiled, "_metrics", [None] * len(compiled._flat_losses)),
    ):
        compiled(y, y_pred, sample_weight)
    return calls


def loss_trackers(model: keras.Model) -> tuple[keras.Metric, list[keras.Metric]]:
    """The metrics behind the logged `loss` and, with several outputs, each `<output>_loss`."""
    return model._loss_tracker, model._compile_loss.metrics if model._compile_loss else []


def build_compiled(model: keras.Model, batch: Any) -> None:
    """Build the model, losses, metrics and optimizer from a batch's tensors or specs."""
    model._symbolic_build(data_batch=batch)


@contextmanager
def uncompiled(model: keras.Model) -> Iterator[None]:
    """Hide the optimizer, losses and metrics, so that a saved file holds none of them."""
    with ExitStack() as stack:
        stack.enter_context(swapped(model, "compiled", False))
        for name in ("optimizer", "loss", "_compile_loss", "_compile_metrics", "_loss_tracker"):
            if hasattr(model, name):  # A model that was never compiled lacks some of them.
                stack.enter_context(swapped(model, name, None))
        yield


@contextmanager
def saved_as(
    compiled: keras.Model, plain: keras.Model, around: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Make the files that `compiled` writes and reads those of `plain`, uncompiled.

    Each write happens inside `around()`.
    """

    def on_plain(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if name == "load_weights" else around(), uncompiled(plain):
                return getattr(type(plain), name)(plain, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in ("save", "save_weights", "load_weights"):
            stack.enter_context(swapped(compiled, name, on_plain(name)))
        yield

"""Makes Keras's `fit` run a loop that is written elsewhere, with the user's callbacks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import keras
from keras.callbacks import Callback, LambdaCallback
from keras.src.backend.tensorflow import trainer
from keras.src.utils import python_utils

from gacli.compat.variables import swapped


class Hook(NamedTuple):
    """A point in a loop at which `fit` is to call the callbacks."""

    name: Literal["train_begin", "epoch_begin", "batch_begin", "batch_end", "epoch_end"]
    batches: range = range(0)
    """The steps that follow `batch_begin`, numbered within their epoch."""
    logs: Mapping[str, float] = {}


def fit_loop(
    model: keras.Model,
    loop: Iterator[Hook],
    callbacks: Sequence[Callback],
    *,
    epochs: range,
    steps_per_epoch: int,
    before_train_end: Callable[[], None],
) -> None:
    """Run the model's `fit`, and resume `loop` each time that the callbacks have had its hook.

    `before_train_end` is called before each callback's `on_train_end`.
    """
    pending: Hook | None = next(loop)

    def resume(after: str) -> None:
        nonlocal pending
        if pending and pending.name == after:
            pending = next(loop, None)

    def calls() -> Iterator[tuple[int, int, None]]:
        while pending and pending.name == "batch_begin":
            yield pending.batches[0], pending.batches[-1], None

    def logs() -> dict[str, float]:
        return dict(pending.logs) if pending else {}

    def train_function(_: None) -> dict[str, float]:
        resume("batch_begin")
        return logs()

    first = LambdaCallback(on_epoch_end=lambda _, shown: shown.update(logs()))
    ending = LambdaCallback(on_train_end=lambda _: before_train_end())

    class Last(Callback):
        def on_train_begin(self, logs: Any = None) -> None:
            resume("train_begin")

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            resume("epoch_begin")

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            resume("batch_end")

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            resume("epoch_end")

    fit_calls(
        model,
        Calls(calls, steps_per_epoch),
        train_function,
        initial_epoch=epochs.start,
        epochs=epochs.stop,
        callbacks=[first, *(each for one in callbacks for each in (ending, one)), Last()],
    )


@dataclass
class Calls:
    """Replaces `fit`'s epoch iterator, which cannot start mid-epoch or vary a call's length."""

    of_epoch: Callable[[], Iterator[tuple[int, int, Any]]]
    """Yields each call's first and last step in the epoch, and the train function's argument."""
    num_batches: int

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        return self.of_epoch()

    def reset(self) -> None:
        """`fit` calls this after peeking at the data, which it does not do here."""

    def catch_stop_iteration(self) -> AbstractContextManager[None]:
        return nullcontext()


def fit_calls(
    model: keras.Model, calls: Calls, train_function: Callable[[Any], dict], **options: Any
) -> None:
    """Run a built model's own `fit` over `calls`.

    Keras's symbolic build and its train function both crash under multi-worker strategies.
    """
    stock = trainer.TFEpochIterator

    def epoch_iterator(x: Any, **rest: Any) -> Any:
        # A callback may call `evaluate` or `predict` on data of its own.
        return x if x is calls else stock(x=x, **rest)

    with (
        swapped(trainer, "TFEpochIterator", epoch_iterator),
        swapped(model, "_maybe_symbolic_build", lambda **_: None),
        swapped(model, "train_function", train_function),
    ):
        model.fit(calls, verbose=0, **options)


def watches_batches(callback: keras.callbacks.Callback) -> bool:
    hooks = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
    return not all(python_utils.is_default(getattr(callback, hook)) for hook in hooks)

"""Times a run: its throughput, the length of a call, its checkpoints, and the profiler's trace."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from gacli.errors import UserError
from gacli.layout.token_plan import TokenCount

# Long enough to hide Python's cost per call, and short enough for a stop to feel immediate.
_SECONDS_PER_CALL = 0.25
_CHECKPOINT_SHARE = 0.01


class Timers:
    def __init__(
        self, checkpoint_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self._least_interval = checkpoint_seconds
        self._next_checkpoint = self._clock() + checkpoint_seconds
        self.steps_per_call = 1
        self._compile_seconds: float | None = None
        self._first_examples = self._examples = 0
        self._first_tokens = self._tokens = self._padded_tokens = 0
        self.training_seconds = self._input_seconds = self._checkpoint_seconds = 0.0
        self._since = self._clock()

    def add_call(
        self,
        steps: int,
        examples: int,
        seconds: float,
        input_seconds: float,
        tokens: TokenCount | None = None,
        compiles: bool = False,
    ) -> None:
        """Count a call, with all that happened since the last one. The first always `compiles`."""
        now, tokens = self._clock(), tokens or TokenCount()
        self._padded_tokens += tokens.padded
        if self._compile_seconds is None or compiles:
            self._compile_seconds = (self._compile_seconds or 0) + seconds
            self._first_examples += examples
            self._first_tokens += tokens.real
        else:
            self._tokens += tokens.real
            self._examples += examples
            self.training_seconds += now - self._since
            self._input_seconds += input_seconds
            self.steps_per_call = max(1, int(_SECONDS_PER_CALL * steps / seconds))
        self._since = now

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave validation out of the training time, which does include logs and checkpoints."""
        start = self._clock()
        yield
        self._since += self._clock() - start

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        start = self._clock()
        yield
        now = self._clock()
        self._checkpoint_seconds += now - start
        self._next_checkpoint = now + max(self._least_interval, (now - start) / _CHECKPOINT_SHARE)

    @property
    def checkpoint_is_due(self) -> bool:
        return self._clock() >= self._next_checkpoint

    @property
    def examples_per_second(self) -> float:
        return self._rate(self._examples, self._first_examples)

    def _rate(self, count: int, while_compiling: int) -> float:
        if self._examples:
            return count / self.training_seconds
        return while_compiling / self._compile_seconds if self._compile_seconds else 0.0

    @property
    def input_wait_share(self) -> float | None:
        return self._input_seconds / self.training_seconds if self.training_seconds else None

    def figures(self) -> dict[str, Any]:
        """The figures for `result.json`. A process that ran no step has none."""
        if self._compile_seconds is None:
            return {}
        of_text = {}
        if self._padded_tokens:
            of_text = {
                "tokens_per_second": self._rate(self._tokens, self._first_tokens),
                "padding_share": 1 - (self._tokens + self._first_tokens) / self._padded_tokens,
            }
        return of_text | {
            "examples_per_second": self.examples_per_second,
            "compile_seconds": self._compile_seconds,
            "training_seconds": self.training_seconds,
            "checkpoint_seconds": self._checkpoint_seconds,
            "input_wait_share": self.input_wait_share,
        }


class Profiler:
    """Takes a TensorFlow profiler trace over `profile.steps`."""

    def __init__(
        self, steps: tuple[int, int] | None, total_steps: int, folder: Path | None
    ) -> None:
        """A worker without a folder traces nothing, but ends its calls at the same steps."""
        if steps and steps[1] > total_steps:
            raise UserError(
                f"profile.steps={list(steps)} ends after the run, which has {total_steps} steps. "
                "Choose earlier steps."
            )
        self._traced = range(steps[0] - 1, steps[1]) if steps else range(0)
        self._folder = folder
        self._running = False

    def boundaries_after(self, done: int) -> list[int]:
        """The steps still ahead at which a call must end."""
        return [edge for edge in (self._traced.start, self._traced.stop) if edge > done]

    def update(self, done: int) -> None:
        """Start or stop, now that this many steps are done."""
        if done not in self._traced:
            self.stop()
        elif self._folder and not self._running:
            tf.profiler.experimental.start(str(self._folder))
            self._running = True

    def stop(self) -> None:
        if self._running:
            self._running = False
            tf.profiler.experimental.stop()

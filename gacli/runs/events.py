"""What a worker process reports to its supervisor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, Protocol

from gacli.errors import GacliError


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Started:
    """The config, data and model have passed every check, and the first step is next."""

    sentence: str
    """The start-up line that gives the batch arithmetic."""
    step: int
    total_steps: int
    auto_attempt: int | None = None
    """Under `accum_steps=auto`, the number of this attempt."""


@dataclass(frozen=True)
class Progress:
    """The run has advanced. This is sent a few times a second at most."""

    step: int
    epoch: int
    loss: float
    examples_per_second: float


@dataclass(frozen=True)
class LoggedMetrics:
    """An epoch or a validation has ended."""

    step: int
    epoch: int
    metrics: Mapping[str, float]


Event = Notice | Started | Progress | LoggedMetrics


class Channel(Protocol):
    """The trainer's connection to its supervisor."""

    def send(self, event: Event) -> None: ...

    def stop_requested(self) -> bool:
        """Whether to checkpoint and end as `interrupted` after the current step."""

    def should_prune(self, logged: LoggedMetrics) -> bool:
        """Whether to end the run as `finished`. It is asked after each validation but the last."""

    def set_segfault_error(self, error: GacliError | None) -> None:
        """Set the error to report if the process gets SIGSEGV. None clears it."""


class WorkerChannel(Channel, Protocol):
    def abort(self, error: GacliError) -> NoReturn:
        """End the process from any thread, even if the main one is stuck in a collective."""

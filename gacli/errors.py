"""Failures that gacli can explain. Each is shown as its message, without a traceback."""

from collections.abc import Sequence
from typing import Any

from gacli.safe_text import shown


class GacliError(Exception):
    """The run or the check failed. The message gives the cause and the remedy."""

    exit_code = 1

    def __str__(self) -> str:
        """The message may quote a user's cell or a URI, and goes to terminals and logs."""
        return shown(super().__str__())


class UserError(GacliError):
    """Bad config or input."""

    exit_code = 2


class Diverged(GacliError):
    """A loss or gradient was not finite. A restart would meet it again."""


class OutOfMemory(GacliError):
    """A step did not fit on the device."""

    def __init__(self, message: str, next_plan: Sequence[Any] | None = None) -> None:
        super().__init__(message)
        # The fields of the next `AutoPlan`; None without `accum_steps=auto`, or if none would help.
        self.next_plan = next_plan


class WorkerLost(GacliError):
    """Another worker of the cluster died, was cut off or never arrived."""

    def __init__(self, message: str, ended: bool = False) -> None:
        super().__init__(message)
        # Whether its process is known to have ended, rather than to be out of reach.
        self.ended = ended

"""Failures that gacli can explain. Each is shown as its message, without a traceback."""

import difflib
from collections.abc import Iterable


class GacliError(Exception):
    """The run or the check failed. The message gives the cause and the remedy."""

    exit_code = 1


class UserError(GacliError):
    """Bad config or input."""

    exit_code = 2


class Diverged(GacliError):
    """A loss or gradient was not finite. A restart would meet it again."""


class OutOfMemory(GacliError):
    """A step did not fit on the device."""

    def __init__(self, message: str, finer_accum_steps: int | None = None) -> None:
        super().__init__(message)
        # The next split to try; None when no finer split would help.
        self.finer_accum_steps = finer_accum_steps


class WorkerLost(GacliError):
    """Another worker of the cluster died, was cut off or never arrived."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest known word, or "" when none is close."""
    closest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{closest[0]}'?" if closest else ""

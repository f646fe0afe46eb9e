"""Signals become a request to stop, which each job honours after its current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Schedulers send these ahead of a time limit or a preemption. submitit asks Slurm for SIGUSR2.
SCHEDULER_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Stop:
    """A flag that any number of jobs may share. It takes no lock, so a handler can set it."""

    def __init__(self) -> None:
        self.requested = False
        self.at_once = False
        """Whether to end without waiting for a checkpoint."""
        self.exit_code = 128 + signal.SIGTERM

    def request(self, number: int = signal.SIGTERM) -> None:
        if not self.requested:
            self.exit_code = 128 + number
            self.requested = True
        elif number == signal.SIGINT:
            # Schedulers often repeat SIGTERM, so only a repeated Ctrl-C is urgent.
            self.at_once = True


@contextmanager
def stop_on_signals() -> Iterator[Stop]:
    stop, received = Stop(), set()

    def handle(number: int, _: object) -> None:
        received.add(number)
        stop.request(number)

    numbers = [signal.SIGINT, *SCHEDULER_SIGNALS]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    # submitit's own handler requeues the job, which is safe now that it has a checkpoint.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        if number in received and callable(before[number]):
            signal.raise_signal(number)

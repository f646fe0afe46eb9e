"""One attempt at a job: start its processes, pass on what they say, and see them all end."""

import queue
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from typing import IO

from gacli.config.order import Order
from gacli.errors import OutOfMemory, WorkerLost
from gacli.launch.child import STOP, Crashed, Ended, PruneQuestion
from gacli.launch.process import Child, Inbox
from gacli.launch.signals import Stop
from gacli.runs.events import Event, Notice, Scored, Started

INTERRUPTED = Ended(value="interrupted")


@dataclass(kw_only=True)
class Supervisor:
    on_event: Callable[[Event], None]
    stop: Stop
    log: IO[bytes]
    should_prune: Callable[[Scored], bool] | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    held: Sequence[int] = ()
    """Descriptors of locks, which the training processes hold too."""
    started: bool = field(default=False, init=False)
    """Whether any attempt has passed every check."""
    _waiting: list[Notice] = field(default_factory=list, init=False)
    _said: set[Notice] = field(default_factory=set, init=False)

    def run(self, order: Order, notices: Sequence[Notice] = ()) -> Ended:
        """Try until the job ends for good: a crash and a lack of memory may earn another try.

        The notices follow the run's opening sentence.
        """
        self._waiting = list(notices)
        restarts = 0
        while not self.stop.requested:
            ended = self._attempt(order)
            error, allowed = ended.error, order.config.max_restarts
            finer = error.finer_accum_steps if isinstance(error, OutOfMemory) else None
            if finer and order.config.accum_steps == "auto":
                order = replace(order, accum_steps=finer, fitted_on=None)
                self.on_event(Notice(f"Out of memory; trying accum_steps={finer}."))
            elif isinstance(error, Crashed | WorkerLost) and restarts < allowed:
                restarts += 1
                text = f"{error} Restarting from the last checkpoint ({restarts} of {allowed})."
                self.on_event(Notice(text, warning=True))
            else:
                return ended
        return INTERRUPTED

    def _attempt(self, order: Order) -> Ended:
        inbox: Inbox = queue.SimpleQueue()
        training = told = False
        said_before = set(self._said)
        with ExitStack() as processes:
            chief = Child(
                "gacli.training.worker:work",
                (order,),
                inbox=inbox,
                log=self.log,
                environment=self.environment,
                held=self.held,
            )
            processes.enter_context(closing(chief))
            while True:
                # Before the first step there is nothing to save, and data may load for minutes.
                if self.stop.at_once or (self.stop.requested and not training):
                    return INTERRUPTED
                if self.stop.requested and not told:
                    told = True
                    chief.tell(STOP)
                    self.on_event(Notice("Stopping after this step. Ctrl-C again exits at once."))
                with suppress(queue.Empty):
                    _, message = inbox.get(timeout=0.05)
                    if isinstance(message, Ended):
                        return message
                    if isinstance(message, PruneQuestion):
                        chief.tell(bool(self.should_prune and self.should_prune(message.scored)))
                        continue
                    training = training or isinstance(message, Started)
                    self._pass_on(message, said_before)

    def _pass_on(self, event: Event, said_before: set[Notice]) -> None:
        if isinstance(event, Notice):
            if event in said_before:  # Every attempt repeats the opening notices.
                return
            self._said.add(event)
        self.on_event(event)
        if isinstance(event, Started):
            self.started = True
            while self._waiting:
                self.on_event(self._waiting.pop(0))

"""Starts, watches and restarts the worker processes of a job, on this host and on others."""

import math
import os
import queue
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import IO, Literal, Self

from gacli.cluster.host import usable_cores
from gacli.cluster.members import Cluster
from gacli.cluster.worker_request import WorkerRequest
from gacli.config.auto_plan import AutoPlan
from gacli.errors import GacliError, OutOfMemory, UserError, WorkerLost
from gacli.launch.process.child import STOP, Crashed, Killed, PruneQuestion, WorkerExit
from gacli.launch.process.parent import Child, Inbox
from gacli.launch.process.ssh import Remote
from gacli.launch.signals import Stop
from gacli.runs.events import Event, LoggedMetrics, Notice, Started
from gacli.runs.files import Unwritable

Worker = Child | Remote

INTERRUPTED = WorkerExit(value="interrupted")
POLL_SECONDS = 0.05
# After one worker has ended, the others get this long to end too, or to give a better cause.
GRACE_SECONDS = 5


@dataclass(frozen=True)
class Outcome:
    """How a job ended, after all its attempts."""

    status: Literal["finished", "interrupted", "failed"]
    exit_code: int
    cause: str | None = None
    launched: bool = False
    """Whether a worker process was started."""
    trained: bool = False
    """Whether one passed every check, and reached its first step."""
    out_of_memory: bool = False
    """Whether it ran out of memory, or got the SIGKILL with which the kernel reports that."""
    error: GacliError | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of_error(cls, error: GacliError) -> Self:
        out_of_memory = isinstance(error, OutOfMemory | Killed)
        return cls("failed", error.exit_code, str(error), out_of_memory=out_of_memory, error=error)


@dataclass(kw_only=True)
class Supervisor:
    on_event: Callable[[Event], None]
    stop: Stop
    log: IO[bytes]
    should_prune: Callable[[LoggedMetrics], bool] | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    locks: Sequence[int] = ()
    """File descriptors, which the worker processes keep open too."""
    started: bool = field(default=False, init=False)
    """Whether any attempt has passed every check."""
    _auto_attempt: int | None = field(default=None, init=False)
    """The number of the last attempt of `accum_steps=auto`, if that reached its first step."""
    _opening_notices: list[Notice] = field(default_factory=list, init=False)
    _shown: set[Notice] = field(default_factory=set, init=False)

    def run(self, request: WorkerRequest, notices: Sequence[Notice] = ()) -> WorkerExit:
        """Run attempts until one needs no restart. `notices` are shown after `Started`."""
        self._opening_notices = list(notices)
        restarts = 0
        while not self.stop.requested:
            ended = self._attempt_and_rejoin(request)
            error, allowed = ended.error, request.config.max_restarts
            if isinstance(error, OutOfMemory) and error.next_plan:
                plan = AutoPlan(*error.next_plan)
                request = replace(request, auto_plan=plan, auto_plan_found_on=None)
                self.on_event(Notice(f"Out of memory; trying {plan.describe()}."))
            elif isinstance(error, Crashed | WorkerLost) and restarts < allowed:
                restarts += 1
                text = f"{error} Restarting from the last checkpoint ({restarts} of {allowed})."
                self.on_event(Notice(text, warning=True))
            else:
                return ended
            if request.cluster and request.cluster.source != "strategy.workers":
                self._wait_for_old_workers()
        return INTERRUPTED

    def _attempt_and_rejoin(self, request: WorkerRequest) -> WorkerExit:
        """Run an attempt, and if a worker ends, wait once for it to rejoin.

        An externally started worker cannot report that it restarts for lack of memory.
        """
        ended = self.attempt(request)
        waited_at: set[int | None] = {None}
        while (
            isinstance(lost := ended.error, WorkerLost)
            and lost.ended
            and request.cluster
            and request.cluster.is_external
            and self._auto_attempt not in waited_at
        ):
            waited_at.add(self._auto_attempt)
            seconds = request.config.strategy.peer_timeout_seconds
            self.on_event(Notice(f"{lost} Waiting {seconds:g} s, in case it ran out of memory."))
            self._wait_for_old_workers()
            again = self.attempt(replace(request, join_seconds=seconds))
            if self._auto_attempt or not isinstance(again.error, WorkerLost):
                ended = again
        return ended

    def outcome(self, ended: WorkerExit) -> Outcome:
        if ended.error:
            outcome = Outcome.of_error(ended.error)
            if self.started and isinstance(ended.error, Unwritable):  # The input was not at fault.
                outcome = replace(outcome, exit_code=GacliError.exit_code)
        else:
            outcome = Outcome(ended.value, 0 if ended.value == "finished" else self.stop.exit_code)
        return replace(outcome, launched=True, trained=self.started)

    def _wait_for_old_workers(self) -> None:
        """Pause while other hosts' workers notice that this one ended, and free their ports."""
        end = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < end and not self.stop.requested:
            time.sleep(POLL_SECONDS)

    def attempt(self, request: WorkerRequest) -> WorkerExit:
        """Start the workers and wait for them to end. None of them outlives this call."""
        inbox: Inbox = queue.SimpleQueue()
        self._auto_attempt = None
        try:
            with ExitStack() as stack:
                return self._watch(self._start_workers(request, inbox, stack), inbox)
        except GacliError as error:
            return WorkerExit(error=error)

    def _start_workers(
        self, request: WorkerRequest, inbox: Inbox, stack: ExitStack
    ) -> dict[Worker, str]:
        """Return the workers with their names, this supervisor's own first."""
        cluster, environment = request.cluster, self.environment
        if cluster is None or cluster.rank is not None or len(cluster.members) == 1:
            return {self._start_child(request, environment, inbox, stack): ""}
        if cluster.source == "strategy.workers":
            cluster = _on_free_ports(cluster)
            threads = str(max(1, usable_cores() // len(cluster.members)))
            environment = {"TF_NUM_INTRAOP_THREADS": threads, **os.environ, **environment}
        else:
            _check_that_this_is_the_chief(cluster)
        workers: dict[Worker, str] = {}
        for rank, member in enumerate(cluster.members):
            folder = None if rank else request.folder
            own = replace(request, cluster=replace(cluster, rank=rank), folder=folder)
            worker: Worker
            if member.login:
                worker = stack.enter_context(closing(Remote(own, inbox=inbox, log=self.log)))
            else:
                worker = self._start_child(own, environment, inbox, stack)
            workers[worker] = cluster.name(rank)
        return workers

    def _start_child(
        self, request: WorkerRequest, environment: Mapping[str, str], inbox: Inbox, stack: ExitStack
    ) -> Child:
        child = Child(
            "gacli.training.worker:run_worker",  # By name, since its module imports TensorFlow.
            (request,),
            inbox=inbox,
            log=self.log,
            environment=environment,
            locks=self.locks,
            stop=self.stop,
        )
        return stack.enter_context(closing(child))

    def _watch(self, workers: dict[Worker, str], inbox: Inbox) -> WorkerExit:
        own = next(iter(workers))
        assert isinstance(own, Child)
        exits: dict[Worker, WorkerExit] = {}
        shown_before, deadline = set(self._shown), math.inf
        training = stop_sent = False
        while len(exits) < len(workers) and time.monotonic() < deadline:
            # Before the first step there is nothing to save, and data may load for minutes.
            if self.stop.at_once or (self.stop.requested and not training):
                return INTERRUPTED
            if self.stop.requested and not stop_sent:
                stop_sent = True
                own.send(STOP)
                self.on_event(Notice("Stopping after this step. A second Ctrl-C exits at once."))
            try:
                worker, message = inbox.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(message, WorkerExit):
                if message.error and not isinstance(message.error, WorkerLost):
                    return (
                        _with_worker_name(workers[worker], message)
                        if worker is not own
                        else message
                    )
                exits[worker] = message
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            elif isinstance(message, PruneQuestion):
                prune = worker is own and self.should_prune and self.should_prune(message.logged)
                worker.send(bool(prune))
            elif worker is own:
                training = training or isinstance(message, Started)
                self._forward(message, shown_before)
            elif isinstance(message, str):  # Printed remotely. Events would repeat the chief's.
                self.on_event(Notice(f"[{workers[worker]}] {message}"))
        return exits.get(own) or _with_worker_name(*next((workers[w], e) for w, e in exits.items()))

    def _forward(self, event: Event, shown_before: set[Notice]) -> None:
        if isinstance(event, Notice):
            if event in shown_before:  # Every attempt repeats the opening notices.
                return
            self._shown.add(event)
        self.on_event(event)
        if isinstance(event, Started):
            self.started, self._auto_attempt = True, event.auto_attempt
            while self._opening_notices:
                self.on_event(self._opening_notices.pop(0))


def _with_worker_name(name: str, ended: WorkerExit) -> WorkerExit:
    if ended.error:
        ended.error.args = (f"On {name}: {ended.error}",)
    return ended


def _on_free_ports(cluster: Cluster) -> Cluster:
    with ExitStack() as stack:
        # All at once, so that no two are the same.
        taken = [stack.enter_context(socket.create_server((m.host, 0))) for m in cluster.members]
        members = tuple(
            replace(member, port=listener.getsockname()[1])
            for member, listener in zip(cluster.members, taken, strict=True)
        )
    return replace(cluster, members=members)


def _check_that_this_is_the_chief(cluster: Cluster) -> None:
    host = cluster.members[0].host
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, 0), family=family).close()
    except OSError as error:
        raise UserError(
            f"The resource spec's chief is {host}, which is not an address of this host. Run "
            "gacli there, or put `chief: true` on this host's node, under its private address."
        ) from error

"""Fresh TensorFlow processes, forked from a server that has imported TensorFlow once."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any

from gacli.errors import GacliError
from gacli.launch.display import describe
from gacli.launch.process import child
from gacli.launch.process.child import Crashed, Killed, SetSegfaultError, WorkerExit
from gacli.launch.process.pipes import LogCopier
from gacli.launch.process.server import apart_from_caller, warm_up
from gacli.launch.signals import Stop

# How long a process may take to answer `EXIT`, or to end after a second Ctrl-C.
KILL_SECONDS = 1

_context = multiprocessing.get_context("forkserver")
# Starting a process polls all the others, and two threads that poll one lose its exit code.
_polling = threading.Lock()

Inbox = queue.SimpleQueue[tuple[Any, Any]]
"""Pairs of a process and a message from it. A process's last message is `WorkerExit`."""


def thread_limits(threads: int) -> dict[str, str]:
    """The environment that holds a TensorFlow process to its share of the cores."""
    names = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
    return dict.fromkeys(names, str(threads))


class Child:
    """Runs `target(channel, *arguments)` with this process's environment, folder and stdout.

    Its stderr goes to `log`. It keeps the descriptors in `locks` open until it ends.
    """

    def __init__(
        self,
        target: str,
        arguments: Sequence[Any],
        *,
        inbox: Inbox,
        log: IO[bytes],
        environment: Mapping[str, str],
        locks: Sequence[int] = (),
        stop: Stop | None = None,
    ) -> None:
        self._inbox, self._stop = inbox, stop or Stop()
        self._pipe, far_end = _context.Pipe()
        call = pickle.dumps((target, tuple(arguments)))
        environment = {**os.environ, **environment}
        self._errors = LogCopier(log, environment)
        descriptors = (os.dup(1), self._errors.descriptor, *map(os.dup, locks))
        # A Connection is the public way to hand any descriptor to a child.
        self._child_ends = [far_end, *map(Connection, descriptors)]
        self._process = _context.Process(
            target=child.main, args=(call, environment, *self._child_ends)
        )
        self._closed = self._is_exiting = False
        # The first start waits seconds for the import, and the caller must stay responsive.
        self._reader = threading.Thread(target=self._start_and_relay, daemon=True)
        self._reader.start()

    def send(self, message: str | bool) -> None:
        with suppress(OSError):  # It has ended, and the inbox gets the cause.
            self._pipe.send(message)

    def close(self) -> None:
        """End the process after its exit handlers, and wait until it can write no more."""
        self._closed = True
        if self._process.pid is not None:
            if not self._is_exiting:
                self.send(child.EXIT)
            start = time.monotonic()
            while self._reader.is_alive() and time.monotonic() - start < self._seconds_to_exit():
                self._reader.join(timeout=0.05)
            self._process.kill()
            self._reader.join()
            self._errors.drain()
        self._pipe.close()

    def _seconds_to_exit(self) -> float:
        if self._is_exiting and not self._stop.at_once:
            return child.HANDLER_SECONDS + child.THREAD_SECONDS
        return KILL_SECONDS

    def _start_and_relay(self) -> None:
        try:
            self._start()
        except (OSError, EOFError) as error:
            crash = Crashed(f"Could not start a TensorFlow process: {error}")
            self._inbox.put((self, WorkerExit(error=crash)))
        else:
            self._relay()

    def _start(self) -> None:
        try:
            with _polling, apart_from_caller():
                warm_up()
                self._process.start()
        finally:
            for connection in self._child_ends:
                connection.close()
        if self._closed:
            self._process.kill()

    def _relay(self) -> None:
        segfault = None
        # Watch the process too: its own children may keep the pipe open after it has gone.
        watched: list[Any] = [self._pipe, self._process.sentinel]
        with suppress(EOFError, OSError):
            while not self._is_exiting and self._pipe in multiprocessing.connection.wait(watched):
                message = self._pipe.recv()
                if isinstance(message, SetSegfaultError):
                    segfault = message.error
                else:
                    self._is_exiting = isinstance(message, WorkerExit)
                    self._inbox.put((self, message))
        # A process that has only closed its pipe can report nothing more.
        seconds = None if self._is_exiting else child.THREAD_SECONDS
        if not multiprocessing.connection.wait([self._process.sentinel], timeout=seconds):
            self._process.kill()
            multiprocessing.connection.wait([self._process.sentinel])
        with _polling:
            self._process.join()
        if not self._is_exiting:
            self._inbox.put((self, WorkerExit(error=_crash(self._process.exitcode or 0, segfault))))


def _crash(exit_code: int, segfault: GacliError | None) -> GacliError:
    if exit_code >= 0:
        return Crashed(f"The process ended with exit code {exit_code}.")
    cause = f"The process was killed by {signal.Signals(-exit_code).name}."
    if -exit_code == signal.SIGSEGV and segfault:
        segfault.args = (f"{segfault}\n{cause} The above is the usual reason.",)
        return segfault
    if -exit_code == signal.SIGKILL:
        return Killed(f"{cause} The system does this when the host runs out of memory.")
    return Crashed(cause)


def tail(log: IO[bytes], lines: int = 30) -> str:
    """The end of a log that is about to be thrown away."""
    size = os.fstat(log.fileno()).st_size
    text = os.pread(log.fileno(), 1 << 14, max(0, size - (1 << 14))).decode(errors="replace")
    return "\n".join(text.splitlines()[-lines:])


def call_in_child(
    target: str,
    *arguments: Any,
    environment: Mapping[str, str] | None = None,
    reports: bool = False,
) -> Any:
    """Call "module:function" in a fresh TensorFlow process, and return or raise what it does.

    A function that `reports` gets a channel as its first argument, and its events are printed.
    """
    inbox: Inbox = queue.SimpleQueue()
    with tempfile.TemporaryFile() as log:
        process = Child(
            "gacli.launch.process.child:call_plainly",
            (target, reports, *arguments),
            inbox=inbox,
            log=log,
            environment=environment or {},
        )
        try:
            while not isinstance(ended := inbox.get()[1], WorkerExit):
                print(describe(ended), file=sys.stderr)
        finally:
            process.close()
        if isinstance(ended.error, Crashed):
            raise GacliError(f"{ended.error}\n\nIts output ended:\n{tail(log)}")
    if ended.error:
        raise ended.error
    return ended.value

"""What child processes write: their stderr into a log, and a command's answers line by line."""

import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import IO

from gacli.safe_text import shown

CHUNK_BYTES = 1 << 16
# A process's own children may keep its stderr open after it has ended.
DRAIN_SECONDS = 1
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def without_colours(text: str) -> str:
    """Keras and others colour their messages, even where no terminal will show them."""
    return _COLOURS.sub("", text)


class LogCopier:
    """Copies a pipe to a log, without the secrets of `environment` or of any URI.

    Libraries print addresses with their passwords, so no child writes to the log itself.
    """

    def __init__(self, log: IO[bytes], environment: Mapping[str, str], label: str = "") -> None:
        self._log, self._environment, self._label = log, environment, label
        self.last_lines: deque[str] = deque(maxlen=8)
        source, self.descriptor = os.pipe()
        """The end for the child. Whoever starts the child closes it here."""
        self._thread = threading.Thread(target=self._copy, args=[source], daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Wait for the rest, once the process has ended."""
        self._thread.join(DRAIN_SECONDS)

    def _copy(self, source: int) -> None:
        pending = b""
        while chunk := os.read(source, CHUNK_BYTES):
            pending += chunk
            # Only whole lines are written, since a secret could straddle two chunks.
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            end = end or (len(pending) if len(pending) > 16 * CHUNK_BYTES else 0)
            self._write(pending[:end])
            pending = pending[end:]
        self._write(pending)
        os.close(source)

    def _write(self, content: bytes) -> None:
        if not content:
            return
        text = b"\n".join(content.splitlines()).decode(errors="replace")
        lines = shown(without_colours(text), self._environment).split("\n")
        self.last_lines.extend(lines)
        with suppress(OSError, ValueError):  # The disk may be full, or the log closed.
            self._log.write("".join(f"{self._label}{line}\n" for line in lines).encode())
            self._log.flush()


class Piped:
    """A command that is sent its request on stdin, where other users' `ps` cannot see it.

    It has a session of its own, so Ctrl-C does not end it before the run has its checkpoint.
    """

    def __init__(self, command: Sequence[str], errors: LogCopier) -> None:
        self.errors = errors
        self._listener: threading.Thread | None = None
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors.descriptor,
                start_new_session=True,
            )
        finally:
            os.close(errors.descriptor)

    def listen(self, read: Callable[[Iterator[str]], None]) -> None:
        """Have `read` take the lines of the command's stdout, in a thread of its own."""

        def read_all() -> None:
            assert self._process.stdout
            with self._process.stdout as lines:
                read(line.decode(errors="replace") for line in lines)

        self._listener = threading.Thread(target=read_all, daemon=True)
        self._listener.start()

    def is_done(self, wait_seconds: float) -> bool:
        """Whether `read` has returned, after waiting that long for it."""
        assert self._listener
        self._listener.join(wait_seconds)
        return not self._listener.is_alive()

    def send(self, text: str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # It has ended already, and its stderr has the cause.
            self._process.stdin.write(text.encode(errors="surrogateescape"))
            self._process.stdin.flush()

    def exit_code(self) -> int:
        code = self._process.wait()
        self.errors.drain()
        return code

    def close(self, wait_seconds: float = 0) -> None:
        """Close the command's stdin, give it that long to end, and kill it with its helpers."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        if wait_seconds:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(wait_seconds)
        if self._process.returncode is None:  # Otherwise its id may be another process's by now.
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self.exit_code()

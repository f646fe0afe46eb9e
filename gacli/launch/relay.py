"""Starts the process that uploads a run to its tracker, and passes on what that reports."""

import json
import os
import queue
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress

from gacli.config.schema.tracker import TrackerConfig
from gacli.launch.process.pipes import LogCopier, Piped
from gacli.runs.events import Event, Notice, Progress
from gacli.runs.folder import RunFolder, resume_command
from gacli.tracking.record import read_state

# Importing MLflow from a busy network file system can take this long.
START_SECONDS = 120
POLL_SECONDS = 0.05


class Relay:
    """A job's uploader. Its notices reach `on_event` within `observe` and `close`."""

    def __init__(
        self, config: TrackerConfig, folder: RunFolder, on_event: Callable[[Event], None]
    ) -> None:
        self._config, self._folder, self._on_event = config, folder, on_event
        self._uploader: Piped | None = None
        self._resources = ExitStack()
        self._is_wanted = config.name != "none"
        self._notices: queue.SimpleQueue[Notice] = queue.SimpleQueue()
        self._deadline = 0.0
        self._is_complete = False

    def observe(self, event: Event) -> None:
        """Pass the event on. Start at the first step, when a crash's leftovers are gone."""
        self._on_event(event)
        if isinstance(event, Progress):
            self._start()
        self._show_notices()

    def close(self, status: str | None, gives_up: Callable[[], bool]) -> None:
        """Upload the rest. `status` is None if the job was refused, and so has nothing to add."""
        if status and self._is_wanted and self._is_behind():
            self._start()
        with self._resources:
            if self._uploader is None:
                return
            self._uploader.send(f"{status or 'failed'}\n")
            while not self._uploader.is_done(POLL_SECONDS):
                self._show_notices()
                if time.monotonic() > self._deadline or gives_up():
                    break
        self._show_notices()
        if not self._is_complete:
            text = (
                f"tracker={self._config.name} did not get all of this run; {self._folder.log} has "
                f"the details. `{self._retry_command()}` sends the rest."
            )
            self._on_event(Notice(text, warning=True))

    def _retry_command(self) -> str:
        return f"{resume_command(self._folder.path)} tracker.name={self._config.name}"

    def _is_behind(self) -> bool:
        result, state = self._folder.result, read_state(self._folder.path, self._config)
        return result.exists() and state.closed_at != result.stat().st_mtime_ns

    def _start(self) -> None:
        if not self._is_wanted:
            return
        self._is_wanted = False
        # With -P, a user's mlflow.py or W&B's own wandb/ folder shadows nothing.
        command = [sys.executable, "-P", "-m", "gacli.tracking.upload"]
        try:
            log = self._resources.enter_context(self._folder.log.open("ab", buffering=0))
            uploader = Piped(
                [*command, str(self._folder.path.absolute())], LogCopier(log, os.environ)
            )
        except OSError as error:
            self._on_event(Notice(f"Cannot start tracker={self._config.name}: {error}", True))
            return
        self._uploader = self._resources.enter_context(closing(uploader))
        self._deadline = time.monotonic() + START_SECONDS
        uploader.listen(self._listen)
        uploader.send(f"{self._config.model_dump_json()}\n")

    def _listen(self, messages: Iterator[str]) -> None:
        with suppress(ValueError):  # A process that is killed may leave half a line.
            for message in map(json.loads, messages):
                seconds = self._config.timeout_seconds + message.get("extra_seconds", 0)
                self._deadline = time.monotonic() + seconds
                if "text" in message:
                    self._notices.put(Notice(message["text"], message.get("warning", False)))
                if "complete" in message:
                    self._is_complete = message["complete"]
                    return

    def _show_notices(self) -> None:
        while not self._notices.empty():
            self._on_event(self._notices.get())

"""The process that follows a run's folder and copies it to a tracker.

It reads the tracker's config from stdin, and later the run's status. Each line that it writes to
stdout is a JSON object, and a sign of life.
"""

import itertools
import json
import os
import pkgutil
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from gacli.config.hydra.sources import read_mapping
from gacli.config.schema.tracker import TrackerConfig
from gacli.runs.folder import RunFolder
from gacli.runs.report import write_run_report
from gacli.runs.sweep_folder import SweepFolder
from gacli.safe_text import redact
from gacli.tracking.record import Record, Row, Subject, read_state

RECORDS = {
    "mlflow": "gacli.tracking.mlflow_record:MlflowRecord",
    "wandb": "gacli.tracking.wandb_record:WandbRecord",
}
POLL_SECONDS = 2
RETRY_SECONDS = 10
REPORT_SECONDS = 10
ROWS_AT_ONCE = 200
SLOWEST_BYTES_PER_SECOND = 10**6
CLEANED_COPIES = ".uploads"
MODEL_SUFFIXES = (".keras", ".npz")


class MetricsTail:
    """Reads what `metrics.jsonl` has gained. A restart replaces the file, and repeats steps."""

    def __init__(self, path: Path, after_step: int) -> None:
        self._path, self._step = path, after_step
        self._file: IO[bytes] | None = None

    def new_rows(self) -> Iterator[Row]:
        if not self._path.exists():
            return
        if not (self._file and os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())):
            self._file = self._path.open("rb")
        while (line := self._file.readline()).endswith(b"\n"):
            with suppress(ValueError, TypeError, KeyError):  # A damaged line is skipped.
                record = json.loads(line)
                if record["step"] > self._step:
                    self._step = record.pop("step")
                    yield self._step, _numbers(record)
        self._file.seek(-len(line), os.SEEK_CUR)  # The rest of this line is still to be written.


def _numbers(fields: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in fields.items() if isinstance(value, int | float)}


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value


class Uploader:
    def __init__(self, config: TrackerConfig, folder: RunFolder, messages: IO[str]) -> None:
        self._config, self._folder, self._messages = config, folder, messages
        self._open: type[Record] = pkgutil.resolve_name(RECORDS[config.name])
        self._state = read_state(folder.path, config)
        self._record: Record | None = None
        self._tail: MetricsTail | None = None
        self._has_warned = False

    def run(self, endings: queue.SimpleQueue[str]) -> None:
        """Follow the run until it ends. After a failure, the next attempt catches up."""
        status, seconds = None, 0
        while status is None:
            self._send(extra_seconds=seconds)
            with suppress(queue.Empty):
                status = endings.get(timeout=seconds)
            try:
                record = self._send_metrics()
                if status:
                    self._close(record, status)
                seconds = POLL_SECONDS
            except Exception as error:  # Each library has its own, and its dependencies'.
                self._tail, seconds = None, RETRY_SECONDS
                self._warn(error, is_last=bool(status))
        self._send(complete=self._state.closed_at is not None and self._tail is not None)

    def _send_metrics(self) -> Record:
        state = self._state
        if self._record is None:
            self._record = self._open(self._subject(), state)
            state.closed_at = None
            state.save()
            self._send(text=f"Logging to {self._record.location}")
        self._tail = self._tail or MetricsTail(self._folder.metrics, state.step)
        rows = self._tail.new_rows()
        while batch := list(itertools.islice(rows, ROWS_AT_ONCE)):
            self._record.log(batch)
            state.step = batch[-1][0]
            state.save()
            self._send()
        return self._record

    def _subject(self) -> Subject:
        path, keys = self._folder.path, _redacted(read_mapping(self._folder.config))
        keys.pop("tracker", None)
        sweep = path.parent if SweepFolder(path.parent).command.exists() else None
        name = self._config.run_name or (f"{sweep.name}/{path.name}" if sweep else path.name)
        return Subject(tracker=self._config, name=name, keys=keys, sweep=sweep)

    def _close(self, record: Record, status: str) -> None:
        folder = self._folder
        written_at, result = folder.result.stat().st_mtime_ns, folder.read_result()
        self._send(extra_seconds=REPORT_SECONDS)
        with suppress(Exception):  # The command writes it again, and reports a failure.
            write_run_report(folder)
        with_models = self._config.log_models and status == "finished"
        sizes = {
            file: file.stat().st_size
            for file in folder.contents()
            if file.is_file() and (with_models or file.suffix not in MODEL_SUFFIXES)
        }
        for file in sorted(sizes, key=sizes.__getitem__):
            self._send(extra_seconds=sizes[file] / SLOWEST_BYTES_PER_SECOND)
            record.upload(self._without_secrets(file))
        # W&B sends its files only now. `loss` is the last epoch's, which is logged as `epoch_loss`.
        self._send(extra_seconds=sum(sizes.values()) / SLOWEST_BYTES_PER_SECOND)
        figures = {
            name: value for name, value in result.get("metrics", {}).items() if name != "loss"
        }
        figures |= {name: result.get(name) for name in ("best_score", "best_step")}
        record.close(status, result.get("steps", 0), _numbers(figures))
        self._state.closed_at = written_at
        self._state.save()

    def _without_secrets(self, file: Path) -> Path:
        """The file, or a cleaned copy. The config or the log of an older run may hold a secret."""
        folder = self._folder
        if file not in (folder.config, folder.log, folder.result, folder.report):
            return file
        text = file.read_text("utf-8", "replace")
        if (cleaned := redact(text)) == text:
            return file
        # The copy stays, because an offline W&B record only links to its files.
        copy = folder.path / CLEANED_COPIES / file.name
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(cleaned, "utf-8")
        return copy

    def _warn(self, error: Exception, is_last: bool) -> None:
        if is_last or not self._has_warned:
            with suppress(OSError):  # The parent, which reads this stream, may have been killed.
                traceback.print_exc()
        if not self._has_warned:
            cause = " ".join(redact(f"{type(error).__name__}: {error}").split())[:300]
            effect = "" if is_last else " Training goes on, and the tracker is tried again."
            self._send(text=f"tracker={self._config.name} failed. {cause}{effect}", warning=True)
        self._has_warned = True

    def _send(self, **message: Any) -> None:
        with suppress(OSError):  # The parent may have been killed.
            print(json.dumps(message), file=self._messages, flush=True)


def _wait_for_end(config: TrackerConfig, endings: queue.SimpleQueue[str]) -> None:
    status = sys.stdin.readline().strip()
    if not status:  # The parent was killed, so nothing else would end this process if it hung.
        signal.alarm(round(config.timeout_seconds))
    endings.put(status or "interrupted")


def main() -> None:
    # A scheduler signals every process of a job, and the record must outlast the training.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    messages = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print goes to the log.
    config = TrackerConfig.model_validate_json(sys.stdin.readline())
    endings: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_wait_for_end, args=(config, endings), daemon=True).start()
    Uploader(config, RunFolder(Path(sys.argv[1])), messages).run(endings)


if __name__ == "__main__":
    main()

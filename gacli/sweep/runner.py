"""Running a sweep's jobs: what is the same on every host, and the runner for other hosts."""

import multiprocessing
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from gacli.config.compose import freeze
from gacli.config.hydra.plugins import launched_job
from gacli.config.schema import Config
from gacli.errors import GacliError
from gacli.launch.job import Job, run_job, write_report
from gacli.launch.signals import Stop, stop_on_signals
from gacli.runs.config_file import read_config, write_config
from gacli.runs.events import Event, LoggedMetrics
from gacli.runs.files import writing
from gacli.runs.sweep_folder import JobState, SweepFolder, SweepJob

POLL_SECONDS = 0.25
PRUNE_REPLY_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """All that a process needs in order to run the sweep's jobs."""

    folder: SweepFolder
    metric: str
    changes: Sequence[str]
    """The overrides that resumes have added to every job."""
    prunes: bool
    fail_fast: bool


class JobRunner(ABC):
    """Hydra's task function: any launcher can run a job by calling it."""

    def __init__(self, options: JobOptions, stop: Stop) -> None:
        self.options = options
        self.folder = options.folder
        self.stop = stop
        self._configs: dict[int, Config] = {}
        self._hydra_lock = threading.Lock()

    def __call__(self, composed: DictConfig) -> float:
        output_dir, overrides = launched_job()
        number = int(Path(output_dir).name)
        job = self.folder.job(number) or self.add(number, overrides, freeze(composed))
        try:
            if self.train(job, self.config_of(job), {}):
                write_report(job.folder)
        except GacliError as error:
            self.fail(job, str(error))
        return self.value_of(job)

    def add(self, number: int, overrides: Sequence[str], config: Config) -> SweepJob:
        """Freeze a job's config in its folder. Editing a YAML file no longer changes the job."""
        folder = self.folder.job_folder(number)
        with writing(folder.path):
            folder.path.mkdir(exist_ok=True)
            write_config(config, folder.config)
            job = self.folder.add_job(number, overrides)
        self._configs[number] = config
        self._show_state(job, JobState())
        return job

    def config_of(self, job: SweepJob) -> Config:
        with self._hydra_lock:
            frozen = self._configs.get(job.number)
            return frozen or read_config(job.folder.config, self.options.changes)

    def train(self, job: SweepJob, config: Config, environment: Mapping[str, str]) -> bool:
        """Run a job, or the rest of it. Returns whether it took a step."""
        if self.stop.requested:
            return False
        self._show_state(job, JobState("running"))
        outcome = run_job(
            Job(config, job.folder, environment, resume=True),
            on_event=partial(self._show_event, job),
            stop=self.stop,
            should_prune=partial(self._should_prune, job, config) if self.options.prunes else None,
        )
        if outcome.status == "failed":
            self.fail(job, str(outcome.cause))
        else:
            self._show_state(job, job.state())
        return outcome.trained

    def fail(self, job: SweepJob, cause: str) -> None:
        # A refused resume must not undo a finished job, and a full disk must not end the sweep.
        if not job.state().is_done:
            with suppress(OSError, GacliError):
                job.folder.update_result(status="failed", error=cause)
        self._show_state(job, JobState("failed", cause=cause))
        if self.options.fail_fast:
            self.abort()

    def abort(self) -> None:
        """Stop the jobs on every host, because one has failed."""
        self.stop.request()
        with suppress(OSError):
            self.folder.stop.touch()

    def value_of(self, job: SweepJob) -> float:
        """The job's value of the metric, which other sweepers optimise."""
        value = job.state().value(self.options.metric)
        return float("nan") if value is None else value

    def _should_prune(self, job: SweepJob, config: Config, logged: LoggedMetrics) -> bool:
        if job.folder.read_result().get("pruned"):  # It was killed before it could end.
            return True
        if self.options.metric not in logged.metrics:
            return False
        every = config.validation.every_steps
        validations = logged.step // every if every else logged.epoch
        if pruned := self._ask_pruner(job, validations, logged.metrics[self.options.metric]):
            # The job waits for this answer, so nothing else is writing its result.
            job.folder.update_result(pruned=True)
        return pruned

    @abstractmethod
    def _ask_pruner(self, job: SweepJob, validations: int, value: float) -> bool: ...

    @abstractmethod
    def _show_state(self, job: SweepJob, state: JobState) -> None: ...

    @abstractmethod
    def _show_event(self, job: SweepJob, event: Event) -> None: ...


class RemoteRunner(JobRunner):
    """Runs a job in a launcher's own process, and reaches the coordinator only through files.

    It never opens the study: SQLite's locks are not safe on a network file system.
    """

    def __init__(self, options: JobOptions) -> None:
        super().__init__(options, Stop())
        self._reply_seconds: float = PRUNE_REPLY_SECONDS

    def __reduce__(self) -> tuple:
        return RemoteRunner, (self.options,)

    def __call__(self, composed: DictConfig) -> float:
        if multiprocessing.get_start_method() not in multiprocessing.get_all_start_methods():
            # A child inherits the name of this method, and does not know joblib's.
            multiprocessing.set_start_method("spawn", force=True)
        with stop_on_signals() as self.stop:
            if self.folder.stop.exists():
                self.stop.request()
            threading.Thread(target=self._poll_stop_file, args=(self.stop,), daemon=True).start()
            try:
                return super().__call__(composed)
            finally:
                self.stop.request()  # Ends the thread.

    def _poll_stop_file(self, stop: Stop) -> None:
        while not stop.requested:
            time.sleep(POLL_SECONDS)
            if self.folder.stop.exists():
                stop.request()

    def _ask_pruner(self, job: SweepJob, validations: int, value: float) -> bool:
        with writing(job.folder.path):
            job.request_pruning(validations, value)
        deadline = time.monotonic() + self._reply_seconds
        while (reply := job.pruning_reply(validations)) is None:
            if self.stop.at_once or time.monotonic() >= deadline:
                self._reply_seconds = 0  # The coordinator is gone, so train on without waiting.
                return False
            time.sleep(POLL_SECONDS / 5)
        return reply

    def _show_state(self, job: SweepJob, state: JobState) -> None:
        """The coordinator reads it from the job's folder."""

    def _show_event(self, job: SweepJob, event: Event) -> None:
        """It is in the job's log."""

"""The sweep in the command's own process, which alone shows progress and writes the study."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gacli.config.hydra.overrides import key_of
from gacli.config.recipe import LIMITS
from gacli.launch.signals import Stop
from gacli.runs.events import Event
from gacli.runs.sweep_folder import JobState, SweepFolder, SweepJob
from gacli.sweep.plan import Plan
from gacli.sweep.progress import ProgressTable
from gacli.sweep.runner import JobOptions, JobRunner, RemoteRunner


class Coordinator(JobRunner):
    def __init__(self, plan: Plan, folder: SweepFolder, stop: Stop) -> None:
        options = JobOptions(
            folder=folder,
            metric=plan.rank_by.metric,
            changes=plan.job_changes,
            prunes=plan.is_search and plan.settings.search.prune,
            fail_fast=plan.settings.sweep.fail_fast,
        )
        super().__init__(options, stop)
        self.plan = plan
        self.progress = ProgressTable(plan.rank_by.metric, plan.describe)
        self.reports = ThreadPoolExecutor(1)
        """The thread that draws each job's report while the next job trains."""
        self.pruner: Callable[[int, int, float], bool] | None = None
        """A search's test of whether to prune, given a job's number, validation count and value."""
        self.had_failure = False
        self.aborted = False
        """Whether a failure stopped the sweep, and not a signal."""

    def __reduce__(self) -> tuple:
        """A launcher that pickles its task function gets a runner for the other process."""
        return RemoteRunner, (self.options,)

    def has_work(self, job: SweepJob) -> bool:
        state = job.state()
        extended = any(key_of(line) in LIMITS for line in self.options.changes)
        return not state.is_done or (extended and state.status == "finished")

    def fail(self, job: SweepJob, cause: str) -> None:
        self.had_failure = True
        super().fail(job, cause)

    def abort(self) -> None:
        if not self.stop.requested:
            self.aborted = True
            super().abort()

    def poll_remote_jobs(self) -> None:
        """Pass on a request to stop, in either direction; show each job; answer about pruning."""
        if self.stop.requested:
            with suppress(OSError):
                self.folder.stop.touch()
        elif self.folder.stop.exists():
            self.abort()
        for job in self.folder.jobs():
            state = job.state()
            self._show_state(job, state)
            if self.pruner and not state.is_done:
                with suppress(OSError):  # The job then trains on.
                    for validations, value in job.pruning_requests():
                        job.reply_to_pruning(validations, self._ask_pruner(job, validations, value))

    def _ask_pruner(self, job: SweepJob, validations: int, value: float) -> bool:
        assert self.pruner
        return self.pruner(job.number, validations, value)

    def _show_state(self, job: SweepJob, state: JobState) -> None:
        self.progress.set_state(job, state)

    def _show_event(self, job: SweepJob, event: Event) -> None:
        self.progress.on_event(job, event)

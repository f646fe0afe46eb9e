"""Handing jobs to whichever Hydra launcher was chosen, and the work of gacli's own launcher."""

import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

from gacli.config.hydra.plugins import completed_job
from gacli.errors import GacliError
from gacli.launch.job import write_report
from gacli.runs.sweep_folder import SweepJob
from gacli.sweep.coordinator import Coordinator

# submitit's errors hold a whole traceback, which would push its last line, the cause, out of sight.
TRACEBACK = re.compile(r"^Traceback .*^  File [^\n]*\n(    [^\n]*\n)*", re.DOTALL | re.MULTILINE)


class Dispatcher:
    def __init__(self, coordinator: Coordinator, launcher: Launcher) -> None:
        self.coordinator = coordinator
        self._launcher = launcher
        # Given a batch, submitit gives up on all of it when one job times out or loses its node.
        name = coordinator.plan.launcher
        self._one_by_one = name == "gacli" or name.startswith("submitit")

    def run_unfinished(self) -> None:
        jobs = [job for job in self.coordinator.folder.jobs() if self.coordinator.has_work(job)]
        if self._one_by_one:
            queue_limit = self.coordinator.plan.master.hydra.launcher.get("array_parallelism", 1)
            self.run(iter(jobs), len(jobs), width=queue_limit)
            return
        # A launcher numbers a batch's jobs itself, so a batch holds consecutive ones.
        for _, batch in itertools.groupby(enumerate(jobs), lambda pair: pair[1].number - pair[0]):
            self._launch([job for _, job in batch])

    def run(
        self,
        jobs: Iterator[SweepJob],
        count: int,
        width: int = 1,
        on_end: Callable[[SweepJob], None] = lambda job: None,
    ) -> None:
        """Start the next of about `count` jobs whenever one ends.

        `width` of them run at once, unless `sweep.parallel` is set.
        """
        lock, errors = threading.Lock(), []

        def work() -> None:
            try:
                while not self.coordinator.stop.requested:
                    with lock:
                        job = next(jobs, None)
                    if job is None:
                        return
                    self._launch([job])
                    with lock:
                        on_end(job)
            except Exception as error:
                errors.append(error)
                self.coordinator.abort()

        width = (self.coordinator.plan.settings.sweep.parallel or width) if self._one_by_one else 1
        # Daemons, so that a second Ctrl-C need not wait for a queue.
        threads = [threading.Thread(target=work, daemon=True) for _ in range(min(width, count))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]

    def _launch(self, jobs: Sequence[SweepJob]) -> None:
        try:
            self._launcher.launch([job.overrides for job in jobs], initial_job_idx=jobs[0].number)
        except Exception as error:
            if self.coordinator.plan.launcher == "gacli":
                raise
            cause = f"hydra/launcher={self.coordinator.plan.launcher} lost the job: {error}"
            cause = "\n".join(TRACEBACK.sub("", cause).splitlines()[:8])
            for job in jobs:
                if not self.coordinator.stop.requested and self.coordinator.has_work(job):
                    self.coordinator.fail(job, cause)


class LocalJobs:
    """Runs jobs on this host, each in a fresh process."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._slots = coordinator.plan.slots

    def launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        """Run a batch of jobs. It is thread-safe, and all calls share the host's slots."""
        coordinator, numbered = self._coordinator, dict(enumerate(batch, first_number))
        # Another sweeper's jobs are new here. All of them are checked before one starts.
        new = {
            number: coordinator.plan.check(lines, f"Job {number}")
            for number, lines in numbered.items()
            if not coordinator.folder.job(number)
        }
        for number, config in new.items():
            coordinator.add(number, numbered[number], config)
        jobs = filter(None, map(coordinator.folder.job, numbered))
        with ThreadPoolExecutor(coordinator.plan.settings.sweep.parallel or 1) as pool:
            return list(pool.map(self._run, jobs))

    def _run(self, job: SweepJob) -> JobReturn:
        coordinator = self._coordinator
        try:
            if not coordinator.stop.requested:
                config = coordinator.config_of(job)
                with self._slots.take(config.strategy) as environment:
                    if coordinator.train(job, config, environment):
                        coordinator.reports.submit(write_report, job.folder)
        except GacliError as error:
            coordinator.fail(job, str(error))
        # A failure is in the job's folder. Returned to Hydra, it would end the other jobs.
        return completed_job(job.overrides, job.folder.path, coordinator.value_of(job))

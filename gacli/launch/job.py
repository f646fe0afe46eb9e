"""A job: one config trained in one folder, from locking the folder to recording the outcome."""

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO

from gacli.cluster.discovery import find_cluster
from gacli.cluster.members import Cluster
from gacli.cluster.worker_request import WorkerRequest
from gacli.config.learning_rate import require_rate
from gacli.config.schema import Config
from gacli.errors import GacliError, UserError
from gacli.launch.display import describe
from gacli.launch.process.child import Crashed
from gacli.launch.relay import Relay
from gacli.launch.resume import plan_resume, read_run
from gacli.launch.signals import Stop
from gacli.launch.supervisor import Outcome, Supervisor
from gacli.runs.config_file import began_in_format_1, write_config
from gacli.runs.events import Event, LoggedMetrics, Notice, Progress
from gacli.runs.files import replacing, writing
from gacli.runs.folder import RunFolder, resume_command
from gacli.runs.lock import lock_folder


@dataclass(frozen=True)
class Job:
    config: Config
    folder: RunFolder
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables to add to the caller's environment."""
    resume: bool = False
    """Continue the folder's run if it holds one, as `resume=auto` does."""
    cluster: Cluster | None = None
    """The config's cluster, if the caller has found one already."""


def run_job(
    job: Job,
    *,
    on_event: Callable[[Event], None] = lambda event: None,
    stop: Stop | None = None,
    should_prune: Callable[[LoggedMetrics], bool] | None = None,
) -> Outcome:
    """Train until the job ends. Thread-safe; the callbacks run in the calling thread."""
    stop, status = stop or Stop(), None
    relay = Relay(job.config.tracker, job.folder, on_event)
    try:
        outcome = _plan_and_run(job, relay.observe, stop, should_prune)
        status = outcome.status if outcome.trained or outcome.status == "finished" else None
        return outcome
    finally:
        # One signal stops training, and any further one the wait for the tracker.
        was_stopped = stop.requested
        relay.close(status, gives_up=lambda: stop.at_once or stop.requested != was_stopped)


def _plan_and_run(
    job: Job,
    on_event: Callable[[Event], None],
    stop: Stop,
    should_prune: Callable[[LoggedMetrics], bool] | None,
) -> Outcome:
    try:
        job.config.tracker.check_files()
        # Plan once without the lock, so that a refused or finished run's folder may be read-only.
        request, notices = _plan(job)
        if request:
            with lock_folder(job.folder.path) as lock:
                request, notices = _plan(job)
                if request:
                    return _supervise(job, request, notices, lock, on_event, stop, should_prune)
    except GacliError as error:
        return Outcome.of_error(error)
    for notice in notices:
        on_event(notice)
    return Outcome("finished", 0)


def _plan(job: Job) -> tuple[WorkerRequest | None, list[Notice]]:
    """The request for the workers, which is None if the run has finished, and notices to show."""
    folder = job.folder
    with writing(folder.path):
        found = [file for file in folder.contents() if file.exists() and file != folder.log]
    if not found:
        require_rate(job.config)
        return WorkerRequest(config=job.config, folder=folder.path), []
    if folder.config not in found and not folder.has_trained():
        raise UserError(
            f"{folder.path} already holds {found[0].name}. Choose another run_dir, or empty it."
        )
    if job.resume or job.config.resume == "auto":
        return plan_resume(job.config, folder, from_command=not job.resume)
    read_run(folder)
    raise UserError(
        f"{folder.path} already holds a run. Continue it with `{resume_command(folder.path)}` "
        "or resume=auto, or choose another run_dir."
    )


def _supervise(
    job: Job,
    request: WorkerRequest,
    notices: Sequence[Notice],
    lock: int,
    on_event: Callable[[Event], None],
    stop: Stop,
    should_prune: Callable[[LoggedMetrics], bool] | None,
) -> Outcome:
    folder = job.folder
    request = replace(request, cluster=_cluster_as_chief(job))
    roll_back = _prepare_rollback(folder)
    try:
        with writing(folder.path):
            if request.resumed and not folder.result.exists() and began_in_format_1(folder):
                folder.update_result(first_format=1)  # Only the config that goes now shows it.
            write_config(request.config, folder.config)
            log = folder.log.open("ab", buffering=0)
    except GacliError:
        roll_back()
        raise
    with log:
        supervisor = Supervisor(
            on_event=_with_logging(on_event, log),
            stop=stop,
            log=log,
            should_prune=should_prune,
            environment=job.environment,
            locks=(lock,),
        )
        ended = supervisor.run(request, notices)
        outcome = supervisor.outcome(ended)
        _write_line(log, f"The run {outcome.status}. {outcome.cause or ''}".strip())
    if isinstance(ended.error, UserError) and not supervisor.started:
        roll_back()
        return outcome
    _record_outcome(outcome, folder)
    if isinstance(ended.error, Crashed):
        return replace(outcome, cause=f"{outcome.cause}\nThe details are in {folder.log}.")
    return outcome


def _cluster_as_chief(job: Job) -> Cluster | None:
    cluster = job.cluster or find_cluster(job.config.strategy)
    if cluster and cluster.rank:
        raise UserError(
            f"{cluster.source} makes this process {cluster.name(cluster.rank)}, and only a "
            "single `gacli train` or `gacli resume` can be one. Start this command once."
        )
    return cluster


def _prepare_rollback(folder: RunFolder) -> Callable[[], None]:
    """Return a function that undoes a refused start. It removes only what that start made."""
    with writing(folder.path):
        absent = [path for path in folder.contents() if not path.exists()]
        old_config = None if folder.config in absent else folder.config.read_bytes()

    def roll_back() -> None:
        with suppress(OSError):
            if old_config is not None:
                with replacing(folder.config) as scratch:
                    scratch.write_bytes(old_config)
                return
            for path in absent:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    return roll_back


def _record_outcome(outcome: Outcome, folder: RunFolder) -> None:
    """Write the status, which a crashed or stopped worker could not."""
    with suppress(OSError):  # On a full disk the cause is still printed, and a resume still works.
        folder.update_result(status=outcome.status, error=outcome.cause)


def _with_logging(on_event: Callable[[Event], None], log: IO[bytes]) -> Callable[[Event], None]:
    def log_and_pass_on(event: Event) -> None:
        if not isinstance(event, Progress):
            _write_line(log, describe(event))
        on_event(event)

    return log_and_pass_on


def _write_line(log: IO[bytes], text: str) -> None:
    with suppress(OSError):  # A full disk is reported by the writes that matter.
        log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode(errors="replace"))


def write_report(folder: RunFolder) -> str | None:
    """Write `report.html`, or return why not. A failure here must not fail the run."""
    try:
        from gacli.runs.report import write_run_report  # Its import is slow.

        write_run_report(folder)
    except Exception as error:
        return f"Could not write {folder.report}: {error}"
    return None

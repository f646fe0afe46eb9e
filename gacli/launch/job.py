"""A job: one config trained in one folder, from claiming the folder to recording the outcome."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

from gacli.config.order import Order
from gacli.config.saved import write_config
from gacli.config.schema import Config
from gacli.errors import GacliError, UserError
from gacli.launch.attempt import Supervisor
from gacli.launch.child import Crashed, Ended
from gacli.launch.resuming import Continuation, plan_continuation
from gacli.launch.signals import Stop
from gacli.launch.wording import describe, resume_command
from gacli.runs.claim import claim, writing
from gacli.runs.events import Event, Progress, Scored
from gacli.runs.folder import RunFolder, replacing


@dataclass(frozen=True)
class Job:
    config: Config
    folder: RunFolder
    environment: Mapping[str, str] = field(default_factory=dict)
    """Added to the caller's environment."""
    resume: bool = False
    """Continue the folder's run if it holds one, as `resume=auto` does."""


@dataclass(frozen=True)
class Outcome:
    status: Literal["finished", "interrupted", "failed"]
    exit_code: int
    cause: str | None = None
    trained: bool = True
    """False when the job ended before its first step."""


def run_job(
    job: Job,
    *,
    on_event: Callable[[Event], None] = lambda event: None,
    stop: Stop | None = None,
    should_prune: Callable[[Scored], bool] | None = None,
) -> Outcome:
    """Train until the job ends. Thread-safe; the callbacks run in the calling thread."""
    stop, folder = stop or Stop(), job.folder
    try:
        # Once without the lock, so that a refused or finished run may be read-only.
        plan = _plan(job)
        if plan.order:
            with claim(folder.path) as lock:
                plan = _plan(job)
                if plan.order:
                    with _writing_in(folder, plan.order) as log:
                        supervisor = Supervisor(
                            on_event=_logged(on_event, log),
                            stop=stop,
                            log=log,
                            should_prune=should_prune,
                            environment=job.environment,
                            held=(lock,),
                        )
                        return _train(supervisor, plan, folder)
    except GacliError as error:
        return Outcome("failed", error.exit_code, str(error), trained=False)
    for notice in plan.notices:
        on_event(notice)
    return Outcome("finished", 0, trained=False)


def _plan(job: Job) -> Continuation:
    folder = job.folder
    with writing(folder.path):
        found = [file for file in folder.contents() if file.exists() and file != folder.log]
    if not found:
        return Continuation(Order(config=job.config, folder=folder.path))
    if folder.config not in found:
        raise UserError(
            f"{folder.path} already holds {found[0].name}. Choose another run_dir, or empty it."
        )
    if job.resume or job.config.resume == "auto":
        return plan_continuation(job.config, folder)
    raise UserError(
        f"{folder.path} already holds a run. Continue it with `{resume_command(folder.path)}` "
        "or resume=auto, or choose another run_dir."
    )


@contextmanager
def _writing_in(folder: RunFolder, order: Order) -> Iterator[IO[bytes]]:
    """Write the config and open the log. A GacliError in the block puts the folder back."""
    with writing(folder.path):
        absent = [file for file in folder.contents() if not file.exists()]
        old_config = None if folder.config in absent else folder.config.read_bytes()
    try:
        with writing(folder.path):
            write_config(order.config, folder.config)
            log = folder.log.open("ab", buffering=0)
        with log:
            yield log
    except GacliError:
        with suppress(OSError):
            if old_config is None:
                for path in absent:
                    _remove(path)
            else:
                with replacing(folder.config) as scratch:
                    scratch.write_bytes(old_config)
        raise


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _logged(on_event: Callable[[Event], None], log: IO[bytes]) -> Callable[[Event], None]:
    def log_and_pass_on(event: Event) -> None:
        if not isinstance(event, Progress):
            _write_line(log, describe(event))
        on_event(event)

    return log_and_pass_on


def _write_line(log: IO[bytes], text: str) -> None:
    with suppress(OSError):  # A full disk is reported by the writes that matter.
        log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode(errors="replace"))


def _train(supervisor: Supervisor, plan: Continuation, folder: RunFolder) -> Outcome:
    assert plan.order
    ended = supervisor.run(plan.order, plan.notices)
    if isinstance(ended.error, UserError) and not supervisor.started:
        raise ended.error
    outcome = outcome_of(ended, supervisor)
    _write_line(supervisor.log, f"The run {outcome.status}. {outcome.cause or ''}".strip())
    with suppress(OSError):  # On a full disk the cause is still printed, and a resume still works.
        result = folder.read_result()
        if (result.get("status"), result.get("error")) != (outcome.status, outcome.cause):
            folder.update_result(status=outcome.status, error=outcome.cause)
    if isinstance(ended.error, Crashed):
        cause = f"{outcome.cause}\nThe details are in {folder.log}."
        return Outcome("failed", outcome.exit_code, cause, outcome.trained)
    return outcome


def outcome_of(ended: Ended, supervisor: Supervisor) -> Outcome:
    if ended.error:
        return Outcome("failed", ended.error.exit_code, str(ended.error), supervisor.started)
    exit_code = 0 if ended.value == "finished" else supervisor.stop.exit_code
    return Outcome(ended.value, exit_code, trained=supervisor.started)


def write_report(folder: RunFolder) -> str | None:
    """Write `report.html`, or return why not. The run is safe by now, and must stay a success."""
    from gacli.runs.report import write_run_report

    try:
        write_run_report(folder)
    except (OSError, ValueError, GacliError) as error:
        return f"Could not write {folder.report}: {error}"
    return None

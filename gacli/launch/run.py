"""A single `gacli train` or `gacli resume`, in the foreground of a terminal.

Under TF_CONFIG or Slurm, every worker runs one of these commands. Only the chief's has a job.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gacli.cluster.capacity import check_capacity
from gacli.cluster.discovery import find_cluster, find_external_cluster
from gacli.cluster.members import Cluster
from gacli.cluster.nvidia import may_have_gpus
from gacli.cluster.worker_request import Cancellation, WorkerRequest
from gacli.config.compose import compose
from gacli.config.credentials import refuse_credentials
from gacli.config.hydra.overrides import key_of
from gacli.config.keys import has_tag
from gacli.config.schema import Config
from gacli.config.schema.strategy import StrategyConfig
from gacli.config.schema.tags import Tag
from gacli.errors import GacliError, UserError
from gacli.launch.display import Display, Screen, describe, describe_metrics
from gacli.launch.job import Job, Outcome, run_job, write_report
from gacli.launch.process.child import Crashed
from gacli.launch.process.parent import tail
from gacli.launch.resume import auto_folder, read_run
from gacli.launch.signals import Stop, stop_on_signals
from gacli.launch.supervisor import Supervisor
from gacli.messages import counted
from gacli.runs.config_file import read_config, read_run_config
from gacli.runs.events import Event, Notice
from gacli.runs.folder import RunFolder, new_folder, resume_command

CANCEL_JOIN_SECONDS = 30


def run_in_terminal(config: Config) -> int:
    """Start the run that `config` describes, and return the exit code."""
    cluster = find_cluster(config.strategy)
    with stop_on_signals() as stop:
        if cluster and cluster.rank:
            return run_non_chief(WorkerRequest(config=config, cluster=cluster), stop).exit_code
        try:
            with folder_for(config) as folder:
                outcome = run_with_display(Job(config, folder, cluster=cluster), stop)
        except GacliError as error:
            outcome = Outcome.of_error(error)
            _print_error(outcome.cause)
        if cluster and not outcome.launched:
            cancel_other_workers(config, cluster, outcome, stop)
    return outcome.exit_code


def resume_in_terminal(path: Path, overrides: list[str]) -> int:
    """Continue the run in `path`, and return the exit code."""
    folder = RunFolder(path)
    joining = _config_for_joining(folder, overrides)
    cluster = find_external_cluster(joining.strategy) if joining else None
    with stop_on_signals() as stop:
        if joining and cluster and cluster.rank:
            request = WorkerRequest(config=joining, cluster=cluster, overrides=tuple(overrides))
            return run_non_chief(request, stop).exit_code
        try:
            config = _config_for_resume(folder, overrides)
            outcome = run_with_display(Job(config, folder, resume=True, cluster=cluster), stop)
        except GacliError as error:
            outcome = Outcome.of_error(error)
            _print_error(outcome.cause)
        if joining and cluster and not outcome.launched:
            cancel_other_workers(joining, cluster, outcome, stop)
    return outcome.exit_code


def run_with_display(job: Job, stop: Stop, says_error: bool = True) -> Outcome:
    folder = job.folder
    with Display() as display:
        outcome = run_job(job, on_event=display.show, stop=stop)
    say = display.screen.say
    if outcome.trained and not stop.at_once and (problem := write_report(folder)):
        say(problem)
    if outcome.status == "interrupted":
        say(f"Interrupted. Continue with: {resume_command(folder.path)}", style="bold")
    elif outcome.status == "failed":
        if says_error:
            _print_error(outcome.cause)
    else:
        result = folder.read_result()
        verb = "Finished" if outcome.trained else "This run has already finished"
        steps, metrics = counted(result["steps"], "step"), describe_metrics(result["metrics"])
        display.screen.say_figures(f"{verb} after {steps}: {metrics}", style="bold")
    if outcome.status == "finished" or (outcome.status == "failed" and outcome.trained):
        say(f"The run's folder: {folder.path}")
    return outcome


@contextmanager
def folder_for(config: Config) -> Iterator[RunFolder]:
    if config.run_dir or config.resume == "auto":
        yield RunFolder(config.run_dir) if config.run_dir else auto_folder(config)
        return
    path = new_folder()
    try:
        yield RunFolder(path)
    finally:
        with suppress(OSError):
            path.rmdir()  # It is empty only if the job was refused.


def _config_for_resume(folder: RunFolder, overrides: list[str]) -> Config:
    read_run(folder)
    config = read_run_config(folder, overrides)
    if config.run_dir:
        raise UserError(
            f"A resume continues in {folder.path}, so run_dir cannot be set. To branch off, copy "
            "the folder and resume the copy."
        )
    if overrides:
        refuse_credentials(config, saved=read_config(folder.config))
    for warning in check_capacity(config, may_have_gpus()):
        Screen().say(f"Warning: {warning}")
    return config


def _config_for_joining(folder: RunFolder, overrides: list[str]) -> Config | None:
    """Enough config to join the environment's cluster, if any. This host may lack the folder."""
    try:
        if find_external_cluster(StrategyConfig()) is None:
            return None
    except UserError:  # The job reports this, if its strategy reads the environment.
        return None
    try:
        return read_config(folder.config, overrides)
    except GacliError:
        return compose([text for text in overrides if has_tag(key_of(text), Tag.PER_HOST)])


def run_non_chief(request: WorkerRequest, stop: Stop) -> Outcome:
    """Run a worker of rank 1 or more. It prints little, since srun merges all workers' output."""
    assert request.cluster and request.cluster.rank
    label, screen = f"[{request.cluster.name(request.cluster.rank)}]", Screen()

    def show(event: Event) -> None:
        if isinstance(event, Notice):
            screen.say(f"{label} {describe(event)}")

    # This worker has no folder, so its log is shown only after a crash.
    with tempfile.TemporaryFile() as log:
        supervisor = Supervisor(on_event=show, stop=stop, log=log)
        ended = supervisor.run(request)
        outcome = supervisor.outcome(ended)
        if isinstance(ended.error, Crashed):
            _print_error(f"{label} {outcome.cause}\n\nIts output ended:\n{tail(log)}")
        elif ended.error:
            _print_error(f"{label} {outcome.cause}")
        else:
            screen.say(f"{label} {outcome.status.capitalize()}. The chief has the run's folder.")
    return outcome


def cancel_other_workers(config: Config, cluster: Cluster, outcome: Outcome, stop: Stop) -> None:
    """Tell workers that have commands of their own that the chief will not train, and why."""
    if not cluster.is_external or len(cluster.members) == 1:
        return
    reason = outcome.cause or "The run has already finished."
    request = WorkerRequest(
        config=config,
        cluster=cluster,
        join_seconds=CANCEL_JOIN_SECONDS,
        cancellation=Cancellation(outcome.exit_code, reason),
    )
    with tempfile.TemporaryFile() as log:
        Supervisor(on_event=lambda event: None, stop=stop, log=log).attempt(request)


def _print_error(cause: str | None) -> None:
    Screen(stderr=True).say(f"error: {cause}", style="red")

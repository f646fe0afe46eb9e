"""One run in the foreground: its folder, its signals, its progress and its last lines."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gacli.config.batch import counted
from gacli.config.recipe import recipe
from gacli.config.saved import read_config
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.launch.job import Job, Outcome, run_job, write_report
from gacli.launch.resuming import LIMITS, read_run
from gacli.launch.signals import stop_on_signals
from gacli.launch.terminal import Display, Screen
from gacli.launch.wording import describe_metrics, resume_command
from gacli.runs.claim import new_folder, outputs_root
from gacli.runs.folder import RunFolder


def run_in_terminal(config: Config, resume: Path | None = None) -> int:
    """Train a new run, or continue the one in the folder `resume`. Returns the exit code."""
    with stop_on_signals() as stop:
        chosen = resume or config.run_dir or _folder_for_recipe(config)
        folder = RunFolder(chosen or new_folder())
        with Display() as display:
            job = Job(config, folder, resume=resume is not None)
            outcome = run_job(job, on_event=display.show, stop=stop)
        if not chosen:
            with suppress(OSError):
                folder.path.rmdir()  # Only if it is empty: the job was refused.
        if outcome.trained and not stop.at_once and (problem := write_report(folder)):
            display.screen.say(problem)
        _say_how_it_ended(outcome, folder, display.screen)
    return outcome.exit_code


def resume_in_terminal(path: Path, overrides: Sequence[str]) -> int:
    folder = RunFolder(path)
    read_run(folder)
    config = read_config(folder.config, overrides)
    if config.run_dir:
        raise UserError(
            f"A resume continues in {path}, so run_dir cannot be set. To branch off, copy the "
            "folder and resume the copy."
        )
    return run_in_terminal(config, resume=path)


def _folder_for_recipe(config: Config) -> Path | None:
    """Under `resume=auto`, a folder that the same command finds again."""
    if config.resume != "auto":
        return None
    keys = {key: value for key, value in recipe(config).items() if key not in LIMITS}
    # The recipe leaves out where the files are, which is what tells two datasets apart here.
    sources = [config.dataset.model_dump(), config.model.model_dump()]
    text = json.dumps([keys, sources], sort_keys=True, default=str)
    return outputs_root() / f"auto-{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def _say_how_it_ended(outcome: Outcome, folder: RunFolder, screen: Screen) -> None:
    if outcome.status == "failed":
        Screen(stderr=True).say(f"error: {outcome.cause}", style="red")
        if outcome.trained:
            screen.say(f"The run's folder: {folder.path}")
    elif outcome.status == "interrupted":
        screen.say(f"Interrupted. Continue with: {resume_command(folder.path)}", style="bold")
    else:
        result = folder.read_result()
        verb = "Finished" if outcome.trained else "This run has already finished"
        steps, metrics = counted(result["steps"], "step"), describe_metrics(result["metrics"])
        screen.say(f"{verb} after {steps}: {metrics}", style="bold")
        screen.say(f"The run's folder: {folder.path}")

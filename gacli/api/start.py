"""`gacli.train`. It starts the same processes as the command, so the caller's stays as it was."""

import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig

from gacli.api.inputs import Inputs, add_data, add_model, check_loss, match_earlier_inputs, stored
from gacli.api.overrides import Overrides, as_arguments
from gacli.api.run import Run
from gacli.cluster.discovery import find_cluster
from gacli.cluster.members import Cluster
from gacli.cluster.worker_request import WorkerRequest
from gacli.config.compose import compose
from gacli.config.hydra.overrides import key_of
from gacli.config.schema import Config
from gacli.errors import GacliError, UserError
from gacli.launch.checks import check_single_run
from gacli.launch.display import Screen, describe
from gacli.launch.job import Job, Outcome
from gacli.launch.process.server import warm_up
from gacli.launch.run import (
    cancel_other_workers,
    folder_for,
    run_non_chief,
    run_with_display,
)
from gacli.launch.signals import Stop, stop_on_signals
from gacli.runs.config_file import with_inputs_in
from gacli.runs.events import Notice
from gacli.runs.folder import RunFolder, resume_command

if TYPE_CHECKING:
    import keras


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or a scheduler's signal stopped the run. `except Exception` lets this pass."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path
        """The folder to resume. Only the chief has one."""


def train(
    overrides: Overrides = (),
    model: "keras.Model | None" = None,
    data: Any = None,
) -> Run:
    """Train as `gacli train` does, and return the run's result, history and model.

    Args:
        overrides: as on the command line, `["epochs=3"]`, or as values, `{"epochs": 3}`.
        model: in place of the `model` group. A copy trains, and this one is left as it is.
        data: in place of the `dataset` group: `(x, y)`, `(x, y, weights)`, a `tf.data.Dataset` or
            a `keras.utils.PyDataset`; a dict of those under "train", "validation" and "test"; or
            a `gacli.data.Data`.

    Raises:
        UserError: the config, the model or the data is at fault.
        GacliError: the run failed. `Diverged`, `OutOfMemory` and `WorkerLost` are its other kinds.
        Interrupted: a signal stopped the run, after a checkpoint.
    """
    arguments, inputs = as_arguments(overrides), Inputs()
    with suppress(OSError):  # The job tries again, and explains a failure.
        warm_up()
    if model is not None:
        _refuse_two_sources(arguments, "model", "model")
        add_model(inputs, model)
    if data is not None:
        _refuse_two_sources(arguments, "dataset", "data")
        add_data(inputs, data, model)
    config = _compose(arguments, inputs)

    cluster = find_cluster(config.strategy)
    if cluster and cluster.rank:
        folder = None
        with (
            tempfile.TemporaryDirectory() as scratch,
            _prepared(config, arguments, inputs, RunFolder(Path(scratch))) as config,
            stop_on_signals() as stop,
        ):
            outcome = run_non_chief(WorkerRequest(config=config, cluster=cluster), stop)
    else:
        with folder_for(config) as chosen:
            folder = RunFolder(chosen.path.absolute())
            outcome, stop = _run_as_chief(config, arguments, inputs, folder, cluster)
    if stop.requested:
        _call_handler(stop.exit_code - 128)
        raise _interrupted(outcome, folder)
    if outcome.error:
        outcome.error.args = (outcome.cause,)
        raise outcome.error
    if outcome.status == "interrupted":  # The signal went to another process.
        raise _interrupted(outcome, folder)
    return Run(folder, inputs.own_code)


def _refuse_two_sources(arguments: Sequence[str], group: str, parameter: str) -> None:
    for argument in arguments:
        if key_of(argument) in (group, f"{group}._target_", f"{group}.path"):
            raise UserError(f"Both {parameter}= and the override {argument} are given. Drop one.")


def _compose(arguments: list[str], inputs: Inputs) -> Config:
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script and any(name.endswith(".pkl") for name in inputs.files):
        # A pickle refers to the script's modules by name, and later commands must find them.
        arguments = [f"import_dir={Path(script).parent.absolute()}", *arguments]
    callers = HydraConfig.instance().cfg  # The caller may be a Hydra application too.
    try:
        return compose([*inputs.arguments, *arguments])
    finally:
        HydraConfig.instance().cfg = callers


def _run_as_chief(
    config: Config, arguments: list[str], inputs: Inputs, folder: RunFolder, cluster: Cluster | None
) -> tuple[Outcome, Stop]:
    stop = Stop()
    try:
        check_loss(inputs, config, folder)
        with _prepared(config, arguments, inputs, folder) as ready, stop_on_signals() as stop:
            outcome = run_with_display(Job(ready, folder, cluster=cluster), stop, says_error=False)
    except GacliError as error:
        outcome = Outcome.of_error(error)
    if cluster and not outcome.launched:
        cancel_other_workers(config, cluster, outcome, stop)
    return outcome, stop


@contextmanager
def _prepared(
    config: Config, arguments: list[str], inputs: Inputs, folder: RunFolder
) -> Iterator[Config]:
    """Write the call's model and data in `folder`, and yield the checked config that names them."""
    if config.resume == "auto" and folder.has_trained():
        config = match_earlier_inputs(inputs, config, folder)
    with stored(inputs.files, folder):
        config = with_inputs_in(folder.path, config)
        warnings = [Notice(text, warning=True) for text in check_single_run(config, arguments)]
        for notice in (*inputs.notices, *warnings):
            Screen().say(describe(notice))
        yield config


def _call_handler(number: int) -> None:
    """The run took this signal, and the caller's own handler has yet to see it."""
    handler = signal.getsignal(number)
    was_passed_on = number in (signal.SIGUSR1, signal.SIGUSR2)
    if callable(handler) and handler is not signal.default_int_handler and not was_passed_on:
        signal.raise_signal(number)


def _interrupted(outcome: Outcome, folder: RunFolder | None) -> Interrupted:
    if folder is None or not folder.config.exists():
        return Interrupted("The run was stopped.")
    if outcome.status == "finished":
        return Interrupted(f"The run in {folder.path} finished as it was stopped.", folder.path)
    return Interrupted(f"Continue with: {resume_command(folder.path)}", folder.path)

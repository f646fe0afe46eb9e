import csv
import json
import math
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import gacli.cli.report  # noqa: F401  It must bind write_comparison before `trainer` replaces that.
from gacli.launch.job import Outcome
from gacli.runs.events import LoggedMetrics


@pytest.fixture(autouse=True)
def leave_logging_alone(monkeypatch):
    """Hydra's launcher and submitit reset logging, which makes absl close pytest's stderr."""
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)


@pytest.fixture
def summary():
    def read(folder):
        with (Path(folder) / "summary.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return read


@pytest.fixture
def tiny(tmp_path):
    """Overrides for real jobs that take little more than their start-up."""
    draw = np.random.default_rng(0)
    x = draw.normal(size=(90, 4)).astype("float32")
    y = (x[:, 0] > 0).astype("int32")
    np.savez(tmp_path / "tiny.npz", x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:])
    return [
        *("dataset=arrays", f"dataset.path={tmp_path / 'tiny.npz'}", "model.hidden=4"),
        *("optimizer=sgd", "global_batch_size=16", "jit=false", "deterministic=true"),
    ]


class Trainer:
    """Stands in for training, where what is tested is the choosing and ranking of jobs.

    After each epoch of one step, the loss is (log10(rate) + 2)² + seed / 10 + 1 / epoch.
    """

    def __init__(self):
        self.started = []
        self.before = lambda job, stop: None
        """May return an `Outcome` to end the job with."""
        self._lock = threading.Lock()

    def __call__(self, job, *, on_event, stop, should_prune):
        with self._lock:
            self.started.append(job)
        if outcome := self.before(job, stop):
            job.folder.update_result(status=outcome.status)
            return outcome
        rate, epochs = job.config.optimizer.learning_rate, job.config.total_steps(1)
        rate = 0.001 if rate == "auto" else rate
        floor = (math.log10(rate) + 2) ** 2 + job.config.seed / 10 if rate else math.nan
        for epoch in range(1, epochs + 1):
            loss = floor + 1 / epoch
            metrics = {"loss": loss, "val_loss": loss, "val_accuracy": 1 / (1 + loss)}
            with job.folder.metrics.open("a") as log:
                print(json.dumps({"step": epoch, **metrics}), file=log)
            if (
                epoch < epochs
                and should_prune
                and should_prune(LoggedMetrics(epoch, epoch, metrics))
            ):
                break
        job.folder.update_result(status="finished", steps=epoch, metrics=metrics)
        return Outcome("finished", 0, trained=False)

    @property
    def numbers(self):
        return [int(job.folder.path.name) for job in self.started]


def interrupt_job(number):
    """For `Trainer.before`: Ctrl-C comes as that job starts."""

    def interrupt(job, stop):
        if job.folder.path.name == str(number):
            stop.request(signal.SIGINT)
            return Outcome("interrupted", stop.exit_code)

    return interrupt


@pytest.fixture
def trainer(monkeypatch):
    stand_in = Trainer()
    monkeypatch.setattr("gacli.sweep.runner.run_job", stand_in)
    # These two only take time: TensorFlow's import, and the charts.
    monkeypatch.setattr("multiprocessing.forkserver.ensure_running", lambda: None)
    monkeypatch.setattr("gacli.runs.report.write_comparison", lambda *_, **__: None)
    return stand_in

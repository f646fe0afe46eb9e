import json
import shlex
import shutil
import statistics
from pathlib import Path

import pytest
from rich.console import Console

from gacli.config.compose import compose
from gacli.launch.job import Outcome
from gacli.runs.config_file import read_config
from gacli.runs.events import LoggedMetrics, Progress, Started
from gacli.runs.report import write_comparison
from gacli.runs.sweep_folder import JobState, SweepJob
from gacli.sweep.progress import ProgressTable
from tests.sweep.conftest import interrupt_job

RATES = "optimizer.learning_rate=0,1,0.01,0.1"


def table_after(output, heading):
    lines = output[output.index(heading) :].splitlines()[1:]
    return [line.split() for line in lines]


def test_jobs_are_ranked_and_nan_never_wins(gacli, trainer, summary):
    for metric in ("val_loss", "val_accuracy"):
        answer = gacli("train", "-m", RATES, f"run_dir={metric}", f"sweep.metric={metric}")
        ranked = table_after(answer.output, " rank ")[:4]
        assert [row[:2] for row in ranked] == [
            ["1", "2"],
            ["2", "3"],
            ["3", "1"],
            ["0", "finished"],
        ]
    rows = summary("val_loss")
    assert list(rows[0])[:3] == ["job", "status", "optimizer.learning_rate"]
    assert [row["val_loss"] for row in rows] == ["", "4.1", "0.1", "1.1"]


def test_the_report_shows_the_swept_keys(gacli, trainer, monkeypatch):
    monkeypatch.setattr("gacli.runs.report.write_comparison", write_comparison)
    assert gacli("train", "-m", RATES, "run_dir=s").code == 0
    assert "optimizer.learning_rate" in Path("s/report.html").read_text()


def test_the_printed_command_repeats_the_best_job(gacli, trainer):
    path = Path("it's ${x}, é=1.npz")
    path.touch()
    line = [RATES, "dataset=arrays", f"dataset.path={path}", "sweep.parallel=2", "run_dir=s"]
    output = gacli("train", "-m", *line).output
    words = shlex.split(output.partition("Repeat it with:\n")[2].splitlines()[0])
    assert words[:2] == ["gacli", "train"]
    assert compose(words[2:]) == read_config(Path("s/2/config.yaml"))


def test_seeds_are_shown_as_a_mean_and_a_spread(gacli, trainer):
    output = gacli("train", "-m", "seed=0,1,5", "optimizer.learning_rate=0.1,0.01").output
    best, other = table_after(output, "mean val_loss")[:2]
    losses = [0.1, 0.2, 0.6]
    assert best == ["0.01", "0.3000", f"{statistics.stdev(losses):.4f}", "3", "of", "3"]
    assert other[:2] == ["0.1", "1.3000"]


def test_overrides_stay_text_in_the_summary_and_the_terminal(gacli, trainer, summary):
    line = ["model._target_=my.build", "+model.note='=1+1','[red]x',-2", "run_dir=s"]
    assert "[red]x" in gacli("train", "-m", *line).output
    assert [row["model.note"] for row in summary("s")] == ["'=1+1", "[red]x", "-2"]


def fail_on_seed_1(job, stop):
    return Outcome("failed", 1, "It broke.") if job.config.seed == 1 else None


def test_fail_fast_stops_at_the_first_failure_and_a_resume_runs_the_rest(gacli, trainer, summary):
    trainer.before = fail_on_seed_1
    assert gacli("train", "-m", "seed=0,1,2", "sweep.fail_fast=true", "run_dir=s").code == 1
    assert [row["status"] for row in summary("s")] == ["finished", "failed", "pending"]
    trainer.before = lambda job, stop: None
    assert gacli("resume", "s").code == 0
    assert trainer.numbers == [0, 1, 1, 2]


@pytest.fixture
def interrupted(gacli, trainer):
    Path("mine.yaml").write_text("epochs: 4")
    trainer.before = interrupt_job(1)
    answer = gacli("train", "-m", "seed=0,1,2", "-cn", "mine", "run_dir=s")
    assert answer.code == 130
    assert f"gacli resume {Path('s').absolute()}" in answer.output
    trainer.before, trainer.started = lambda job, stop: None, []


def test_a_moved_sweep_resumes_from_elsewhere_with_its_frozen_configs(
    gacli, trainer, interrupted, summary, monkeypatch
):
    Path("mine.yaml").write_text("epochs: 9")
    Path("away").mkdir()
    shutil.move("s", "away/moved")
    monkeypatch.chdir("away")
    answer = gacli("resume", "moved", "accum_steps=2", "sweep.parallel=1")
    assert (answer.code, "epochs: 4 in the run, 9 now" in answer.output) == (0, True)
    assert trainer.numbers == [1, 2]
    assert {(job.config.epochs, job.config.accum_steps) for job in trainer.started} == {(4, 2)}
    assert [row["status"] for row in summary("moved")] == ["finished"] * 3


def test_after_an_edit_only_the_frozen_config_is_offered(gacli, trainer, interrupted):
    Path("mine.yaml").write_text("epochs: 9")
    again = gacli("train", "-m", "seed=0,1,2", "-cn", "mine", "run_dir=s", "resume=auto")
    assert (again.code, "epochs: 4 in the run, 9 now" in again.output) == (2, True)
    command = gacli("resume", "s").output.partition("Repeat it with:\n")[2].splitlines()[0]
    assert compose(shlex.split(command)[2:]) == read_config(Path("s/0/config.yaml"))


def test_more_epochs_extend_every_job(gacli, trainer, interrupted, summary):
    assert gacli("resume", "s", "epochs=6").code == 0
    assert [row["steps"] for row in summary("s")] == ["6"] * 3


def test_resume_auto_starts_a_sweep_or_continues_it(gacli, trainer, interrupted):
    line = ["train", "-m", "seed=0,1,2", "-cn", "mine", "resume=auto"]
    assert gacli(*line, "run_dir=s").code == gacli(*line, "run_dir=new").code == 0
    assert trainer.numbers == [1, 2, 0, 1, 2]
    assert gacli("train", "-m", "seed=5,6", "resume=auto", "run_dir=s").code == 2


def test_a_resume_refuses_another_recipe_by_name(gacli, trainer, interrupted):
    for change in ("seed=4", "optimizer.learning_rate=1", "run_dir=t", "accum_steps=999"):
        answer = gacli("resume", "s", change)
        assert (answer.code, trainer.started) == (2, [])
        assert change.partition("=")[0] in answer.output.partition("\nA resume may")[0]
    assert gacli("resume", "s").code == 0


@pytest.mark.slow
def test_a_later_resume_replaces_the_layout_of_an_earlier_one(gacli, trainer, interrupted):
    trainer.before = interrupt_job(1)
    assert gacli("resume", "s", "accum_steps=2", "strategy.devices=2").code == 130
    trainer.before = lambda job, stop: None
    assert gacli("resume", "s", "micro_batch_size=8", "strategy=one_device").code == 0
    config = trainer.started[-1].config
    assert (config.accum_steps, config.micro_batch_size, config.strategy.devices) == (
        None,
        8,
        "auto",
    )


def test_a_later_format_is_refused(gacli, trainer, interrupted):
    file = Path("s/sweep.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 3}))
    answer = gacli("resume", "s")
    assert answer.code == 2
    assert "Upgrade gacli" in answer.output


@pytest.mark.slow
@pytest.mark.parametrize("plug_ins", [["launcher"], ["sweeper"], ["launcher", "sweeper"]])
def test_hydras_own_plug_ins_give_the_same_summary(gacli, trainer, summary, plug_ins):
    trainer.before = fail_on_seed_1
    line = ["train", "-m", "seed=0,1,2", "epochs=2"]
    assert gacli(*line, "run_dir=ours").code == 1
    assert gacli(*line, "run_dir=theirs", *(f"hydra/{kind}=basic" for kind in plug_ins)).code == 1
    assert summary("theirs") == summary("ours")
    assert summary("ours")[1]["error"] == "It broke."
    trainer.before, trainer.started = lambda job, stop: None, []
    assert (gacli("resume", "theirs").code, trainer.numbers) == (0, [1])


def test_the_live_table_follows_the_running_jobs_of_a_long_sweep():
    progress = ProgressTable("val_loss", " ".join)
    jobs = [SweepJob(number, [f"seed={number}"], None) for number in range(500)]
    for job in jobs:
        progress.set_state(
            job, JobState("running" if job.number == 300 else "pending"), quietly=True
        )
    for event in (
        Started("", 0, 40),
        LoggedMetrics(20, 1, {"val_loss": 0.25}),
        Progress(23, 2, 1, 1),
    ):
        progress.on_event(jobs[300], event)
    console = Console(record=True, width=80)
    console.print(progress.table())
    lines = [line.split() for line in console.export_text().splitlines()]
    assert ["300", "running", "23/40", "val_loss", "0.2500", "seed=300"] in lines
    assert lines[-1] == ["499", "pending,", "1", "running"]
    assert len(lines) < progress.screen.height


def test_a_job_that_its_scheduler_loses_fails_alone(gacli, trainer, summary, monkeypatch):
    submitit = pytest.importorskip("submitit", reason="needs the slurm extra")
    submitted = []

    def lose(executor, launcher, overrides, *_):
        submitted.extend(lines[0] for lines in overrides)
        frames = '  File "job.py", line 1, in run\n    run()\n' * 9
        trace = f"Traceback (most recent call last):\n{frames}TimeoutError: It timed out."
        raise submitit.core.utils.UncompletedJobError(f"The job failed with trace:\n{trace}")

    monkeypatch.setattr(submitit.AutoExecutor, "map_array", lose)
    answer = gacli("train", "-m", "seed=0,1", "hydra/launcher=submitit_local", "run_dir=s")
    assert (answer.code, submitted) == (1, ["seed=0", "seed=1"])
    assert all("It timed out." in row["error"] for row in summary("s"))

"""A sweep's files, edited, cut short or missing: each recovers, or has a remedy that works."""

import json
import re
import shutil
from pathlib import Path

import pytest

from gacli.runs.config_file import read_config
from tests.sweep.conftest import interrupt_job

RATE = "optimizer.learning_rate"
SWEEP = ["train", "-m", f"{RATE}=0.1,0.01,1", "epochs=3", "run_dir=s"]
SEARCH = ["search", f"{RATE}=tag(log,interval(1e-6,1e2))", "optimizer=sgd,adam", "epochs=4"]
SEARCH += ["search.trials=5", "run_dir=s"]


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def cut(path):
    data = path.read_bytes()
    path.write_bytes(data[: data.rfind(b"\n", 0, len(data) // 2) + 1])


def holding(text):
    return lambda path: path.write_text(text)


def replacing(old, new):
    def edit(path):
        edited, count = re.subn(old, new, path.read_text())
        assert count
        path.write_text(edited)

    return edit


@pytest.fixture(scope="module")
def made():
    return {}


@pytest.fixture
def stopped(gacli, trainer, summary, made, tmp_path_factory):
    """Leave in `s` a sweep that stopped at its last job but one. Returns the full summary."""

    def make(command):
        if command[0] not in made:
            assert gacli(*command).code == 0
            whole = summary("s")
            shutil.rmtree("s")
            trainer.before = interrupt_job(len(whole) - 2)
            assert gacli(*command).code == 130
            trainer.before = lambda job, stop: None
            made[command[0]] = whole, shutil.move("s", tmp_path_factory.mktemp("stopped"))
        whole, folder = made[command[0]]
        shutil.copytree(folder, "s")
        return whole

    return make


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "damage"),
    [
        (SWEEP, {"0": remove, "1/overrides.json": cut, "2/config.yaml": cut}),
        (SWEEP, {"0/config.yaml": remove, "1/overrides.json": holding("{}"), "2": remove}),
        (SEARCH, {"0/overrides.json": cut, "1": remove, "2": remove, "3/config.yaml": cut}),
        (SEARCH, {"study.db": remove, "1/result.json": remove}),
    ],
)
def test_a_resume_writes_lost_files_again_and_says_so(gacli, stopped, summary, command, damage):
    whole = stopped(command)
    for name, do in damage.items():
        do(Path("s", name))
    answer = gacli("resume", "s")
    assert (answer.code, summary("s")) == (0, whole), answer.output
    assert "Warning" in answer.output
    rates = [read_config(Path("s", row["job"], "config.yaml")).optimizer for row in whole]
    assert [each.learning_rate for each in rates] == [float(row[RATE]) for row in whole]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "name", "damage"),
    [
        (SWEEP, "0/overrides.json", replacing("=0.1", "=0.5")),
        (SWEEP, "0/overrides.json", holding('["not an override"]')),
        (SWEEP, "2/config.yaml", replacing("learning_rate: 1.0", "learning_rate: 2")),
        (SEARCH, "study.db", cut),
    ],
)
def test_a_damaged_file_is_named_and_removing_it_works(
    gacli, stopped, summary, command, name, damage
):
    whole = stopped(command)
    damage(Path("s", name))
    answer = gacli("resume", "s")
    assert (answer.code, name in answer.output, "Remove" in answer.output) == (2, True, True)
    remove(Path("s", name))
    assert (gacli("resume", "s").code, summary("s")) == (0, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "damage"),
    [
        (SWEEP, remove),
        (SWEEP, cut),
        (SWEEP, replacing('"epochs=3"', "3")),
        (SWEEP, replacing("epochs=3", "optimizer=nothing")),
        (SEARCH, replacing("epochs=4", "epochs=9")),
    ],
)
def test_the_first_command_replaces_a_damaged_sweep_json(gacli, stopped, summary, command, damage):
    whole = stopped(command)
    damage(Path("s/sweep.json"))
    answer = gacli("resume", "s")
    assert (answer.code, "resume=auto" in answer.output) == (2, True), answer.output
    Path("s/sweep.json").unlink(missing_ok=True)
    other = [line.replace("epochs=", "max_steps=") for line in command]
    assert gacli(*other, "resume=auto").code == 2
    assert (gacli(*command, "resume=auto").code, summary("s")) == (0, whole)


def test_jobs_that_an_edited_command_cannot_give_back_are_named(gacli, stopped, summary):
    whole = stopped(SWEEP)
    replacing("0.01,1", "0.01,7,8")(Path("s/sweep.json"))
    remove(Path("s/2"))
    answer = gacli("resume", "s")
    assert "sweep.json no longer gives" in answer.output and "Job 2 is left out" in answer.output
    assert summary("s") == whole[:2]


def test_a_shuffled_sweep_restores_the_job_that_it_lost(gacli, trainer, summary):
    assert gacli("train", "-m", "seed=shuffle(range(6))", "run_dir=s").code == 0
    whole = summary("s")
    remove(Path("s/3"))
    assert (gacli("resume", "s").code, summary("s")) == (0, whole)
    assert json.loads(Path("s/3/overrides.json").read_text())[0] == f"seed={whole[3]['seed']}"

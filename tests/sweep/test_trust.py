"""Resuming a sweep that someone else started."""

import json
from pathlib import Path

import pytest

from gacli.runs import trust
from tests.sweep.conftest import interrupt_job

SWEEP = ["train", "-m", "optimizer.learning_rate=0.1,0.01", "epochs=1", "run_dir=sweep"]


@pytest.fixture
def hand_over(gacli, trainer, tmp_path, monkeypatch):
    """Interrupt a sweep as its second job starts, and go on as another user."""

    def hand_over(*command):
        trainer.before = interrupt_job(1)
        gacli(*command)
        trainer.before, trainer.started = lambda job, stop: None, []
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
        monkeypatch.setattr(trust, "_trusted_by_this_process", set())

    return hand_over


def edit_json(path, change):
    Path(path).write_text(json.dumps(change(json.loads(Path(path).read_text()))))


def put_code_in_a_config():
    config = Path("sweep/1/config.yaml")
    config.write_text(config.read_text().replace("import_dir: null", "import_dir: /own"))


@pytest.mark.parametrize(
    "edit",
    [
        put_code_in_a_config,
        lambda: edit_json("sweep/sweep.json", lambda old: old | {"config_dir": str(Path.cwd())}),
        lambda: edit_json("sweep/sweep.json", lambda old: old | {"changes": ["import_dir=/own"]}),
        lambda: edit_json("sweep/1/overrides.json", lambda old: [*old, "import_dir=/own"]),
    ],
)
def test_code_in_any_of_a_sweeps_files_needs_trust(gacli, trainer, hand_over, edit):
    hand_over(*SWEEP)
    edit()
    run = gacli("resume", "sweep")
    assert (run.code, "--trust" in run.output, trainer.numbers) == (2, True, []), run.output
    assert (gacli("resume", "sweep", "--trust").code, trainer.numbers) == (0, [1])


def test_a_stock_sweep_needs_none(gacli, trainer, hand_over):
    hand_over(*SWEEP)
    assert (gacli("resume", "sweep").code, trainer.numbers) == (0, [1])


def test_giving_the_command_again_vouches_for_its_code(gacli, trainer, hand_over):
    command = [*SWEEP, "model._target_=own.build", "resume=auto"]
    hand_over(*command)
    assert gacli("resume", "sweep").code == 2
    assert (gacli(*command).code, trainer.numbers) == (0, [1])

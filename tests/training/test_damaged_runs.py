"""A resume notices what was edited, cut short or removed since the run's checkpoint."""

import json
import math
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from gacli.config.recipe import recipe as recipe_of
from gacli.errors import UserError
from gacli.runs.folder import RunFolder
from gacli.training.checkpoints import Checkpoints
from gacli.training.resume import recipe_changes
from tests.harness import Recipe, as_first_release, configure, mlp, vectors

BASE = ["dataset=fashion_mnist_small", "model=mlp"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    x, y = vectors()
    keys = ("global_batch_size=16", "epochs=2", "checkpoint.every_steps=2", "optimizer=sgd")
    return Recipe(
        tmp_path_factory.mktemp("damage"), mlp(), x, y, *keys, x_test=x[:20], y_test=y[:20]
    )


@pytest.fixture(scope="module")
def finished_once(recipe):
    return recipe.train()


@pytest.fixture
def folder(finished_once, tmp_path):
    return RunFolder(shutil.copytree(finished_once.folder.path, tmp_path / "run"))


@pytest.mark.slow
def test_an_edited_config_is_refused_by_key_until_it_is_put_back(gacli):
    x, y = vectors()
    np.savez("d.npz", x_train=x, y_train=y)
    keys = ("dataset=arrays", "dataset.path=d.npz", "max_steps=2", "jit=false", "run_dir=run")
    assert gacli("train", *keys).code == 0
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("beta_1: 0.9\n", "beta_1: 0.5\n"))
    refused = gacli("resume", "run", "max_steps=3")
    assert refused.code == 2
    assert "optimizer.beta_1: 0.9 in the run, 0.5 now" in refused.output
    config.write_text(config.read_text().replace("beta_1: 0.5\n", "beta_1: 0.9\n"))
    done = gacli("resume", "run", "max_steps=3")
    assert done.code == 0
    assert "warning" not in done.output.lower()


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        ([], ["accum_steps=4", "jit=false", "epochs=30", "log_every_steps=5"], []),
        ([], ["seed=1", "model.hidden=[3]"], ["model.hidden", "seed"]),
        (["task.loss._target_=a.b"], [], ["task.loss._target_"]),
        (["task.loss._target_=a.b"], ["task.loss._target_=a.b", "task.loss.c=1"], ["task.loss.c"]),
    ],
)
def test_only_changes_to_the_recipe_count(before, after, changed):
    saved = json.loads(json.dumps(recipe_of(configure([*BASE, *before]))))
    lines = recipe_changes(saved, configure([*BASE, *after]))
    assert sorted(line.partition(":")[0] for line in lines) == changed


def test_a_key_that_is_newer_than_the_checkpoint_counts_only_off_its_default():
    saved = recipe_of(configure(BASE))
    del saved["seed"]
    assert recipe_changes(saved, configure(BASE)) == []
    assert recipe_changes(saved, configure([*BASE, "seed=1"])) == [
        "seed: not set in the run, 1 now"
    ]


def test_another_recipe_is_refused_by_key(recipe, folder):
    with pytest.raises(UserError, match=r"optimizer\.momentum: 0\.0 in the run, 0\.5 now"):
        recipe.train("optimizer.momentum=0.5", folder=folder)


def test_a_checkpoint_without_a_recipe_resumes_without_a_warning(recipe, folder):
    as_first_release(folder)
    events = recipe.train(folder=folder).events
    assert [event for event in events if getattr(event, "warning", False)] == []


def test_fewer_steps_than_are_done_are_refused(recipe, folder):
    with pytest.raises(UserError, match="has done 8 steps, and now has only 4"):
        recipe.train("epochs=1", folder=folder)


def test_an_edit_to_the_users_code_is_reported(recipe, tmp_path, monkeypatch):
    source = tmp_path / "edited_loss.py"
    source.write_text("def loss(targets, outputs):\n    return outputs[:, 0] ** 2\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    key = "task.loss._target_=edited_loss.loss"
    run = recipe.train(key, "epochs=1")
    source.write_text(source.read_text().replace("** 2", "** 4"))
    assert "since the checkpoint, in edited_loss." in recipe.train(key, folder=run.folder).notices


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["state.data-00000-of-00001", "state.index"])
@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        Path.unlink,
        lambda path: os.truncate(path, 100),
        lambda path: os.truncate(path, 0),
    ],
)
def test_a_damaged_checkpoint_is_skipped(folder, name, damage):
    damage(folder.checkpoints / "step-000000008" / name)
    notices = []
    arrays = Checkpoints(folder.checkpoints, keep=3).read_newest(notices.append)
    assert json.loads(arrays["position"].tobytes())["step"] == 6
    assert ["step-000000008 is damaged; using step-000000006" in n.text for n in notices] == [True]


def test_missing_files_are_reported(recipe, folder, finished_once):
    shutil.rmtree(folder.checkpoints / "step-000000008")
    folder.best_model.unlink()
    folder.metrics.unlink()
    run = recipe.train(folder=folder)
    assert "had reached step 8, but its newest checkpoint is of step 6" in run.notices
    assert "best.keras is missing. It held the model of step 4" in run.notices
    assert "lacks 6 records" in run.notices
    assert list(folder.tensorboard.glob("before-step-6/events.*"))
    assert [w.tobytes() for w in run.weights] == [w.tobytes() for w in finished_once.weights]


@pytest.mark.parametrize("released", [False, True])
def test_a_garbled_record_is_reported_and_the_others_are_kept(recipe, folder, released):
    if released:
        as_first_release(folder)
    lines = folder.metrics.read_bytes().splitlines(keepends=True)
    lines[2] = b'\0\0\xff"loss": 0.5}\n'
    folder.metrics.write_bytes(b"".join([b'{"step": 99}\n', *lines, lines[0], b"\0\0\n"]))
    run = recipe.train(folder=folder)
    assert "lacks 1 record of the steps up to 8" in run.notices
    assert [record["step"] for record in run.records] == [1, 2, 4, 5, 6, 7, 8]
    assert all(math.isfinite(record["loss"]) for record in run.records)

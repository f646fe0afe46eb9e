"""A run that stops and goes on ends where one that never stopped does."""

import errno
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gacli.errors import GacliError, UserError
from gacli.pipeline.example_order import ExampleOrder
from gacli.runs.folder import RunFolder
from tests.harness import LIMIT, Recipe, assert_same_run, drift, mlp, seeded, untimed, vectors

FIXTURES = Path(__file__).parent / "released"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Three epochs of four steps, with everything on that a checkpoint has to carry."""
    generator = np.random.default_rng(0)
    x, y = generator.integers(0, 256, (64, 4, 4), "uint8"), generator.integers(0, 3, 64)
    hidden = [layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3)]
    return Recipe(
        tmp_path_factory.mktemp("resume"),
        seeded(keras.Input((4, 4)), layers.Flatten(), *hidden, layers.Dense(3)),
        x[:53],
        y[:53],
        *("global_batch_size=16", "accum_steps=2", "epochs=3", "deterministic=true"),
        *("dataset.shuffle=true", "dataset.augment.flip=true", "dataset.augment.crop_padding=1"),
        *("batch_norm.mode=ghost", "batch_norm.group_size=4", "schedule=cosine"),
        *("optimizer.learning_rate=0.05", "optimizer.use_ema=true", "optimizer.ema_momentum=0.6"),
        "checkpoint.every_steps=2",
        x_test=x[53:],
        y_test=y[53:],
    )


@pytest.fixture(scope="module")
def whole(recipe):
    return recipe.train()


@pytest.fixture(scope="module")
def stopped_once(recipe):
    return recipe.train(stop_at=6)


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A copy, under a name that TensorFlow would read as a pattern."""
    return RunFolder(shutil.copytree(stopped_once.folder.path, tmp_path / "moved [1] *"))


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.checkpoints.iterdir())


def test_an_interruption_in_mid_epoch_checkpoints_and_does_not_validate(stopped_once):
    assert (stopped_once.result["status"], stopped_once.result["steps"]) == ("interrupted", 6)
    assert [r["step"] for r in stopped_once.records if "val_loss" in r] == [4]
    assert not stopped_once.folder.model.exists()


def test_the_same_layout_resumes_bit_for_bit_and_rereads_nothing(
    recipe, whole, stopped, monkeypatch
):
    indices, fetched = ExampleOrder.indices, []

    def counting(self, step, replica):
        share = indices(self, step, replica)
        fetched.append(0 if self.seed is None else len(share))
        return share

    monkeypatch.setattr(ExampleOrder, "indices", counting)
    run = recipe.train(folder=stopped)
    assert_same_run(run, whole)
    assert run.result["resumed_from_step"] == 6
    assert sum(fetched) == 3 * 53 - (53 + 2 * 16)
    best = [keras.saving.load_model(one.folder.best_model).get_weights() for one in (run, whole)]
    assert [w.tobytes() for w in best[0]] == [w.tobytes() for w in best[1]]


@pytest.mark.slow
def test_another_layout_resumes_within_the_limit(recipe, whole, stopped):
    recipe.train("accumulation=optimizer", folder=stopped, replicas=2, stop_at=8)
    run = recipe.train("accumulation=none", "accum_steps=1", folder=stopped, replicas=3)
    assert run.result["resumed_from_step"] == 8
    assert drift(run.weights, whole.weights, recipe.start) <= LIMIT
    for ours, theirs in zip(untimed(run.records), untimed(whole.records), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_damaged_checkpoint_falls_back_and_no_step_is_logged_twice(recipe, whole, stopped):
    os.truncate(stopped.checkpoints / "step-000000006" / "state.index", 100)
    with stopped.metrics.open("a") as lines:
        lines.write('{"step": 7, "lo')
    run = recipe.train(folder=stopped)
    assert "step-000000006 is damaged; using step-000000004" in run.notices
    assert_same_run(run, whole)

    events = EventAccumulator(
        str(shutil.copytree(stopped.tensorboard, stopped.path.parent / "events"))
    )
    logged = [(event.step, event.value) for event in events.Reload().Scalars("loss")]
    assert logged == [(record["step"], record["loss"]) for record in whole.records]


def test_only_the_last_few_checkpoints_stay(whole):
    assert checkpoints(whole.folder) == [8, 10, 12]


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_checkpoints_whole(recipe, stopped, monkeypatch):
    save = tf.raw_ops.SaveV2
    before = {path: path.read_bytes() for path in stopped.checkpoints.glob("*/*")}

    def filling_up(**arguments):
        save(**arguments)
        raise tf.errors.ResourceExhaustedError(None, None, f"state; {os.strerror(errno.ENOSPC)}")

    with (
        monkeypatch.context() as patch,
        pytest.raises(GacliError, match=r"step 8 .* No space left"),
    ):
        patch.setattr(tf.raw_ops, "SaveV2", filling_up)
        recipe.train(folder=stopped)
    assert checkpoints(stopped) == [2, 4, 6]
    assert {path: path.read_bytes() for path in stopped.checkpoints.glob("*/*")} == before


def test_changed_data_is_refused(recipe, stopped, tmp_path):
    arrays = dict(np.load(recipe.path / "data.npz"))
    arrays["x_train"][17, 0, 0] ^= 1
    np.savez(tmp_path / "other.npz", **arrays)
    before = stopped.metrics.read_bytes(), stopped.result.read_bytes()
    with pytest.raises(UserError, match="The training data changed"):
        recipe.train(f"dataset.path={tmp_path / 'other.npz'}", folder=stopped)
    assert (stopped.metrics.read_bytes(), stopped.result.read_bytes()) == before


def test_an_edited_model_is_refused_by_its_layer(recipe, stopped, tmp_path):
    model = keras.saving.load_model(recipe.path / "model.keras")
    model.layers[3].rate = 0.5
    model.save(tmp_path / "edited.keras")
    with pytest.raises(UserError, match=r"'dropout.*' had rate=0\.3, and now has 0\.5"):
        recipe.train(f"model.path={tmp_path / 'edited.keras'}", folder=stopped)


def test_the_timer_checkpoints_by_default(tmp_path):
    recipe = Recipe(tmp_path, mlp(), *vectors(), "global_batch_size=16", "epochs=2")
    assert checkpoints(recipe.train().folder) == [8]
    often = recipe.train("checkpoint.every_seconds=1e-9", "checkpoint.keep=9")
    assert checkpoints(often.folder)[0] == 1


def test_the_loss_scale_and_callbacks_carry_on(tmp_path):
    x, y = vectors()
    x[:8] *= 100  # These overflow float16 at first.
    callbacks = (
        "callbacks=[{_target_: keras.callbacks.ReduceLROnPlateau, monitor: loss, min_delta: 1e6, "
        "patience: 2}, {_target_: tests.training.watchers.halve_the_rate_each_epoch}]"
    )
    model = seeded(keras.Input((6,)), layers.Dense(8), layers.Dense(3))
    recipe = Recipe(
        tmp_path,
        model,
        x,
        y,
        "global_batch_size=16",
        "epochs=5",
        "precision=mixed_float16",
        callbacks,
    )
    whole = recipe.train()
    assert whole.result["skipped_steps"] > 0
    rates = [record["learning_rate"] for record in whole.records[::4]]
    assert rates == pytest.approx([5e-4, 2.5e-4, 1.25e-4, 6.25e-6, 3.125e-6])
    first = recipe.train("checkpoint.every_steps=1", stop_at=10)
    assert_same_run(recipe.train(folder=first.folder), whole)


@pytest.mark.parametrize("version", sorted(path.name for path in FIXTURES.iterdir()))
def test_a_released_folder_still_resumes(gacli, tmp_path, version):
    """Never regenerate these: add a folder for each new format."""
    folder = RunFolder(shutil.copytree(FIXTURES / version / "run", tmp_path / "run"))
    done = gacli("resume", folder.path, "strategy=mirrored", "jit=false")
    assert done.code == 0, done.output
    with np.load(FIXTURES / version / "weights.npz") as saved:
        start, end = (
            [saved[name] for name in saved if name.startswith(at)] for at in ("start", "end")
        )
    assert drift(keras.saving.load_model(folder.model).get_weights(), end, start) <= LIMIT
    assert [record["step"] for record in folder.read_metrics()] == list(range(1, 9))
    assert folder.read_result()["resumed_from_step"] == 3

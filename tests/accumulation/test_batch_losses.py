"""Losses over the whole batch in the trainer: layouts, checkpoints, scores and notices."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from gacli.errors import UserError
from gacli.runs.folder import RunFolder
from tests.accumulation import losses
from tests.harness import LIMIT, Recipe, Run, as_first_release, drift, mlp, seeded, vectors

SIZES = ("global_batch_size=23", "max_steps=8")
SGD = ("optimizer=sgd", "optimizer.learning_rate=0.1", *SIZES)
LEARNED_SCALE = "task.loss._target_=tests.accumulation.losses.InBatchNegatives"
ADAM_EMA = (
    *("optimizer.learning_rate=0.01", "optimizer.global_clipnorm=0.5"),
    *("optimizer.use_ema=true", "optimizer.ema_momentum=0.5"),
)
X, LABELS = vectors()
HELD_OUT = dict(zip(("x_test", "y_test"), vectors(31, seed=1), strict=True))


def towers():
    """A bias on the positives would have a gradient of zero, whose rounding Adam magnifies."""
    return seeded(keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(4, use_bias=False))


def with_scale(run):
    with np.load(run.folder.path / "model.loss.npz") as saved:
        return [*run.weights, *saved.values()]


@pytest.fixture(scope="module")
def contrastive(tmp_path_factory):
    """A recipe with a learned scale; and a tape's start, end and validation loss for it."""
    model, loss = towers(), losses.InBatchNegatives()
    path = tmp_path_factory.mktemp("contrastive")
    recipe = Recipe(path, model, X, LABELS, *SIZES, *ADAM_EMA, LEARNED_SCALE, **HELD_OUT)
    weights = [*model.trainable_weights, loss.scale]
    start = [weight.numpy() for weight in weights]
    optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.5, use_ema=True, ema_momentum=0.5)
    for step in range(8):
        with tf.GradientTape() as tape:
            value = loss(0, model(X[step % 3 * 23 :][:23]))
        optimizer.apply(tape.gradient(value, weights), weights)
    optimizer.finalize_variable_values(weights)
    batches = np.split(HELD_OUT["x_test"], [23])
    val_loss = sum(len(x) * float(loss(0, model(x))) for x in batches) / 31
    return recipe, start, [weight.numpy() for weight in weights], val_loss


@pytest.mark.slow
def test_a_learned_scale_resumes_on_another_layout(contrastive):
    recipe, start, expected, val_loss = contrastive
    first = recipe.train("accum_steps=4", "checkpoint.every_steps=4", stop_at=4)
    assert (first.result["status"], first.result["steps"]) == ("interrupted", 4)
    run = recipe.train("accumulation=optimizer", replicas=2, folder=first.folder)
    assert drift(with_scale(run), expected, start) <= LIMIT
    assert with_scale(run)[-1] - start[-1] == pytest.approx(expected[-1] - start[-1], rel=1e-3)
    assert run.result["metrics"]["val_loss"] == pytest.approx(val_loss, rel=1e-5)
    assert run.result["split_invariant"]


@pytest.mark.slow
def test_workers_and_evaluate_agree_with_the_whole_batch(gacli, contrastive, tmp_path):
    recipe, start, expected, val_loss = contrastive
    layout = ("strategy.workers=2", "strategy.accelerator=cpu", "accum_steps=2")
    done = gacli("train", *recipe.overrides, *layout, "run_dir=run")
    assert done.code == 0, done.output
    folder = RunFolder(tmp_path / "run")
    assert drift(with_scale(Run(folder, [])), expected, start) <= LIMIT
    assert folder.read_result()["metrics"]["val_loss"] == pytest.approx(val_loss, rel=1e-5)

    done = gacli("evaluate", "run", "--json")
    assert done.code == 0, done.output
    scores = json.loads(done.output[done.output.index("{") : done.output.rindex("}") + 1])
    assert scores["metrics"]["val_loss"] == pytest.approx(val_loss, rel=1e-5)


@pytest.mark.slow
def test_verify_passes(gacli, contrastive):
    done = gacli("verify", *contrastive[0].overrides, "strategy=mirrored", "accum_steps=3")
    assert done.code == 0, done.output
    assert "PASS: the layout does not change the weights" in done.output


@pytest.mark.slow
def test_a_checkpoint_from_before_batch_scope_resumes_with_a_warning(
    contrastive, monkeypatch, tmp_path
):
    """Such a run took every loss on each micro-batch, and kept no weight of the loss."""
    recipe, start, _, _ = contrastive
    unclipped = ("optimizer.global_clipnorm=null",)
    with monkeypatch.context() as patch:
        patch.setattr("gacli.accumulation.objective.loss_variables", lambda *_: [])
        patch.setattr(losses.InBatchNegatives, "loss_scope", "example", raising=False)
        first = recipe.train(*unclipped, "accum_steps=2", "checkpoint.every_steps=4", stop_at=4)
        as_first_release(first.folder)
        copy = RunFolder(shutil.copytree(first.folder.path, tmp_path / "copy"))
        same = recipe.train(*unclipped, "max_steps=5", folder=copy)
    # Unsplit, the next step is the same for the model's weights.
    run = recipe.train(*unclipped, "max_steps=5", folder=first.folder)
    assert drift(run.weights, same.weights, start[:-1]) <= LIMIT
    assert with_scale(run)[-1] != start[-1]
    assert (run.result["loss_scope"], run.result["split_invariant"]) == ("batch", False)
    assert "Up to step 4, this run's" in run.notices


@pytest.fixture(scope="module")
def circle(tmp_path_factory):
    """Circle with dropout, ghost batch norm and sample weights, and its unsplit run."""
    model = seeded(
        keras.Input((6,)),
        layers.Dense(8, use_bias=False),
        layers.BatchNormalization(momentum=0.5),
        layers.Dropout(0.3),
        layers.Dense(4),
        layers.UnitNormalization(),
    )
    keys = ("task.loss={_target_: keras.losses.Circle, gamma: 2}", "batch_norm.mode=ghost")
    weights = np.random.default_rng(1).uniform(0, 2, 53).astype("float32")
    path = tmp_path_factory.mktemp("circle")
    recipe = Recipe(
        path, model, X, LABELS, *SGD, *keys, "batch_norm.group_size=4", w_train=weights, **HELD_OUT
    )
    return recipe, recipe.train()


@pytest.mark.parametrize(
    ("replicas", "layout"),
    [
        (1, "accum_steps=3"),
        pytest.param(2, "accum_steps=1 jit=true", marks=pytest.mark.slow),
        pytest.param(2, "accum_steps=2 jit=true", marks=pytest.mark.slow),
    ],
)
def test_dropout_statistics_and_metrics_count_once(circle, replicas, layout):
    recipe, whole = circle
    run = recipe.train(*layout.split(), replicas=replicas)
    assert drift(run.weights, whole.weights, recipe.start) <= LIMIT
    assert run.result["metrics"] == pytest.approx(whole.result["metrics"], rel=1e-4)
    assert run.result["split_invariant"]


@pytest.mark.parametrize(
    ("precision", "replicas", "unit"),
    [
        ("mixed_float16", 1, 2**-11),
        pytest.param("mixed_bfloat16", 2, 2**-8, marks=pytest.mark.slow),
    ],
)
def test_mixed_precision_follows_float32(contrastive, precision, replicas, unit):
    recipe, start, expected, _ = contrastive
    run = recipe.train(f"precision={precision}", "accum_steps=3", replicas=replicas)
    assert run.result["skipped_steps"] == 0
    assert unit / 30 < drift(with_scale(run), expected, start) < 4 * unit


@pytest.mark.slow
def test_inputs_that_stay_on_the_host(contrastive, monkeypatch):
    monkeypatch.setattr("gacli.pipeline.blocks.DEVICE_BUDGET", 64)
    recipe, start, expected, _ = contrastive
    assert drift(with_scale(recipe.train("accum_steps=3", replicas=2)), expected, start) <= LIMIT


@pytest.mark.slow
def test_a_recurrent_model_on_replicas_under_xla(tmp_path):
    model = seeded(keras.Input((3, 2)), layers.SimpleRNN(4, "sigmoid"))
    y = np.eye(4, dtype="float32")[LABELS]
    keys = ("task=regression", "task.loss._target_=keras.losses.Tversky", "jit=true")
    recipe = Recipe(tmp_path, model, X.reshape(-1, 3, 2), y, *SGD, *keys)
    expected, _ = recipe.plain_keras(keras.optimizers.SGD(0.1), keras.losses.Tversky(), 23, 8)
    assert drift(recipe.train(replicas=2).weights, expected, recipe.start) <= LIMIT


def mean_of_squares(y_true, y_pred):
    return ops.mean(ops.square(y_pred))


def test_a_scalar_mean_may_be_declared_to_have_example_scope(tmp_path):
    loss = f"task.loss._target_={__name__}.mean_of_squares"
    recipe = Recipe(tmp_path, mlp(), X, LABELS, *SGD, loss, "accum_steps=3")
    run = recipe.train("task.loss_scope=example")
    expected, _ = recipe.plain_keras(keras.optimizers.SGD(0.1), mean_of_squares, 23, 8)
    assert drift(run.weights, expected, recipe.start) <= LIMIT
    assert (run.result["loss_scope"], run.result["split_invariant"]) == ("example", True)


@keras.saving.register_keras_serializable("tests")
class Balancing(layers.Layer):
    def call(self, inputs):
        self.add_loss(ops.sum(ops.square(ops.mean(ops.softmax(inputs), axis=0))))
        return inputs


def test_an_added_loss_that_couples_examples_is_refused_under_a_split(tmp_path):
    recipe = Recipe(tmp_path, mlp(Balancing(name="router")), X, LABELS, *SGD)
    whole = recipe.train("max_steps=1")
    assert whole.result["split_invariant"] and "layout" not in whole.notices
    named = r"'router' \(Balancing\) adds a loss that is not a mean.*allow_drift=true"
    with pytest.raises(UserError, match=named):
        recipe.train("max_steps=2", "accum_steps=2", folder=whole.folder)
    assert whole.result["status"] == "finished"


class Widening(layers.Layer):
    """Takes 16 MB for each example."""

    def call(self, inputs):
        return ops.mean(ops.tanh(inputs[..., None] * ops.linspace(0.0, 1.0, 2**18)), axis=-1)


def wide_model():
    return mlp(Widening())


@pytest.mark.slow
def test_the_probe_fits_where_the_batch_does_not(gacli, tmp_path):
    np.savez("data.npz", x_train=X[:16], y_train=LABELS[:16])
    done = gacli(
        *("train", "dataset=arrays", "dataset.path=data.npz", "dataset.validation_fraction=0"),
        *(f"model._target_={__name__}.wide_model", "task.loss._target_=keras.losses.Circle"),
        *("global_batch_size=16", "max_steps=1", "accum_steps=auto", "memory_limit=250MB"),
        *("jit=false", "run_dir=run"),
    )
    assert done.code == 0, done.output
    result = RunFolder(tmp_path / "run").read_result()
    assert result["accum_steps"] > 1
    assert result["split_invariant"]


@pytest.mark.slow
def test_dropout_and_ghost_batch_norm_on_workers_with_two_devices_each(gacli, circle, tmp_path):
    recipe, whole = circle
    cluster = ("strategy.workers=2", "strategy.devices=2", "strategy.accelerator=cpu")
    done = gacli("train", *recipe.overrides, *cluster, "run_dir=run")
    assert done.code == 0, done.output
    run = Run(RunFolder(tmp_path / "run"), [])
    assert drift(run.weights, whole.weights, recipe.start) <= LIMIT
    assert run.result["metrics"] == pytest.approx(whole.result["metrics"], rel=1e-4)

"""Validation, early stopping, logging, XLA and profiling."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from gacli.accumulation.step import Step
from gacli.assembly.position import Position
from gacli.assembly.settings import resolve_auto_settings
from gacli.errors import Diverged, UserError
from gacli.layout import xla
from gacli.runs.folder import RunFolder
from gacli.strategies.context import DistributedContext
from gacli.training import notices
from gacli.training.timers import Timers
from tests.harness import (
    LIMIT,
    Recipe,
    configure,
    cross_entropy,
    drift,
    mlp,
    strategy_of,
    tokens,
    vectors,
)
from tests.training.watchers import Centre


def best_weight(run):
    return keras.saving.load_model(run.folder.best_model).get_weights()[0].item()


def test_early_stopping_keeps_the_best_model_and_survives_a_resume(overshooting):
    keys = ("validation.every_steps=1", "validation.patience=3")
    run = overshooting.train(*keys, folder=overshooting.train(*keys, stop_at=5).folder)
    assert (run.result["status"], run.result["steps"], run.result["best_step"]) == (
        "finished",
        6,
        3,
    )
    assert best_weight(run) == pytest.approx(1 - 0.8**3)
    assert run.weights[0].item() == pytest.approx(1 - 0.8**6)
    assert "Stopped early at step 6" in run.notices


def test_min_delta_counts_for_patience_and_not_for_the_best_model(overshooting):
    run = overshooting.train(
        "validation.every_steps=1", "validation.patience=2", "validation.min_delta=0.5"
    )
    assert (run.result["steps"], run.result["best_step"]) == (3, 3)


def test_validation_every_n_steps_by_another_metric_and_direction(overshooting):
    keys = ("validation.every_steps=5", "validation.metric=val_mae", "validation.direction=max")
    run = overshooting.train(*keys, "log_every_steps=3")
    assert [r["step"] for r in run.records] == [3, 4, 5, 6, 8, 9, 10, 12]
    assert [r["step"] for r in run.records if "val_mae" in r] == [5, 10, 12]
    assert best_weight(run) == pytest.approx(1 - 0.8**12)
    # The validation at step 5 has not disturbed the second epoch's running sums.
    errors = 0.8 ** np.arange(4, 8)
    assert (run.records[4]["mae"], run.records[4]["epoch_loss"]) == pytest.approx(
        (errors.mean(), np.mean(errors**2))
    )


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("validation.metric=val_los", "Did you mean 'val_loss'"),
        ("schedule.warmup_steps=13", "longer than the run"),
        ("profile.steps=[3, 13]", "ends after the run"),
    ],
)
def test_settings_that_could_not_apply_are_refused(overshooting, key, message):
    with pytest.raises(UserError, match=message):
        overshooting.train(key)


def test_an_average_of_no_updates_is_the_starting_weights(tmp_path):
    x, y = vectors()
    keys = ("optimizer.use_ema=true", "precision=mixed_float16", "max_steps=2")
    recipe = Recipe(tmp_path, mlp(dtype="mixed_float16"), x * 1e6, y, *keys)
    run = recipe.train()
    assert run.result["skipped_steps"] == 2
    assert [w.tobytes() for w in run.weights] == [w.tobytes() for w in recipe.start]


def test_a_last_validation_that_is_not_finite_fails_the_run(tmp_path):
    """One step takes the weight from 0 to 2e30, and the squared error overflows."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    ones = np.ones((4, 1), "float32")
    twice = np.concatenate([ones, ones])
    keys = ("task=regression", "optimizer=sgd", "optimizer.learning_rate=1e30", "max_steps=1")
    folder = RunFolder(tmp_path)
    with pytest.raises(Diverged, match="at step 1, gave val_loss=inf"):
        Recipe(tmp_path, model, ones, ones, *keys, x_test=twice, y_test=twice).train(folder=folder)
    assert folder.read_result()["status"] == "failed"
    with pytest.raises(Diverged, match="weights that are not finite"):
        Recipe(tmp_path, model, ones, ones * 1e10, *keys).train()


def test_a_last_metric_that_is_not_finite_is_a_warning():
    position = Position(metrics={"val_loss": 1.0, "val_r2": float("nan")})
    (notice,) = notices.closing(position, Timers(60))
    assert notice.warning and "val_r2 is not finite" in notice.text


def test_early_stopping_without_validation_data_is_refused(tmp_path):
    with pytest.raises(UserError, match="no validation split"):
        Recipe(tmp_path, mlp(), *vectors()).train("validation.patience=2")


@pytest.mark.parametrize("jit", [pytest.param("jit=true", marks=pytest.mark.slow), "jit=false"])
def test_the_step_is_traced_once_and_its_graph_does_not_grow(tmp_path, monkeypatch, jit):
    forward, sizes = Step.update_metrics, []

    def measured(*arguments):
        result = forward(*arguments)
        sizes.append(len(tf.compat.v1.get_default_graph().get_operations()))
        return result

    monkeypatch.setattr(Step, "update_metrics", measured)
    recipe = Recipe(tmp_path, mlp(), *vectors(1100), "global_batch_size=1024", "epochs=2", jit)
    for accum_steps in (8, 512):
        recipe.train(f"accum_steps={accum_steps}")
    assert sizes == [sizes[0]] * 2


@keras.saving.register_keras_serializable("tests")
class BeyondXla(keras.layers.Layer):
    def __init__(self, foreseen, **kwargs):
        super().__init__(**kwargs)
        self.foreseen = foreseen

    def call(self, inputs):
        if self.foreseen:
            return inputs + tf.ensure_shape(
                tf.numpy_function(np.cos, [tf.ones(())], tf.float32), ()
            )
        return inputs + tf.cast(tf.histogram_fixed_width(inputs, [-9.0, 9.0])[0], tf.float32)


@pytest.mark.slow
@pytest.mark.parametrize("foreseen", [True, False])
def test_a_model_that_xla_cannot_compile_falls_back_with_a_notice(tmp_path, foreseen):
    recipe = Recipe(
        tmp_path,
        mlp(BeyondXla(foreseen)),
        *vectors(),
        "global_batch_size=23",
        "max_steps=4",
        "accum_steps=2",
    )
    run = recipe.train("jit=auto")
    assert run.result["jit"] is False
    assert "XLA cannot compile" in run.notices
    weights, _ = recipe.plain_keras(keras.optimizers.Adam(), cross_entropy(), 23, 4)
    assert drift(run.weights, weights, recipe.start) <= LIMIT
    with pytest.raises(UserError, match="jit=false"):
        recipe.train("jit=true")


@keras.saving.register_keras_serializable("tests")
class ReadsFirstDevice(keras.layers.Layer):
    """Its variable stays on one device, as an int32 weight stays on a GPU's host."""

    variable = None

    def call(self, inputs):
        return inputs * ReadsFirstDevice.variable


@pytest.mark.slow
def test_xla_falls_back_on_a_variable_of_another_device(tmp_path, monkeypatch):
    monkeypatch.setattr(ReadsFirstDevice, "variable", tf.Variable(1.0))
    keys = ("global_batch_size=23", "max_steps=1", "jit=auto")
    recipe = Recipe(tmp_path, mlp(ReadsFirstDevice()), *vectors(), *keys)
    run = recipe.train(replicas=2)
    assert "XLA cannot compile" in run.notices
    weights, _ = recipe.plain_keras(keras.optimizers.Adam(), cross_entropy(), 23, 1)
    assert drift(run.weights, weights, recipe.start) <= LIMIT
    # The first replica had already counted its examples when the second failed.
    logits = keras.saving.load_model(recipe.path / "model.keras")(recipe.x[:23])
    accuracy = np.mean(np.argmax(logits, -1) == recipe.y[:23])
    assert run.result["metrics"]["accuracy"] == pytest.approx(accuracy)


@pytest.mark.slow
def test_jit_auto_follows_the_model(tmp_path):
    def convolving(size):
        convolution = keras.layers.Conv2D(2, size, padding="same")
        return [keras.layers.Reshape((2, 2, 2)), convolution, keras.layers.Flatten()]

    for middle, jit in ((convolving(2), True), (convolving(5), False)):
        run = Recipe(tmp_path, mlp(*middle), *vectors(), "max_steps=1", "jit=auto").train()
        assert (run.result["jit"], "XLA" in run.notices) == (jit, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("onednn", "accum_steps", "jit"), [(True, 1, False), (True, 8, True), (False, 1, True)]
)
def test_jit_auto_leaves_large_thin_convolutions_to_onednn(
    tmp_path, monkeypatch, onednn, accum_steps, jit
):
    monkeypatch.setattr(xla, "uses_onednn", lambda: onednn)
    # The convolution's output is 1 MB for each example.
    layers = keras.layers
    model = mlp(
        layers.Reshape((2, 2, 2)),
        layers.UpSampling2D(32),
        layers.Conv2D(64, 2, padding="same"),
        layers.GlobalAveragePooling2D(),
    )
    keys = ("max_steps=1", "jit=auto", "global_batch_size=24", f"accum_steps={accum_steps}")
    assert Recipe(tmp_path, model, *vectors(), *keys).train().result["jit"] == jit


@pytest.mark.parametrize(
    ("accelerator", "capabilities", "chosen"),
    [
        ("cpu", [], "float32"),
        ("tpu", [], "mixed_bfloat16"),
        ("gpu", [(6, 1)], "float32"),
        ("gpu", [(9, 0), (7, 5)], "mixed_float16"),
        ("gpu", [(8, 0)], "mixed_bfloat16"),
    ],
)
def test_precision_auto_suits_the_oldest_device(monkeypatch, accelerator, capabilities, chosen):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: capabilities)
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda device: {"compute_capability": device}
    )
    dist = DistributedContext(
        strategy=strategy_of(1), accelerator=accelerator, devices=("stand-in",)
    )
    config = configure(["dataset=fashion_mnist_small", "model=mlp", "precision=auto"])
    assert resolve_auto_settings(config, dist).precision == chosen


def traced_events(run):
    (trace,) = run.folder.tensorboard.glob("plugins/profile/*/*.xplane.pb")
    return [
        plane.event_metadata[event.metadata_id].name
        for plane in XSpace.FromString(trace.read_bytes()).planes
        for line in plane.lines
        for event in line.events
    ]


def test_no_input_pipeline_starts_the_tuner_that_can_delay_its_end(overshooting, monkeypatch):
    tunes, start = [], tf.data.Dataset.__iter__

    def watched(dataset):
        tunes.append(dataset.options().autotune.enabled)
        return start(dataset)

    monkeypatch.setattr(tf.data.Dataset, "__iter__", watched)
    overshooting.train("max_steps=1")
    assert tunes == [False, False]  # Training and validation.


def test_a_profile_covers_the_steps_asked_for(overshooting):
    names = traced_events(overshooting.train("profile.steps=[3, 6]"))
    assert sum(name.endswith(":AssignSubVariableOp") for name in names) == 4


@pytest.mark.slow
@pytest.mark.parametrize("accum_steps", [1, 3])
def test_xla_compiles_once_short_last_batch_included(tmp_path, accum_steps):
    layers = [keras.layers.Embedding(11, 5), keras.layers.Dropout(0.1), keras.layers.Dense(11)]
    model = keras.Sequential([keras.Input((7,), dtype="int32"), *layers])
    recipe = Recipe(tmp_path, model, *tokens(), "global_batch_size=23", "max_steps=4", "jit=true")
    names = traced_events(recipe.train(f"accum_steps={accum_steps}", "profile.steps=[1, 4]"))
    assert names.count("CpuCompiler::RunBackend") == 1


@pytest.mark.slow
def test_xla_compiles_a_users_layer_once_for_each_size(tmp_path):
    middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), Centre()
    recipe = Recipe(tmp_path, mlp(*middle), *vectors(), "global_batch_size=23", "epochs=2")
    ghost = "batch_norm.mode=ghost", "batch_norm.group_size=4"
    split = "jit=true", "accum_steps=3", "allow_drift=true"
    names = traced_events(recipe.train(*split, *ghost, "profile.steps=[4, 6]"))
    assert "CpuExecutable::ExecuteAsyncOnStream" in names
    assert "CpuCompiler::RunBackend" not in names


@pytest.mark.parametrize(("input_seconds", "said"), [(0.5, "25%"), (0.3, None)])
def test_waiting_for_input_is_a_share_of_training_alone(input_seconds, said):
    now = 0
    timers = Timers(checkpoint_seconds=60, clock=lambda: now)
    now += 9  # The first call compiles, and does not count.
    timers.add_call(steps=1, examples=10, seconds=9, input_seconds=5)
    with timers.paused():
        now += 100
    now += 2
    timers.add_call(steps=8, examples=80, seconds=2, input_seconds=input_seconds)
    assert (timers.input_wait_share, timers.examples_per_second) == (input_seconds / 2, 40)
    texts = [notice.text for notice in notices.closing(Position(), timers)]
    assert [f"waited for input {said}" in text for text in texts] == ([True] if said else [])


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["model", "optimizer"])
def test_the_saved_model_loads_without_gacli(tmp_path, wrapper):
    model = mlp(keras.layers.BatchNormalization(), keras.layers.Dropout(0.1))
    run = Recipe(tmp_path, model, *vectors(), "max_steps=1", "batch_norm.mode=ghost").train(
        f"accumulation={wrapper}", "accum_steps=2"
    )
    script = (
        "import sys; sys.modules['gacli'] = None; import keras;"
        "print(keras.saving.load_model(sys.argv[1]).count_params())"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", script, run.folder.model], capture_output=True, text=True
    )
    assert loaded.stdout.strip() == str(model.count_params()), loaded.stderr

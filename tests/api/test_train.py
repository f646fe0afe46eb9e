"""`gacli.train` from a process that has used TensorFlow, against the command and plain Keras."""

import json
import os
import shutil
import signal
import sys
import textwrap
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli import Diverged, Interrupted, UserError, train
from gacli.data import Data, DataInfo, Split
from tests.harness import LIMIT, cross_entropy, drift, mlp, plain_keras, seeded, vectors
from tests.launch.processes import finish, running, wait_until

X, Y = vectors()
DATA = {"train": (X, Y), "validation": vectors(11, seed=1)}
RECIPE = {
    "optimizer": "sgd",
    "optimizer.learning_rate": 0.1,
    "global_batch_size": 14,
    "dataset.shuffle": False,
    "epochs": 2,
    "jit": False,
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings():
    signals = [signal.getsignal(number) for number in signal.valid_signals()]
    return signals, Path.cwd(), keras.config.dtype_policy().name, sys.path[:], dict(os.environ)


def drift_from_keras(run, model, x=X, steps=8):
    start = model.get_weights()
    optimizer = keras.optimizers.SGD(0.1)
    expected, _ = plain_keras(model, optimizer, cross_entropy(), (x, Y, None), 14, steps)
    return drift(run.model.get_weights(), expected, start)


def test_it_gives_the_weights_of_the_command_and_of_keras_in_any_layout(gacli):
    model, before = mlp(), settings()
    start = model.get_weights()
    run = train(RECIPE, model, DATA)
    split = train(RECIPE | {"strategy.devices": 2, "accum_steps": 3}, model, DATA)
    assert (split.result["replicas"], split.result["accum_steps"]) == (2, 3)
    assert all(map(np.array_equal, model.get_weights(), start))

    model.save("start.keras")
    np.savez("data.npz", x_train=X, y_train=Y)
    files = ["model=file", "model.path=start.keras", "dataset=arrays", "dataset.path=data.npz"]
    overrides = [f"{key}={value}" for key, value in RECIPE.items()]
    assert gacli("train", *files, *overrides, "run_dir=command").code == 0
    commands = keras.saving.load_model("command/model.keras").get_weights()
    assert all(map(np.array_equal, run.model.get_weights(), commands))
    assert drift(split.model.get_weights(), commands, start) < LIMIT
    assert drift_from_keras(run, model) < LIMIT

    x, y = DATA["validation"]
    assert run.history["step"] == [4, 8]
    assert run.history["val_loss"][-1] == pytest.approx(float(cross_entropy()(y, model(x))), 1e-4)
    assert run.history["loss"][-1] == run.result["metrics"]["loss"]
    best = float(cross_entropy()(y, run.best_model(x)))
    assert min(run.history["val_loss"]) == pytest.approx(best, 1e-4)
    assert settings() == before


@pytest.mark.slow
def test_a_moved_folder_with_local_classes_resumes_evaluates_and_predicts(gacli):
    class Scale(keras.Layer):
        def call(self, inputs):
            return inputs * factor

    def wave(inputs):
        return keras.ops.sin(inputs)

    factor = 1.5
    model = mlp(Scale(), keras.layers.Activation(wave), keras.layers.Lambda(lambda x: x + 1))
    first = train(RECIPE | {"epochs": 1, "run_dir": "first"}, model, DATA)
    assert isinstance(first.model.layers[1], Scale)
    shutil.move("first", "moved")
    resumed = gacli("resume", "moved", "epochs=2", "accum_steps=2")
    assert resumed.code == 0 and "Resuming from step 4" in resumed.output, resumed.output

    again = train(RECIPE | {"run_dir": "moved", "resume": "auto"}, model, DATA)
    assert drift_from_keras(again, model) < LIMIT
    scores = json.loads(gacli("evaluate", "moved", "--json").output)["metrics"]
    assert scores["val_loss"] == pytest.approx(again.result["metrics"]["val_loss"], 1e-5)
    np.save("new.npy", X)
    assert gacli("predict", "moved", "new.npy", "-o", "p.npy").code == 0
    np.testing.assert_allclose(np.load("p.npy"), tf.nn.softmax(model(X)), atol=1e-4)


@pytest.mark.slow
def test_several_inputs_and_a_data_object():
    left, right = keras.Input((2,)), keras.Input((4,))
    model = keras.Model([left, right], mlp()(keras.ops.concatenate([left, right], -1)))
    x = [X[:, :2], X[:, 2:]]
    assert drift_from_keras(train(RECIPE, model, (x, Y)), model, x) < LIMIT

    def fetch(indices):
        return tf.gather(inputs, indices), tf.gather(targets, indices), None

    inputs, targets, model = tf.constant(X), Y.astype("int32"), mlp()
    data = Data(
        train=Split(size=len(X), fetch=fetch, fingerprint="vectors"),
        validation=None,
        info=DataInfo(input_shape=(6,), input_dtype="float32", classes=3),
    )
    assert drift_from_keras(train(RECIPE, model, data), model) < LIMIT


@pytest.mark.slow
def test_a_runs_failures_are_raised_as_their_classes():
    with pytest.raises(UserError, match="x_train has 53 examples, but y_train has 5"):
        train(RECIPE | {"run_dir": "refused"}, mlp(), (X, Y[:5]))
    assert not [path for path in Path("refused").rglob("*") if path.is_file()]
    linear = seeded(keras.Input((6,)), keras.layers.Dense(1))
    too_fast = {"task": "regression", "optimizer.learning_rate": 1e12}
    with pytest.raises(Diverged):
        train(RECIPE | too_fast, linear, (X, X[:, :1]))


@pytest.mark.slow
def test_ctrl_c_checkpoints_and_the_same_call_goes_on(capfd):
    recipe = RECIPE | {"run_dir": "run", "resume": "auto", "epochs": 10**6}
    seen, metrics = [], Path("run/metrics.jsonl")

    def interrupt_after(size):
        wait_until(lambda: metrics.exists() and metrics.stat().st_size > size)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, lambda number, frame: seen.append(number))
    try:
        for seed in (0, 1):  # A script that runs again draws other weights.
            size = metrics.stat().st_size if seed else 0
            threading.Thread(target=interrupt_after, args=(size,), daemon=True).start()
            with pytest.raises(Interrupted, match="gacli resume") as stopped:
                train(recipe, seeded(keras.Input((6,)), keras.layers.Dense(3), seed=seed), DATA)
    finally:
        signal.signal(signal.SIGINT, before)
    result = json.loads((stopped.value.path / "result.json").read_text())
    assert result["status"] == "interrupted" and result["steps"] > result["resumed_from_step"] > 0
    assert seen == [signal.SIGINT] * 2 and "goes on from its own" in capfd.readouterr().out

    kept = sorted(Path("run/python_inputs").iterdir())
    with pytest.raises(UserError, match="other layers"):
        train(recipe, mlp(), DATA)
    with pytest.raises(UserError, match="other data"):
        train(recipe, data=(X, Y))
    assert sorted(Path("run/python_inputs").iterdir()) == kept and len(kept) == 2


@pytest.mark.slow
def test_a_script_without_a_guard_runs_once():
    script = """
        import multiprocessing, keras, numpy as np, gacli
        print("The script runs.")

        class Net(keras.Model):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.head = keras.layers.Dense(2)

            def call(self, x):
                return self.head(keras.ops.square(x))

        keras.config.set_dtype_policy("mixed_bfloat16")
        x = np.random.rand(9, 3)
        run = gacli.train(["max_steps=2", "jit=false"], Net(), (x, np.arange(9) % 2))
        assert isinstance(run.model, Net) and run.model(x).shape == (9, 2)
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
        multiprocessing.set_start_method("fork")
    """
    Path("script.py").write_text(textwrap.dedent(script))
    with running([sys.executable, "script.py"]) as process:
        code, output = finish(process)
    assert code == 0 and output.count("The script runs.") == 1, output


@pytest.mark.slow
@pytest.mark.parametrize("scales_itself", [True, False])
def test_batches_of_bytes_with_soft_labels_train_and_score_as_in_keras(scales_itself, gacli):
    pixels = np.random.default_rng(0).integers(0, 256, (53, 6), np.uint8)
    labels, weights = np.eye(3)[Y] * 0.7 + 0.1, np.linspace(0.5, 2, 53)
    first = [keras.layers.Rescaling(1 / 255)] if scales_itself else []
    model = seeded(keras.Input((6,)), *first, keras.layers.Dense(3))
    data = {
        "train": tf.data.Dataset.from_tensor_slices((pixels, labels, weights)).batch(5),
        "validation": tf.data.Dataset.from_tensor_slices((pixels[:9], labels[:9])).shuffle(9),
    }
    run = train(RECIPE | {"accum_steps": 3}, model, data)

    loss, start = keras.losses.CategoricalCrossentropy(from_logits=True), model.get_weights()
    x = pixels.astype("float32") / (1 if scales_itself else 255)
    expected, _ = plain_keras(model, keras.optimizers.SGD(0.1), loss, (x, labels, weights), 14, 8)
    assert drift(run.model.get_weights(), expected, start) < LIMIT
    reported = pytest.approx(run.result["metrics"]["val_loss"], 1e-5)
    for outputs in (run.model.predict(pixels[:9]), run.model(pixels[:9]), run.model(x[:9])):
        assert float(loss(labels[:9], outputs)) == reported
    if scales_itself:
        scores = json.loads(gacli("evaluate", str(run.path), "--json").output)["metrics"]
        assert scores["val_loss"] == reported
        np.save("new.npy", pixels)
        assert gacli("predict", str(run.path), "new.npy", "-o", "p.npy").code == 0
        np.testing.assert_allclose(np.load("p.npy"), tf.nn.softmax(model(x)), atol=1e-4)

"""What `gacli.train` makes of its arguments before any process starts."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import gacli
from gacli.api.inputs import Inputs, add_data
from gacli.api.overrides import as_arguments
from gacli.config.compose import compose

X, Y = np.arange(12.0).reshape(4, 3), np.array([0, 1, 0, 1])


def test_importing_gacli_and_its_errors_leaves_tensorflow_alone():
    code = "import sys, gacli; gacli.train, gacli.UserError; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_dict_gives_the_config_of_the_command():
    values = {
        "model": "cnn",
        "model.filters": (np.int64(4), 8),
        "optimizer": {"learning_rate": np.float64(1e-5)},
        "max_steps": None,
        "jit": False,
        "accum_steps": "auto",
        "task.loss": {"_target_": "keras.losses.Huber", "delta": 2},
    }
    command = (
        "model=cnn model.filters=[4,8] optimizer.learning_rate=1e-5 jit=false accum_steps=auto "
        "task.loss={_target_:keras.losses.Huber,delta:2}"
    )
    assert compose(as_arguments(values)) == compose(command.split())
    assert as_arguments(command) == command.split()


def test_text_stays_text():
    generator = np.random.default_rng(0)
    texts = ["007", "null", "true", "a,b", "[x]", "it's", "end\\", "é=1"]
    texts += ["".join(generator.choice(list("a1 ,:='\"\\[]{}()é"), 6)) for _ in range(30)]
    values = {"_target_": "mine.build", "texts": texts, "named": {"a: (b)": texts[0]}}
    config = compose(as_arguments({"model": values, "run_dir": Path("a,${b} 'c'")}))
    assert config.model.arguments == {"texts": texts, "named": {"a: (b)": "007"}}
    assert config.run_dir.name == "a,${b} 'c'"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"epoch": 3}}, "epochs"),
        ({"overrides": ["epochs=0"]}, "epochs"),
        ({"overrides": ["accum_steps=1,2"]}, "several values"),
        ({"overrides": ["sweep.parallel=2"]}, "does nothing in a single run"),
        ({"overrides": {"task.loss": len}}, "task.loss: a builtin_function_or_method cannot"),
        ({"overrides": {"model._target_": "__main__.build"}}, "Move that code to a module"),
        ({"overrides": [X, Y]}, "arrays as data="),
        ({"overrides": ["dataset=mnist"], "data": (X, Y)}, "Both data= and the override"),
        ({"data": (X,)}, r"is not \(x, y\)"),
        ({"data": {"x": X, "y": Y}}, "no key 'train'"),
        ({"data": ([[1], [1, 2]], [0, 1])}, "differing length"),
        ({"overrides": ["sweep.parallel=2"], "data": (X, Y)}, "does nothing"),
    ],
)
def test_a_bad_call_raises_and_leaves_no_file(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gacli.UserError, match=message):
        gacli.train(**arguments)
    assert [path.name for path in tmp_path.rglob("*")] in ([], ["outputs"])


def files_of(data, model=None):
    inputs = Inputs()
    add_data(inputs, data, model)
    return list(inputs.files)


def test_data_counts_by_its_content_in_any_form():
    same = [[X, Y], (pd.DataFrame(X), pd.Series(Y)), (list(X), list(Y)), {"train": (X, Y)}]
    assert all(files_of(data) == files_of((X, Y)) for data in same)
    assert files_of(((X, Y), (X, Y))) == files_of({"train": (X, Y), "validation": (X, Y)})
    assert files_of(([X, X[:, :1]], Y)) == files_of(((X, X[:, :1]), Y))
    others = [(X, Y), (X, 1 - Y), (X, Y, Y), ((X, Y), (X, Y)), ({"a": X}, Y), ({"b": X}, Y)]
    assert len({files_of(data)[0] for data in others}) == len(others)


def test_a_dataset_counts_as_its_examples():
    class Batches(keras.utils.PyDataset):
        num_batches = 2

        def __getitem__(self, index):
            return tuple(part[3 * index : 3 * index + 3] for part in (X, Y, Y + 0.5))

    examples = tf.data.Dataset.from_tensor_slices((X, Y, Y + 0.5))
    for data in (examples, examples.batch(3), Batches()):
        assert files_of(data) == files_of((X, Y, Y + 0.5))
    assert files_of(examples.shuffle(4).batch(3)) == files_of(examples.shuffle(4))
    named = tf.data.Dataset.from_tensor_slices(({"a": X}, Y)).batch(3)
    assert files_of([named, named.skip(1)]) == files_of((({"a": X}, Y), ({"a": X[3:]}, Y[3:])))

    for data, message in (
        (examples.repeat(), "never ends"),
        (examples.map(lambda *e: e[0]), "not .x, y"),
    ):
        with pytest.raises(gacli.UserError, match=message):
            files_of(data)

    # Only the model says whether this is a batch, or a sequence with a label for each step.
    either = tf.data.Dataset.from_tensors((X, Y))
    assert files_of(
        either, keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    ) == files_of((X, Y))
    steps = keras.Sequential([keras.Input((4, 3)), keras.layers.Dense(2)])
    assert files_of(either, steps) == files_of((X[None], Y[None]))


def test_a_compiled_loss_is_never_replaced_by_a_different_one(tmp_path, monkeypatch):
    def launch(*_, **__):
        raise gacli.UserError("It got as far as the launch.")

    monkeypatch.setattr("gacli.api.start.run_with_display", launch)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("adam", "huber")
    keys = ["task=regression", f"run_dir={tmp_path / 'run'}"]
    with pytest.raises(gacli.UserError, match=r"compiled with the loss huber.*task\.loss"):
        gacli.train(keys, model, (X, Y))
    with pytest.raises(gacli.UserError, match="the launch"):
        gacli.train([*keys, "task.loss={_target_:keras.losses.Huber}"], model, (X, Y))

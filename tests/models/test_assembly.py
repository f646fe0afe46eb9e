"""Users' own models, and saved ones, from a command line's overrides."""

import random
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from gacli.assembly.build import assemble
from gacli.compat.layers import sublayers
from gacli.config.compose import compose
from gacli.errors import UserError
from tests.models.my_models import Doubled

X = np.random.default_rng(0).normal(size=(9, 4)).astype("float32")


@pytest.fixture
def assembled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copy(Path(__file__).with_name("my_models.py"), tmp_path)
    np.savez("data.npz", x_train=X, y_train=np.arange(9) % 3)
    return lambda *keys: assemble(compose(["dataset=arrays", "dataset.path=data.npz", *keys]))


@pytest.mark.parametrize("model", ["model=mlp", "model._target_=my_models.Subclassed"])
def test_the_seed_alone_decides_the_starting_weights(assembled, model):
    first = assembled(model, "seed=3").model.get_weights()
    random.random()
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = assembled(model, "seed=3").model.get_weights()
    assert len(first) == 4
    for ours, theirs in zip(first, mirrored, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert not np.array_equal(first[0], assembled(model, "seed=4").model.get_weights()[0])


def test_a_target_gets_its_keys_and_the_facts_that_it_names(assembled):
    model = assembled(
        "model._target_=my_models.sequential", "+model.width=7", "model.freeze=body"
    ).model
    assert [weight.shape for weight in model.weights] == [(4, 7), (7,), (7, 3), (3,)]
    assert [weight.shape for weight in model.trainable_weights] == [(7, 3), (3,)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model._target_=my_models.OwnStep"], r"own train_step\(\).*task.loss"),
        (["model._target_=my_models.OwnLoss"], r"own compute_loss\(\).*add_loss"),
        (["model._target_=my_models.broken"], r"IndexError \(.*my_models.py, line \d+\)"),
        (["model._target_=my_models.Doubled"], "returned Doubled, not a keras.Model"),
        (["model._target_=my_models.sequential", "+model.widht=3"], "Did you mean 'width'"),
        (
            ["model._target_=my_models.Unsavable", "+model.body={_target_:builtins.object}"],
            "get_config",
        ),
    ],
)
def test_users_code_that_cannot_train_is_refused(assembled, keys, message):
    with pytest.raises(UserError, match=message):
        assembled(*keys)


def test_a_model_that_keras_could_not_load_again_is_pointed_out(assembled):
    summary = "Learning from float32 arrays of shape (4,) to predict 3 classes: 0 to 2."
    assert assembled("model._target_=my_models.Subclassed").data.notices == (summary,)
    save(keras.Sequential([layers.Dense(6)]), layers.Dense(3))
    assert assembled(*FILE).data.notices == (summary,)
    parts = assembled("model._target_=my_models.WithoutOptions")
    assert "WithoutOptions.__init__ takes **kwargs" in parts.data.notices[1]
    parts.model.save("m.keras")
    with pytest.raises(UserError, match=r"take \*\*kwargs"):
        assembled(
            "model=file", "model.path=m.keras", "model.custom_objects=[my_models.WithoutOptions]"
        )


def test_a_compiled_loss_is_never_replaced_by_a_different_one(assembled):
    own = "model._target_=my_models.compiled"
    with pytest.raises(UserError, match=r"compiled with the loss huber.*task\.loss"):
        assembled(own, "+model.loss={_target_:keras.losses.Huber}")
    plain = "{_target_:keras.losses.SparseCategoricalCrossentropy}"
    for keys in ([f"+model.loss={plain}"], ["+model.loss=huber", f"task.loss={plain}"]):
        assert "comes compiled" in assembled(own, *keys).data.notices[-1]


def save(*stack):
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile("adam", "mse")
    model.save("my model.keras")
    return model


FILE = ("model=file", "model.path=my model.keras")


@pytest.mark.parametrize(
    ("loss", "refused"),
    [
        ("huber", "huber"),
        (keras.losses.Huber(), "huber_loss"),
        (keras.losses.huber, "huber"),
        (keras.losses.CategoricalCrossentropy(label_smoothing=0.1), "categorical_crossentropy"),
        (keras.losses.SparseCategoricalCrossentropy(), None),
        (keras.losses.sparse_categorical_crossentropy, None),
    ],
)
def test_nor_is_the_loss_that_a_file_was_compiled_with(assembled, loss, refused):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    model.compile("adam", loss)
    model.save("my model.keras")
    if not refused:
        assert assembled(*FILE).model.output_shape == (None, 3)
        return
    with pytest.raises(UserError, match=rf"compiled with the loss {refused},.*task\.loss"):
        assembled(*FILE)
    named = "task.loss={_target_:keras.losses.SparseCategoricalCrossentropy,from_logits:true}"
    for key in (named, "dataset.legacy_reading=true") if loss == "huber" else ():
        assert assembled(*FILE, key).model.output_shape == (None, 3)


def test_a_file_keeps_its_weights_and_follows_the_precision(assembled, policy):
    saved = save(keras.Sequential([layers.Dense(6)]), layers.Dense(3), layers.Softmax())
    policy("mixed_bfloat16")
    model = assembled(*FILE).model
    assert not model.compiled
    for ours, theirs in zip(model.get_weights(), saved.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    dense = [layer for layer in sublayers(model) if isinstance(layer, layers.Dense)]
    assert [layer(tf.ones((1, layer.kernel.shape[0]))).dtype for layer in dense] == [
        tf.bfloat16,
        tf.float32,
    ]
    assert model(X).dtype == tf.float32

    model.save("my model.keras")
    policy("float32")
    np.testing.assert_array_equal(assembled(*FILE).model(X), saved(X))


def test_a_file_of_one_layer_follows_the_precision_too(assembled, policy):
    save(layers.Dense(3))
    policy("mixed_float16")
    assert assembled(*FILE).model(X).dtype == tf.float16


def test_a_file_runs_no_code_but_what_the_config_names(assembled):
    save(layers.Lambda(lambda x: x), layers.Dense(3))
    with pytest.raises(UserError, match="holds Python code"):
        assembled(*FILE)
    saved = save(Doubled(), layers.Dense(3))
    with pytest.raises(UserError, match=r"'Doubled'.*model.custom_objects"):
        assembled(*FILE)
    model = assembled(*FILE, "model.custom_objects=my_models.Doubled").model
    np.testing.assert_array_equal(model(X), saved(X))


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[:500], lambda whole: whole[:200] + b"?" * 99 + whole[299:]]
)
def test_a_damaged_file_is_named(assembled, damage):
    save(layers.Dense(3))
    path = Path("my model.keras")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"my model\.keras.*again"):
        assembled(*FILE)

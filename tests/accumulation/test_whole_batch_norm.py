"""Under a split, batch norm gives the weights and statistics of plain Keras on the whole batch."""

import errno
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from gacli import AccumBatchNormalization, GradientAccumulateModel
from gacli.accumulation.stages.store import HostStore
from gacli.errors import GacliError, UserError
from gacli.runs.folder import RunFolder
from tests.accumulation.wrappers import fit, scope
from tests.harness import (
    LIMIT,
    Recipe,
    Run,
    cross_entropy,
    drift,
    mlp,
    plain_keras,
    seeded,
    tokens,
    vectors,
)
from tests.trimming.texts import Texts

SLOW = pytest.mark.slow
# 53 examples make steps of 23, 23 and 7.
KEYS = ("optimizer=sgd", "optimizer.learning_rate=0.1", "global_batch_size=23", "max_steps=8")


def norm(**options):
    return layers.BatchNormalization(momentum=0.8, **options)


def conv(filters=4):
    return layers.Conv2D(filters, 3, padding="same", use_bias=False)


def images(*shape):
    generator = np.random.default_rng(0)
    return generator.normal(size=(53, *shape)).astype("float32"), generator.integers(0, 3, 53)


def residual_net(dropout=0.0, blocks=2):
    """It has skips, two branches at one cut, a layer that is called twice, and a frozen one."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((5, 4, 2))
    shared = norm()
    x = ops.tanh(shared(conv()(inputs))) + norm(scale=False)(conv()(inputs))
    for _ in range(blocks):
        inner = keras.Sequential([conv(), norm(center=False), layers.Activation("tanh")])
        x = x + layers.Dropout(dropout, noise_shape=(None, 1, 1, 1))(inner(x))
    x = norm(trainable=False)(shared(conv()(layers.Dropout(dropout)(x))))
    return keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling2D()(ops.tanh(x))))


def assert_like_keras(recipe, run, loss=None, steps=8):
    expected, losses = recipe.plain_keras(
        keras.optimizers.SGD(0.1), loss or cross_entropy(), 23, steps
    )
    model = run.model
    # Each kind of weight is held to the limit, so that neither can hide the other.
    for trainable in (True, False):
        chosen = [index for index, one in enumerate(model.weights) if one.trainable == trainable]
        sides = (
            [side[index] for index in chosen] for side in (run.weights, expected, recipe.start)
        )
        assert drift(*sides) <= LIMIT
    assert [record["loss"] for record in run.records] == pytest.approx(losses, rel=1e-4)
    assert run.result["split_invariant"]


@pytest.fixture(scope="module")
def residual(tmp_path_factory):
    weights = np.random.default_rng(1).random(53, "float32")
    path = tmp_path_factory.mktemp("residual")
    return Recipe(path, residual_net(), *images(5, 4, 2), *KEYS, w_train=weights)


@pytest.mark.parametrize(
    ("layout", "replicas"),
    [
        ("micro_batch_size=1", 1),
        pytest.param("accum_steps=3 activation_store=disk recompute=true", 3, marks=SLOW),
        pytest.param("strategy.shard_optimizer=true jit=true", 2, marks=SLOW),
        pytest.param("accum_steps=5 activation_store=host jit=true", 1, marks=SLOW),
    ],
)
def test_a_residual_net_on_any_layout(residual, layout, replicas):
    run = residual.train(*layout.split(), replicas=replicas)
    assert_like_keras(residual, run)
    assert (
        "Batch norm normalises the whole batch (batch_norm.mode=batch). The pass has" in run.notices
    )
    asked = dict(key.split("=") for key in layout.split())
    assert run.result["activation_store"] == asked.get("activation_store", "device")
    assert run.result["recompute"] == ("recompute" in asked)
    assert run.result["jit"] == ("jit" in asked)


@SLOW
def test_a_run_resumes_on_another_layout(residual):
    first = residual.train("checkpoint.every_steps=1", stop_at=4)
    assert first.result["activation_store"] is None and "The pass has" not in first.notices
    assert_like_keras(residual, residual.train("accum_steps=4", folder=first.folder))


@keras.saving.register_keras_serializable("tests")
class OwnNormalised(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.convolution = layers.Conv3D(3, 2, use_bias=False)
        self.norms = [norm(axis=1), norm(axis=2, synchronized=True), norm()]
        self.head = layers.Dense(3)

    def call(self, x, training=None):
        x = self.norms[1](ops.tanh(self.norms[0](self.convolution(x))))
        return self.head(self.norms[2](ops.mean(ops.tanh(x), axis=(1, 2, 3))))


def subclassed():
    keras.utils.set_random_seed(0)
    (x, y), model = images(3, 4, 3, 1), OwnNormalised()
    model(x[:1])
    return model, x, y


def masked():
    x, y = tokens()
    embedding = layers.Embedding(11, 5, mask_zero=True)
    middle = norm(), layers.GRU(4, return_sequences=True), norm(), layers.GlobalAveragePooling1D()
    return (
        seeded(keras.Input((7,), dtype="int32"), embedding, *middle, layers.Dense(3)),
        x,
        y[:, 0] % 3,
    )


def densely_connected():
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((5, 4, 2))
    for _ in range(3):
        x = layers.Concatenate()([x, ops.tanh(norm()(conv(2)(x)))])
    pooled = layers.GlobalAveragePooling2D()(ops.tanh(norm()(x)))
    return keras.Model(inputs, layers.Dense(3)(pooled)), *images(5, 4, 2)


def far_from_zero():
    """Sums of squares in float32 would have nothing left of the variance."""
    x, y = vectors()
    return seeded(keras.Input((6,)), norm(), layers.Dense(3)), np.round(x * 8) / 8 + 300, y


@pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(one, marks=SLOW) for one in (subclassed, masked, densely_connected)),
        far_from_zero,
    ],
)
def test_any_model(tmp_path, make):
    recipe = Recipe(tmp_path, *make(), *KEYS)
    assert_like_keras(recipe, recipe.train("accum_steps=4"))


@SLOW
def test_with_a_loss_over_the_whole_batch(tmp_path):
    x, y = vectors()
    model = mlp(norm(), layers.Dense(5, "tanh"), norm())
    model.add(layers.Activation("sigmoid"))
    targets, dice = np.eye(3, dtype="float32")[y], "task.loss._target_=keras.losses.Dice"
    recipe = Recipe(tmp_path, model, x, targets, *KEYS, "task=regression", dice)
    run = recipe.train("accum_steps=3", replicas=2)
    assert run.result["loss_scope"] == "batch"
    assert_like_keras(recipe, run, keras.losses.Dice())


@SLOW
def test_with_dropout_drop_path_and_mixup(tmp_path):
    keys = "dataset.shuffle=true", "dataset.augment.mixup=0.4"
    recipe = Recipe(tmp_path, residual_net(dropout=0.3), *images(5, 4, 2), *KEYS, *keys)
    whole, split = recipe.train(), recipe.train("accum_steps=5")
    assert drift(split.weights, whole.weights, recipe.start) <= LIMIT


@SLOW
def test_with_trimmed_texts(tmp_path):
    embedding = layers.Embedding(260, 4, mask_zero=True)
    stack = embedding, norm(), layers.Dropout(0.2), layers.GlobalAveragePooling1D(), layers.Dense(2)
    model = seeded(keras.Input((40,), dtype="int32"), *stack)
    recipe = Texts(tmp_path, "classification", model)
    whole, split = recipe.train("trim_padding=false"), recipe.train("accum_steps=3")
    assert split.result["trim_padding"] and split.result["activation_store"] == "device"
    assert drift(split.weights, whole.weights, model.get_weights()) <= LIMIT


@SLOW
def test_on_two_workers(gacli, residual, tmp_path):
    keys = "strategy.workers=2", "strategy.accelerator=cpu", "accum_steps=2", "run_dir=run"
    done = gacli("train", *residual.overrides, *keys)
    assert done.code == 0, done.output
    assert_like_keras(residual, Run(RunFolder(tmp_path / "run"), []))


@SLOW
def test_auto_splits_the_batch_and_then_finds_room_for_the_store(residual, monkeypatch):
    monkeypatch.setattr("gacli.layout.memory.MemoryPlanner.available", lambda self: 30_000)
    monkeypatch.setattr("gacli.layout.memory.allocated", lambda dist: 0)
    run = residual.train("accum_steps=auto")
    assert run.result["accum_steps"] > 1 and run.result["activation_store"] == "disk"
    assert_like_keras(residual, run)


def test_the_noise_scale_keeps_no_gradient_of_a_weight_waiting(tmp_path, monkeypatch):
    shapes = set()
    monkeypatch.setattr(HostStore, "put", spying(HostStore.put, shapes))
    recipe = Recipe(tmp_path, mlp(norm(), layers.Dense(5), norm()), *vectors(), *KEYS)
    run = recipe.train("micro_batch_size=2", "noise_scale=true", "activation_store=host")
    assert {shape[0] for shape in shapes} == {1, 2}
    assert_like_keras(recipe, run)


def spying(put, shapes):
    return lambda store, key, array: (shapes.add(array.shape), put(store, key, array))[1]


@keras.saving.register_keras_serializable("tests")
class OwnNoise(layers.Layer):
    """Notes its draws, which gacli does not tie to the example."""

    drawn = []  # noqa: RUF012

    def __init__(self, **options):
        super().__init__(**options)
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x, training=None):
        noise = keras.random.truncated_normal(ops.shape(x), seed=self.seeds)
        if training and not tf.executing_eagerly():
            tf.numpy_function(lambda *both: self.drawn.append(both[0][0, 0]), [noise, x], [])
        return x + noise


@SLOW
def test_each_micro_batch_has_its_own_seed_in_a_later_stage(tmp_path):
    recipe = Recipe(tmp_path, mlp(norm(), OwnNoise()), *vectors(), *KEYS)
    OwnNoise.drawn.clear()
    recipe.train("accum_steps=4", "allow_drift=true", "max_steps=1")
    assert len(set(OwnNoise.drawn)) == 4


@SLOW
@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_rounds_no_more_than_it_does_unsplit(tmp_path, precision):
    recipe = Recipe(tmp_path, mlp(norm(), layers.Dense(5, "tanh"), norm()), *vectors(), *KEYS)
    exact, _ = recipe.plain_keras(keras.optimizers.SGD(0.1), cross_entropy(), 23, 8)
    whole = recipe.train(f"precision={precision}")
    split = recipe.train(f"precision={precision}", "accum_steps=4", "activation_store=disk")
    assert split.result["skipped_steps"] == whole.result["skipped_steps"]
    apart = [drift(run.weights, exact, recipe.start) for run in (split, whole)]
    assert LIMIT < apart[0] <= 2 * apart[1]


@SLOW
def test_gaclis_own_layer_takes_the_whole_batch_too(tmp_path):
    recipe = Recipe(tmp_path, mlp(AccumBatchNormalization()), *vectors(), *KEYS)
    assert_like_keras(recipe, recipe.train("accum_steps=3"))


@keras.saving.register_keras_serializable("tests")
class Repeated(layers.Layer):
    def build(self, shape):
        self.norm = norm(name="in_a_loop")
        self.norm.build(shape)

    def call(self, x, training=None):
        def body(index, x):
            return index + 1, self.norm(x, training=training)

        return tf.while_loop(lambda index, _: index < 2, body, (0, x))[1]


@pytest.mark.parametrize(
    ("layer", "remedy"),
    [
        (Repeated, "'in_a_loop'.* called in a loop"),
        (lambda: AccumBatchNormalization(group_size=4), "ghost and batch_norm.group_size=4"),
    ],
)
def test_what_cannot_be_cut_is_refused_under_a_split(tmp_path, layer, remedy):
    recipe = Recipe(tmp_path, mlp(norm(), layer()), *vectors(), *KEYS)
    with pytest.raises(UserError, match=remedy):
        recipe.train("accum_steps=2")


def test_a_store_that_cannot_fit_is_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr("gacli.layout.stages._free_space", lambda folder: 1000)
    recipe = Recipe(tmp_path, mlp(norm()), *vectors(), *KEYS, "accum_steps=2")
    # 23 examples of 8 floats, and twice as much for their gradients.
    with pytest.raises(UserError, match=r"stores 2\.2 KB .* room for 850 B on disk\. Set activ"):
        recipe.train("activation_store=disk")


@SLOW
def test_a_full_disk_ends_the_run_with_its_cause_and_it_resumes(tmp_path, monkeypatch):
    (store := tmp_path / "store").mkdir()
    keys = "accum_steps=2", "activation_store=disk", f"activation_dir={store}"
    recipe = Recipe(tmp_path, mlp(norm()), *vectors(), *KEYS, *keys, "checkpoint.every_steps=1")
    folder = recipe.train(stop_at=3).folder

    def full(*_):
        assert not list(store.iterdir())  # The file has no name, so a kill could leave nothing.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(GacliError, match=r"No space left.*resume"):
        patch.setattr(os, "pwrite", full)
        recipe.train(folder=folder)
    assert_like_keras(recipe, recipe.train(folder=folder))


@pytest.mark.parametrize(
    ("replicas", "loss", "store"),
    [(1, "mse", "auto"), pytest.param(2, "dice", "disk", marks=SLOW)],
)
def test_the_model_wrapper_does_the_same_under_plain_fit(replicas, loss, store):
    def build():
        return mlp(norm(), layers.Dense(5, "tanh"), norm(), activity_regularizer="l2")

    x, y = vectors()
    targets, weights = np.eye(3, dtype="float32")[y], np.linspace(0.5, 1.5, 53, dtype="float32")
    with scope(replicas):
        model = GradientAccumulateModel.wrap(build(), 4, activation_store=store)
        model.compile(keras.optimizers.SGD(0.1), loss, metrics=["mae"])
    reference = build()
    reference.compile(keras.optimizers.SGD(0.1), loss, metrics=["mae"], run_eagerly=True)
    # The last window has one example, so it leaves a replica empty.
    found, expected = (
        fit(one, x[:25], targets[:25], size, sample_weight=weights[:25], epochs=2).history
        for one, size in ((model, 3), (reference, 12))
    )
    assert drift(model.get_weights(), reference.get_weights(), build().get_weights()) <= LIMIT
    assert found["mae"] == pytest.approx(expected["mae"], rel=1e-4)


@SLOW
def test_the_batches_of_a_window_may_differ_in_length():
    def build():
        embedding = layers.Embedding(11, 4, mask_zero=True)
        inputs = keras.Input((None,), dtype="int32")
        return seeded(inputs, embedding, norm(), layers.Dense(11))

    x, y = tokens(12)
    model, reference = GradientAccumulateModel.wrap(build(), 4), build()
    model.compile(keras.optimizers.SGD(0.1), cross_entropy())
    for rows in np.split(np.arange(12), 4):
        length = (x[rows] > 0).sum(axis=1).max()
        model.train_on_batch(x[rows, :length], y[rows, :length])
    expected, _ = plain_keras(reference, keras.optimizers.SGD(0.1), cross_entropy(), (x, y), 12, 1)
    assert drift(model.get_weights(), expected, build().get_weights()) <= LIMIT

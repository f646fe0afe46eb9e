"""Dropout, noise, augmentation and batch norm give the same weights on every layout."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from gacli.errors import UserError
from tests.harness import LIMIT, Recipe, cross_entropy, drift, mlp, seeded, vectors

SGD = ("optimizer=sgd", "optimizer.learning_rate=0.1", "global_batch_size=23", "max_steps=8")
GHOST = ("batch_norm.mode=ghost", "batch_norm.group_size=4")
LAYOUTS = [
    (1, "accumulation=model", "accum_steps=3", "jit=true"),
    (2, "accumulation=optimizer", "accum_steps=2"),
]


def images(count=53):
    generator = np.random.default_rng(0)
    return generator.integers(0, 256, (count, 6, 6, 2), "uint8"), generator.integers(0, 3, count)


def assert_same_on(recipe, layouts):
    reference = recipe.train()
    for replicas, *layout in layouts:
        run = recipe.train(*layout, replicas=replicas)
        assert drift(run.weights, reference.weights, recipe.start) <= LIMIT, layout
        assert run.result["split_invariant"]
    return reference


@pytest.mark.slow
def test_dropout_noise_augmentation_and_ghost_batch_norm(tmp_path):
    model = seeded(
        keras.Input((6, 6, 2)),
        layers.GaussianNoise(0.1),
        layers.Conv2D(4, 3, use_bias=False),
        layers.BatchNormalization(momentum=0.8),
        layers.SpatialDropout2D(0.2),
        layers.Flatten(),
        keras.Sequential(
            [layers.Dropout(0.3), layers.GaussianDropout(0.1), layers.AlphaDropout(0.1)]
        ),
        layers.Dense(3),
    )
    augment = (
        "dataset.augment.flip=true",
        "dataset.augment.crop_padding=1",
        "dataset.shuffle=true",
    )
    recipe = Recipe(
        tmp_path, model, *images(), *SGD, *GHOST, *augment, "optimizer.learning_rate=0.02"
    )
    reference = assert_same_on(recipe, LAYOUTS)

    plain = recipe.train("dataset.augment.flip=false", "dataset.augment.crop_padding=0")
    assert drift(plain.weights, reference.weights, recipe.start) > 0.01
    with zipfile.ZipFile(reference.folder.model) as saved:
        assert b"gacli" not in saved.read("config.json")


@keras.saving.register_keras_serializable("tests")
class Attending(keras.Model):
    """Attention dropout of both kinds, recurrent dropout, and dropout on odd shapes."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.heads = layers.MultiHeadAttention(2, 3, dropout=0.3, use_bias=False)
        self.luong = layers.Attention(dropout=0.3)
        self.twice = layers.Dropout(0.2)
        self.for_all = layers.Dropout(0.3, noise_shape=(1, None, None))
        self.recurrent = layers.GRU(4, dropout=0.2, recurrent_dropout=0.2)
        self.head = layers.Dense(3)

    def call(self, inputs, training=False):
        x = keras.ops.reshape(inputs, (-1, 3, 2))
        x = x + self.heads(x, x, training=training) + self.luong([x, x], training=training)
        merged = self.twice(keras.ops.reshape(x, (-1, 2)), training=training)
        x = self.twice(keras.ops.reshape(merged, (-1, 3, 2)), training=training)
        return self.head(self.recurrent(self.for_all(x, training=training), training=training))


@pytest.mark.slow
def test_attention_and_recurrent_dropout_in_a_subclassed_model(tmp_path):
    x, y = vectors()
    keras.utils.set_random_seed(0)
    model = Attending()
    model(x[:1])
    assert_same_on(Recipe(tmp_path, model, x, y, *SGD), [(3, "accum_steps=2")])


def test_dropout_drops_at_its_rate_and_differs_by_step_layer_and_seed(tmp_path):
    """With inputs of 1 and a linear loss, each step's update to a weight is its mask."""
    width = 2000
    head = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential(
        [keras.Input((width,)), layers.Dropout(0.5), layers.Dropout(0.5), head]
    )
    keys = (
        "task=regression",
        "task.loss._target_=keras.losses.MeanAbsoluteError",
        "optimizer=sgd",
        "optimizer.learning_rate=1",
        "global_batch_size=1",
    )
    recipe = Recipe(
        tmp_path, model, np.ones((2, width), "float32"), np.full((2, 1), 1e6, "float32"), *keys
    )
    kept_in = [
        recipe.train("max_steps=2", f"seed={seed}").weights[0].ravel() / 4 for seed in (0, 1)
    ]
    shares = np.bincount(kept_in[0].round().astype(int), minlength=3) / width
    assert shares == pytest.approx([9 / 16, 6 / 16, 1 / 16], abs=0.04)
    assert abs(np.corrcoef(*kept_in)[0, 1]) < 0.1


def normalised(**options):
    norm = layers.BatchNormalization(momentum=0.7, epsilon=0.01, **options)
    model = seeded(
        keras.Input((6,)),
        layers.Dense(8),
        layers.Reshape((2, 4)),
        norm,
        layers.Flatten(),
        layers.Dense(3),
    )
    generator = np.random.default_rng(1)
    norm.set_weights([generator.uniform(0.5, 1.5, weight.shape) for weight in norm.weights])
    return model


@pytest.mark.parametrize(
    ("options", "size"),
    [pytest.param({}, 23, marks=pytest.mark.slow), ({"axis": 1, "center": False}, 2 * 10**9)],
)
def test_one_ghost_group_is_keras_batch_norm(tmp_path, options, size):
    recipe = Recipe(tmp_path, normalised(**options), *vectors(), *SGD)
    run = recipe.train("batch_norm.mode=ghost", f"batch_norm.group_size={size}", replicas=2)
    weights, _ = recipe.plain_keras(keras.optimizers.SGD(0.1), cross_entropy(), 23, 8)
    assert drift(run.weights, weights, recipe.start) <= LIMIT
    saved = run.model.layers[2]
    assert type(saved) is layers.BatchNormalization
    assert (saved.momentum, saved.epsilon, saved.axis) == (0.7, 0.01, options.get("axis", -1))


def test_one_ghost_group_is_keras_batch_norm_under_a_mask(tmp_path):
    x, y = vectors()
    x = x.reshape(-1, 3, 2)
    x[::2, 2] = 0
    masked = [layers.Masking(), layers.Dense(4), layers.BatchNormalization(momentum=0.5)]
    model = seeded(keras.Input((3, 2)), *masked, layers.GlobalAveragePooling1D(), layers.Dense(3))
    recipe = Recipe(
        tmp_path, model, x, y, *SGD, "batch_norm.mode=ghost", "batch_norm.group_size=23"
    )
    weights, _ = recipe.plain_keras(keras.optimizers.SGD(0.1), cross_entropy(), 23, 8)
    assert drift(recipe.train().weights, weights, recipe.start) <= LIMIT


@pytest.mark.parametrize("jit", ["jit=false", "jit=true"])
def test_ghost_groups_and_moving_statistics_match_numpy(tmp_path, jit):
    x = np.random.default_rng(0).normal(50, 2, (11, 1)).astype("float32")
    y = np.random.default_rng(1).normal(size=(11, 1)).astype("float32")
    norm = layers.BatchNormalization(
        momentum=0.75, moving_mean_initializer=keras.initializers.Constant(49)
    )
    model = keras.Sequential([keras.Input((1,)), norm])
    recipe = Recipe(
        tmp_path,
        model,
        x,
        y,
        *SGD,
        *GHOST,
        "task=regression",
        "global_batch_size=11",
        "max_steps=1",
    )
    run = recipe.train("accum_steps=2", jit, replicas=2)

    groups = np.split(x.astype(float), [4, 8])
    z = np.concatenate([(group - group.mean()) / np.sqrt(group.var() + 1e-3) for group in groups])
    gamma, beta = 1 - 0.2 * np.mean((z - y) * z), -0.2 * np.mean(z - y)
    moving = [0.75 * 49 + 0.25 * x.mean(), 0.75 + 0.25 * x.var()]
    assert np.ravel(run.weights) == pytest.approx([gamma, beta, *moving], rel=1e-4)


def test_freeze_uses_and_keeps_the_stored_statistics(tmp_path, monkeypatch):
    recipe = Recipe(tmp_path, normalised(), *vectors(), *SGD, "batch_norm.mode=freeze")
    run = recipe.train("accum_steps=3", replicas=2)

    stock = layers.BatchNormalization.call
    monkeypatch.setattr(layers.BatchNormalization, "call", lambda self, inputs: stock(self, inputs))
    weights, _ = recipe.plain_keras(keras.optimizers.SGD(0.1), cross_entropy(), 23, 8)
    assert drift(run.weights, weights, recipe.start) <= LIMIT
    np.testing.assert_array_equal(run.weights[4:6], recipe.start[4:6])
    assert run.result["split_invariant"]


@pytest.mark.slow
def test_keep_is_keras_unsplit_and_is_named_under_a_split(tmp_path):
    recipe = Recipe(tmp_path, normalised(name="norm"), *vectors(), *SGD, "batch_norm.mode=keep")
    whole = recipe.train("jit=true")  # No padding may reach the short batch's statistics.
    weights, _ = recipe.plain_keras(keras.optimizers.SGD(0.1), cross_entropy(), 23, 8)
    assert drift(whole.weights, weights, recipe.start) <= LIMIT
    assert whole.result["split_invariant"]
    assert "layout" not in whole.notices

    split = recipe.train("accum_steps=2", replicas=2)
    assert split.result["split_invariant"] is False
    assert "'norm' (BatchNormalization)" in split.notices
    assert "batch_norm.mode=batch" in split.notices


@keras.saving.register_keras_serializable("tests")
class Jitter(layers.Layer):
    def call(self, inputs, training=False):
        return inputs + tf.random.normal(tf.shape(inputs)) if training else inputs


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (lambda: Jitter(name="shaky"), r"Random draws in 'shaky' \(Jitter\) follow"),
        (
            lambda: layers.SpectralNormalization(layers.Dense(4), name="spectral"),
            r"Statistics in 'spectral' \(SpectralNormalization\) come",
        ),
    ],
)
def test_a_layer_that_follows_the_micro_batch_is_refused_under_a_split(tmp_path, layer, named):
    model = mlp(keras.Sequential([layers.Dropout(0.1, name="fine"), layer()]))
    with pytest.raises(UserError, match=named):
        Recipe(tmp_path, model, *vectors(), *SGD).train(replicas=2)


@keras.saving.register_keras_serializable("tests")
class Sampling(layers.Layer):
    """The step that makes an autoencoder variational."""

    def __init__(self, **options):
        super().__init__(**options)
        self.seeds = keras.random.SeedGenerator(5)

    def call(self, inputs):
        return inputs + keras.random.normal(keras.ops.shape(inputs), seed=self.seeds)


def test_a_layers_own_generator_draws_for_the_example(tmp_path):
    recipe = Recipe(tmp_path, mlp(Sampling()), *vectors(), *SGD)
    whole, split = recipe.train(), recipe.train("accum_steps=5")
    assert split.result["split_invariant"]
    assert drift(split.weights, whole.weights, recipe.start) <= LIMIT
    quiet = Recipe(tmp_path, mlp(), *vectors(), *SGD)
    weights, _ = quiet.plain_keras(keras.optimizers.SGD(0.1), cross_entropy(), 23, 8)
    assert drift(whole.weights, weights, recipe.start) > 0.1


@pytest.mark.slow
def test_a_run_that_has_accepted_drift_resumes_without_the_key(tmp_path):
    recipe = Recipe(tmp_path, mlp(Jitter(name="shaky")), *vectors(), *SGD, "accum_steps=2")
    first = recipe.train("allow_drift=true", "max_steps=1")
    run = recipe.train("max_steps=2", folder=first.folder)
    assert run.result["split_invariant"] is False and "'shaky' (Jitter)" in run.notices


def test_augmenting_what_is_not_an_image_is_refused(tmp_path):
    with pytest.raises(UserError, match="needs images"):
        Recipe(tmp_path, mlp(), *vectors()).train("dataset.augment.flip=true")


@pytest.fixture(scope="module")
def in_float32(tmp_path_factory):
    recipe = Recipe(tmp_path_factory.mktemp("float32"), mlp(layers.Dropout(0.2)), *vectors(), *SGD)
    return recipe, recipe.train().weights


@pytest.mark.slow
# Only float16 has a loss scale, which each wrapper holds in its own way.
@pytest.mark.parametrize(
    ("precision", "replicas", "wrapper"),
    [
        ("mixed_float16", 1, "optimizer"),
        ("mixed_float16", 2, "model"),
        ("mixed_bfloat16", 1, "model"),
    ],
)
def test_mixed_precision_follows_float32(in_float32, precision, replicas, wrapper):
    recipe, reference = in_float32
    run = recipe.train(
        f"precision={precision}", f"accumulation={wrapper}", "accum_steps=3", replicas=replicas
    )
    # A few units in the last place of an 11-bit or an 8-bit significand, and not float32's none.
    unit = 2**-11 if precision == "mixed_float16" else 2**-8
    assert unit / 30 < drift(run.weights, reference, recipe.start) < 4 * unit
    assert {weight.dtype.name for weight in run.weights} == {"float32"}


def test_accumulators_are_float32(tmp_path):
    """In bfloat16, a sum of ones stops growing at 256."""
    first = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    last = layers.Dense(1, use_bias=False, kernel_initializer="ones", trainable=False)
    ones = np.ones((1024, 1), "float32")
    recipe = Recipe(tmp_path, keras.Sequential([keras.Input((1,)), first, last]), ones, ones, *SGD)
    run = recipe.train(
        "task=regression",
        "precision=mixed_bfloat16",
        "global_batch_size=1024",
        "accum_steps=1024",
        "max_steps=1",
    )
    assert run.weights[0].item() == pytest.approx(0.2)


def test_adaptive_clipping_applies_to_the_whole_gradient(tmp_path):
    model = seeded(keras.Input((6,)), layers.Dense(2, use_bias=False))
    x = vectors(23)[0]
    y = np.stack([x[:, 0] * 9, x @ model.get_weights()[0][:, 1] + 0.001], axis=1).astype("float32")
    recipe = Recipe(
        tmp_path, model, x, y, *SGD, "task=regression", "adaptive_clipping.enabled=true"
    )
    run = recipe.train("max_steps=1", "accum_steps=3", replicas=2)

    kernel = recipe.start[0].astype(float)
    gradient = x.T @ (x @ kernel - y) / len(x)
    limit, norm = 0.01 * np.linalg.norm(kernel, axis=0), np.linalg.norm(gradient, axis=0)
    assert list(norm > limit) == [True, False]
    assert (
        drift(run.weights, [kernel - 0.1 * gradient * np.minimum(1, limit / norm)], recipe.start)
        <= LIMIT
    )
    assert run.records[0]["gradient_norm"] == pytest.approx(np.linalg.norm(gradient))

"""The trainer against plain whole-batch Keras. 53 examples in batches of 23 divide by nothing."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers, regularizers
from keras.optimizers import schedules

from gacli.accumulation.micro_batches import Share, Splitter
from tests.harness import LIMIT, Recipe, cross_entropy, drift, mlp, seeded, tokens, vectors

BATCH, STEPS = 23, 8
# Replicas, wrapper and accum_steps. Each pair has one device and several, and both wrappers.
LAYOUT_PAIRS = [
    ((1, "model", 4), (2, "optimizer", 3)),
    ((2, "model", 3), (1, "optimizer", 4)),
    ((1, "optimizer", 4), (3, "model", 2)),
    ((3, "optimizer", 2), (1, "model", 4)),
]
# Plain Keras's weights and losses, by the case's name.
REFERENCES = {}

OPTIMIZERS = {
    "sgd momentum": (optimizers.SGD, {"learning_rate": 0.1, "momentum": 0.9, "nesterov": True}),
    "adam": (optimizers.Adam, {"learning_rate": 0.01}),
    "adamw": (optimizers.AdamW, {"learning_rate": 0.01, "weight_decay": 0.1}),
    "rmsprop": (optimizers.RMSprop, {"learning_rate": 0.01, "momentum": 0.5}),
    "lion": (optimizers.Lion, {"learning_rate": 0.01}),
    "adafactor": (optimizers.Adafactor, {"learning_rate": 0.01}),
    "sgd global_clipnorm": (optimizers.SGD, {"learning_rate": 0.1, "global_clipnorm": 0.1}),
    "sgd clipnorm": (optimizers.SGD, {"learning_rate": 0.1, "clipnorm": 0.05}),
    "sgd clipvalue": (optimizers.SGD, {"learning_rate": 0.1, "clipvalue": 0.02}),
    "adam ema": (optimizers.Adam, {"learning_rate": 0.01, "use_ema": True, "ema_momentum": 0.7}),
    "sgd ema overwritten": (
        optimizers.SGD,
        {"learning_rate": 0.1, "use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 3},
    ),
}


def on_layouts(names, slow=()):
    """Each case gets a pair of layouts in rotation. The second of the pair is marked slow."""
    return [
        pytest.param(
            name,
            layout,
            id=f"{name}-{layout[0]}x{layout[2]}-{layout[1]}",
            marks=pytest.mark.slow if index or name in slow else (),
        )
        for name, pair in zip(names, itertools.cycle(LAYOUT_PAIRS))
        for index, layout in enumerate(pair)
    ]


def assert_exact(recipe, optimizer, layout, *overrides, loss=None, case=None):
    replicas, wrapper, accum_steps = layout
    run = recipe.train(
        *(f"global_batch_size={BATCH}", f"max_steps={STEPS}", *overrides),
        *(f"accumulation={wrapper}", f"accum_steps={accum_steps}"),
        replicas=replicas,
    )
    case = case or recipe
    if case not in REFERENCES:
        REFERENCES[case] = recipe.plain_keras(optimizer, loss or cross_entropy(), BATCH, STEPS)
    weights, losses = REFERENCES[case]
    assert drift(run.weights, weights, recipe.start) <= LIMIT
    assert [record["loss"] for record in run.records] == pytest.approx(losses, rel=1e-5)
    assert run.result["split_invariant"]
    return run


# gacli runs the same code for these as for another case above.
ALIKE = ("adam", "rmsprop", "lion", "adafactor", "sgd clipnorm", "sgd clipvalue")


@pytest.mark.parametrize(("name", "layout"), on_layouts(OPTIMIZERS, slow=ALIKE))
def test_optimizers(tmp_path, name, layout):
    kind, options = OPTIMIZERS[name]
    keys = [f"optimizer.{key}={value}" for key, value in options.items()]
    recipe = Recipe(tmp_path, mlp(), *vectors(), f"optimizer={name.split()[0]}", *keys)
    assert_exact(recipe, kind(**options), layout, case=name)


SCHEDULES = {
    "schedule=linear": schedules.PolynomialDecay(0.1, STEPS, 0.0),
    "schedule=cosine schedule.warmup_steps=3": schedules.CosineDecay(
        0.0, STEPS - 3, warmup_target=0.1, warmup_steps=3
    ),
}


@pytest.mark.parametrize(("keys", "layout"), on_layouts(SCHEDULES))
def test_schedules(tmp_path, keys, layout):
    recipe = Recipe(tmp_path, mlp(), *vectors(), "optimizer=sgd", "optimizer.learning_rate=0.1")
    assert_exact(recipe, optimizers.SGD(SCHEDULES[keys]), layout, *keys.split(), case=keys)


@keras.saving.register_keras_serializable("tests")
class WithSpareWeight(layers.Layer):
    """Holds a weight that nothing uses, and adds a loss of its own."""

    def build(self, input_shape):
        self.spare = self.add_weight((3,), "ones")

    def call(self, inputs):
        self.add_loss(0.3 * keras.ops.mean(keras.ops.exp(inputs)))
        return inputs


def masked_tokens(mask_zero=False):
    embedding = layers.Embedding(11, 5, mask_zero=mask_zero)
    x, y = tokens()
    # With the input's mask alone to go by, the padding's targets are ordinary labels.
    return (
        seeded(keras.Input((7,), dtype="int32"), embedding, layers.Dense(11)),
        x,
        np.abs(y) if mask_zero else y,
        {},
    )


def regularised():
    fixed = keras.initializers.GlorotUniform(seed=0)
    model = mlp(
        layers.Dense(
            5, kernel_initializer=fixed, activity_regularizer=regularizers.L2(0.05), trainable=False
        ),
        WithSpareWeight(),
        kernel_regularizer=regularizers.L1L2(0.01, 0.02),
        activity_regularizer=regularizers.L1(0.02),
        kernel_constraint=keras.constraints.MaxNorm(0.6),
    )
    return model, *vectors(), {}


def regularised_tokens():
    embedding = layers.Embedding(
        11,
        5,
        embeddings_regularizer=regularizers.L2(0.01),
        activity_regularizer=regularizers.L2(0.01),
    )
    return seeded(keras.Input((7,), dtype="int32"), embedding, layers.Dense(11)), *tokens(), {}


def weighted():
    weights = np.random.default_rng(1).uniform(0, 3, 53).astype("float32")
    weights[::5] = 0
    return mlp(), *vectors(), {"w_train": weights}


MODELS = {
    "ignored labels, repeated rows": masked_tokens,
    "keras masks": lambda: masked_tokens(mask_zero=True),
    "regularisers, constraint, frozen, unused": regularised,
    "tokens and activity": regularised_tokens,
    "sample weights": weighted,
}


def assert_model_is_exact(tmp_path, name, layout, *overrides):
    model, x, y, arrays = MODELS[name]()
    recipe = Recipe(
        tmp_path, model, x, y, "optimizer=adamw", "optimizer.weight_decay=0.5", **arrays
    )
    optimizer = optimizers.AdamW(weight_decay=0.5)
    return assert_exact(recipe, optimizer, layout, *overrides, case=name)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(("name", "layout"), on_layouts(MODELS))
def test_whatever_keras_trains(tmp_path, name, layout):
    assert_model_is_exact(tmp_path, name, layout)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("ignored labels, repeated rows", (1, "model", 4)),
        ("keras masks", (2, "optimizer", 3)),
        ("regularisers, constraint, frozen, unused", (1, "optimizer", 4)),
        pytest.param("sample weights", (3, "model", 2), marks=pytest.mark.slow),
        ("sample weights", (1, "none", 1)),
    ],
)
def test_under_xla(tmp_path, name, layout):
    assert assert_model_is_exact(tmp_path, name, layout, "jit=true").result["jit"] is True


def test_xla_runs_a_short_micro_batch_when_the_sizes_are_constants():
    splitter = Splitter(micro_batch_size=16, share_size=16, jit=True, pad=True)

    @tf.function(autograph=False)
    def count():
        zero, data = tf.constant(0), (tf.zeros(16), tf.zeros(16))
        return splitter.compiled(
            lambda: splitter.total(
                Share(data, zero, tf.constant(1), zero, zero), lambda batch: batch.examples[None], 1
            )
        )

    assert count().numpy().tolist() == [1]


def test_replicas_without_a_wrapper(tmp_path):
    recipe = Recipe(tmp_path, mlp(), *vectors(), "optimizer.global_clipnorm=0.1")
    assert_exact(recipe, optimizers.Adam(global_clipnorm=0.1), (3, "none", 1))


def test_a_softmax_head(tmp_path):
    recipe = Recipe(tmp_path, seeded(keras.Input((6,)), layers.Dense(3, "softmax")), *vectors())
    loss = keras.losses.SparseCategoricalCrossentropy()
    assert_exact(recipe, optimizers.Adam(), (2, "model", 3), loss=loss)


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight"])
def test_other_reductions(tmp_path, reduction):
    model, x, y, arrays = weighted()
    options = f"from_logits: true, reduction: {reduction}"
    own_loss = f"task.loss={{_target_: keras.losses.SparseCategoricalCrossentropy, {options}}}"
    recipe = Recipe(tmp_path, model, x, y, "optimizer=sgd", own_loss, **arrays)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    assert_exact(recipe, optimizers.SGD(), (2, "model", 3), loss=loss)


@pytest.mark.slow
# A share that stays on the host takes one path on both, and other tests cover a CPU's default.
@pytest.mark.parametrize(("accelerator", "budget"), [("cpu", 64), ("gpu", 2**26)])
def test_each_way_that_inputs_reach_the_device(tmp_path, monkeypatch, accelerator, budget):
    """A context that calls its CPUs GPUs takes the path that prefetches to the devices."""
    monkeypatch.setattr("gacli.pipeline.blocks.DEVICE_BUDGET", budget)
    monkeypatch.setattr("gacli.pipeline.blocks.MOST_STEPS_PER_BLOCK", 3)
    recipe = Recipe(tmp_path, mlp(), *vectors(), f"global_batch_size={BATCH}", f"max_steps={STEPS}")
    run = recipe.train("accum_steps=3", replicas=2, accelerator=accelerator)
    weights, _ = recipe.plain_keras(optimizers.Adam(), cross_entropy(), BATCH, STEPS)
    assert drift(run.weights, weights, recipe.start) <= LIMIT


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
def test_any_sizes_split_and_replicas(tmp_path, seed):
    draw = np.random.default_rng(seed).integers
    size, batch, replicas = int(draw(5, 60)), int(draw(3, 40)), int(draw(1, 4))
    layout = [
        f"accum_steps={draw(1, min(batch, 9))}",
        f"accumulation={['model', 'optimizer'][seed % 2]}",
    ]
    model = seeded(keras.Input((7,), dtype="int32"), layers.Embedding(11, 5), layers.Dense(11))
    recipe = Recipe(tmp_path, model, *tokens(size, seed=seed), f"global_batch_size={batch}")
    run = recipe.train(f"max_steps={STEPS}", *layout, replicas=replicas)
    weights, _ = recipe.plain_keras(optimizers.Adam(), cross_entropy(), batch, STEPS)
    assert drift(run.weights, weights, recipe.start) <= LIMIT


def test_metrics_and_validation_match_numpy_on_any_layout(tmp_path):
    model, x, y, _ = masked_tokens()
    x_test, y_test = tokens(31, seed=1)
    still = ("optimizer=sgd", "optimizer.learning_rate=0", "epochs=1", f"global_batch_size={BATCH}")
    recipe = Recipe(tmp_path, model, x, y, *still, x_test=x_test, y_test=y_test)

    def scores(x, y):
        logits = model(x).numpy()[y >= 0]
        chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        right = chances[np.arange(len(chances)), y[y >= 0]]
        return -np.log(right).mean(), np.mean(logits.argmax(-1) == y[y >= 0])

    for replicas, *layout in (
        (1, "accum_steps=1"),
        (3, "accum_steps=3"),
        (2, "accum_steps=5", "jit=true"),
    ):
        metrics = recipe.train(*layout, replicas=replicas).result["metrics"]
        assert metrics["accuracy"] == pytest.approx(scores(x, y)[1])
        assert (metrics["val_loss"], metrics["val_accuracy"]) == pytest.approx(
            scores(x_test, y_test)
        )

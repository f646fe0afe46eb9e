"""The step with a loss over the whole batch, against a gradient tape on the whole batch.

23 examples and then 5 divide by nothing, and the second step leaves some replicas empty.
"""

import functools
from dataclasses import dataclass

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from gacli.accumulation.accumulator import Accumulator
from gacli.accumulation.forward import Forward
from gacli.accumulation.methods.single_pass import single_pass
from gacli.accumulation.methods.staged import Staged
from gacli.accumulation.micro_batches import Share, Splitter
from gacli.accumulation.probes.losses import find_scopes
from gacli.accumulation.step import Step
from gacli.accumulation.trace import trace_model
from gacli.accumulation.update import Update
from gacli.compat.compiled import build_compiled, give_loss_all_outputs
from tests.accumulation import losses
from tests.harness import LIMIT, drift, seeded, strategy_of, tokens, vectors

BATCHES = [(0, 23), (23, 5), (0, 23)]
X, LABELS = vectors(28)
ONE_HOT = np.eye(4, dtype="float32")[LABELS]
WEIGHTS = np.random.default_rng(1).uniform(0, 3, 28).astype("float32")


def dense(activation=None, *last):
    return seeded(keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(4, activation), *last)


def two_outputs():
    body = dense()
    return keras.Model(body.inputs[0], {"a": body.outputs[0], "b": body.layers[0].output[:, :4]})


def masked():
    embedding = layers.Embedding(11, 5, mask_zero=True)
    saturated = keras.initializers.Constant([0, 0, -30] + [0] * 8)
    head = layers.Dense(11, "softmax", bias_initializer=saturated)
    return seeded(keras.Input((7,), dtype="int32"), embedding, head)


class TwoTowers(losses.InBatchNegatives):
    def call(self, y_true, y_pred):
        return super().call(y_true, ops.concatenate([y_pred["a"], y_pred["b"]], axis=1))


class Rooted(keras.losses.SparseCategoricalCrossentropy):
    """Depends on the outputs' mask, and on the logits behind a saturated softmax."""

    def __call__(self, y_true, y_pred, sample_weight=None):
        return ops.sqrt(super().__call__(y_true, y_pred, sample_weight))


class Flattening(layers.Layer):
    """For a batch of unknown size, its outputs' width is unknown too."""

    def call(self, inputs):
        return tf.reshape(inputs, [tf.shape(inputs)[0], -1])


def in_order(y_true, y_pred):
    return ops.mean(ops.square(ops.cumsum(y_pred, axis=0) / 5 - y_true), axis=-1)


@dataclass
class Case:
    model: object
    loss: object
    data: tuple = (X, ONE_HOT)
    nested: bool = False
    own_weights: object = lambda loss: []


CASES = {
    "circle": Case(
        lambda: dense(None, layers.UnitNormalization()),
        lambda: keras.losses.Circle(gamma=2),
        (X, LABELS, WEIGHTS),
    ),
    "dice": Case(lambda: dense("sigmoid"), keras.losses.Dice),
    "tversky": Case(lambda: dense("sigmoid"), lambda: keras.losses.Tversky(0.3, 0.7)),
    "scalar": Case(dense, lambda: losses.root_mean_squared_error, (X, ONE_HOT, WEIGHTS)),
    "summed": Case(lambda: dense("softmax"), losses.SummedDice, (X, ONE_HOT, WEIGHTS)),
    "learned scale": Case(two_outputs, TwoTowers, nested=True, own_weights=lambda s: [s.scale]),
    "masks": Case(masked, Rooted, (tokens(28)[0], np.abs(tokens(28)[1]).astype("uint8"))),
    "order": Case(lambda: dense(None, Flattening()), lambda: in_order),
    "custom gradient": Case(dense, losses.Chunked),
    "mixed scopes": Case(
        two_outputs,
        lambda: {"a": losses.root_mean_squared_error, "b": losses.LearnedVariance()},
        (X, {"a": ONE_HOT, "b": -ONE_HOT}),
        own_weights=lambda loss: list(loss["b"].parts.values()),
    ),
}


@functools.cache
def whole_batch(name):
    case = CASES[name]
    model, loss = case.model(), case.loss()
    model.compile(loss=loss)
    weights, values = model.trainable_weights + case.own_weights(loss), []
    start = [weight.numpy() for weight in weights]
    for first, size in BATCHES:
        rows = slice(first, first + size)
        x, y, *weight = keras.tree.map_structure(lambda a, r=rows: tf.constant(a[r]), case.data)
        with tf.GradientTape() as tape:
            outputs = model(x)
            value = loss(y, outputs) if case.nested else model.compute_loss(x, y, outputs, *weight)
        for variable, gradient in zip(weights, tape.gradient(value, weights), strict=True):
            variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))
        values.append(float(value))
    return start, [weight.numpy() for weight in weights], values


def train(case, replicas=1, accum_steps=1, jit=False):
    """The step, and each batch's loss."""
    strategy, share_size = strategy_of(replicas), -(-23 // replicas)
    data = keras.tree.map_structure(tf.constant, case.data)
    with strategy.scope():
        model = case.model()
        model.compile(None, case.loss())
        if case.nested:
            give_loss_all_outputs(model)
        build_compiled(model, data)
        scopes = [finding.scope for finding in find_scopes(model, model, data)]
        forward = Forward(model, model, seed=0, scopes=scopes)
        optimizer = keras.optimizers.SGD(0.1)
        optimizer.build(forward.weights)
        step = Step(
            forward=forward,
            method=Staged() if replicas * accum_steps > 1 else single_pass,
            statistics=Accumulator([]),
            update=Update(forward.weights, optimizer),
            trace=trace_model(forward, data),
            splitter=Splitter(
                micro_batch_size=-(-share_size // accum_steps), share_size=share_size, jit=jit
            ),
            accumulator=Accumulator([weight.shape for weight in forward.weights]),
            metrics=[],
            prepare=lambda batch, training: batch,
        )

    def on_replica(first, size):
        position = tf.distribute.get_replica_context().replica_id_in_sync_group * share_size
        examples = tf.clip_by_value(size - position, 0, share_size)
        return step(Share(data, first + position, examples, tf.zeros((), tf.int64), position)).loss

    run = tf.function(lambda *batch: strategy.run(on_replica, batch), autograph=False)
    values = [run(*map(tf.constant, batch)) for batch in BATCHES]
    return step, [float(strategy.experimental_local_results(value)[0]) for value in values]


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "replicas", "accum_steps", "jit"),
    [
        ("circle", 2, 3, False),
        ("dice", 1, 4, True),
        ("tversky", 3, 1, False),
        ("scalar", 1, 1, False),
        ("summed", 2, 2, False),
        ("learned scale", 3, 2, False),
        ("masks", 2, 3, False),
        ("mixed scopes", 1, 5, False),
        ("custom gradient", 1, 3, True),
        pytest.param("order", 3, 3, False, marks=SLOW),
        pytest.param("circle", 1, 1, True, marks=SLOW),
        pytest.param("summed", 3, 1, True, marks=SLOW),
        pytest.param("learned scale", 2, 1, True, marks=SLOW),
        pytest.param("masks", 2, 1, True, marks=SLOW),
        pytest.param("mixed scopes", 2, 1, False, marks=SLOW),
    ],
)
def test_weights_and_losses_are_those_of_the_whole_batch(name, replicas, accum_steps, jit):
    start, expected, expected_losses = whole_batch(name)
    step, values = train(CASES[name], replicas, accum_steps, jit)
    assert drift([weight.numpy() for weight in step.update.weights], expected, start) <= LIMIT
    assert values == pytest.approx(expected_losses, rel=1e-5)


class Counting(layers.Layer):
    """Keeps a count of its examples, and draws its own noise."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)
        self.gain = self.add_weight((), "ones")
        self.examples = self.add_weight((), "zeros", trainable=False, aggregation="mean")

    def call(self, inputs):
        self.examples.assign_add(ops.cast(ops.shape(inputs)[0], "float32"))
        return self.gain * keras.random.truncated_normal(ops.shape(inputs), seed=self.seeds)


def test_the_second_pass_repeats_a_layers_own_draws_and_its_state_changes_once():
    def log_of_sum(y_true, y_pred):
        """Its gradient is 2 / gain whatever the noise, but only if both passes draw the same."""
        return ops.log(ops.sum(ops.square(y_pred)))

    case = Case(lambda: keras.Sequential([keras.Input((6,)), Counting()]), lambda: log_of_sum)
    case.data = X, X
    step, _ = train(case, accum_steps=4)
    layer, gain = step.forward.model.layers[0], 1
    for _ in BATCHES:
        gain -= 0.2 / gain
    assert layer.gain.numpy() == pytest.approx(gain, rel=1e-5)
    assert layer.examples.numpy() == 23 + 5 + 23


@pytest.mark.parametrize(("replicas", "accum_steps", "passes"), [(1, 1, 1), (2, 1, 1), (1, 2, 2)])
def test_an_unsplit_share_takes_one_pass(replicas, accum_steps, passes):
    seen = []

    def note(x):
        seen.append(len(x))
        return np.float32(1)

    def noting(x):
        return x * tf.ensure_shape(tf.numpy_function(note, [x], tf.float32, stateful=False), ())

    case = Case(lambda: dense("softmax", layers.Lambda(noting)), losses.SummedDice)
    train(case, replicas, accum_steps)
    assert sum(seen) == passes * (23 + 5 + 23)


def test_a_summed_loss_keeps_no_rows_and_is_an_ordinary_loss():
    step, _ = train(CASES["summed"], accum_steps=2)
    assert tf.nest.flatten(step.trace.summary_spec.rows) == []

    outputs, mask = tf.constant([[[0.5], [1.0], [9.0]]]), tf.constant([[True, True, False]])
    outputs._keras_mask = mask
    value = losses.SummedDice()(np.array([[[1], [0], [1]]]), outputs, np.array([2.0]))
    assert float(value) == pytest.approx(1 - 2 * 1 / (5 + 1e-3))

"""Recomputed blocks give the gradients, draws and statistics of a pass that keeps everything."""

import os
import subprocess
import sys
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from gacli.accumulation.blocks import find_blocks
from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.patches.recompute import Recompute
from gacli.accumulation.trace import trace_model
from gacli.compat.compiled import build_compiled
from gacli.config.compose import compose
from gacli.config.schema.lora import LoraConfig
from gacli.errors import UserError
from gacli.layout.traced import required_blocks
from gacli.models.build import build_model
from gacli.models.lora import add_adapters
from gacli.models.spec import Problem
from tests.harness import CONF, LIMIT, Recipe, cross_entropy, drift, mlp, tokens, vectors


def traced(model, data, batch_norm="ghost"):
    model.compile("sgd", cross_entropy())
    build_compiled(model, data)
    forward = Forward(model, model, seed=0, batch_norm=batch_norm, group_size=4)
    return forward, trace_model(forward, data)


def one_pass(forward, data, jit=False):
    """The loss, gradients, ghost statistics and new state, and the products made. It is undone."""
    model = forward.model
    state = [variable.numpy() for variable in model.non_trainable_variables]

    @tf.function(autograph=False, jit_compile=jit)
    def run(x, y):
        batch = MicroBatch(x, y, None, tf.constant(3, tf.int64), tf.range(y.shape[0]))
        with tf.GradientTape() as tape:
            result = forward(batch, training=True)
            loss = sum(term.total for term in result.terms)
        gradients = tape.gradient(loss, model.trainable_weights)
        return loss, list(map(tf.convert_to_tensor, gradients)), result.statistics

    results = tf.nest.flatten((run(*data), model.non_trainable_variables))
    found = np.concatenate([np.ravel(one.numpy()) for one in results])
    for variable, value in zip(model.non_trainable_variables, state, strict=True):
        variable.assign(value)
    operations = run.get_concrete_function(*data).graph.get_operations()
    return found, sum("MatMul" in operation.type for operation in operations)


def check(model, data, blocks, batch_norm="ghost", jit=False):
    data = tf.nest.map_structure(tf.constant, data)
    forward, trace = traced(model, data, batch_norm)
    expected, products = one_pass(forward, data)
    recomputed = required_blocks(model, trace)
    forward = forward.with_layout(Recompute(model, recomputed))
    found, more_products = one_pass(forward, data, jit)
    assert len(recomputed) == blocks and more_products > products
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def flat_model():
    """Three residual blocks that share a dropout layer, and add losses."""
    keras.utils.set_random_seed(0)
    inputs, shared = keras.Input((6,)), layers.Dropout(0.3)
    x = inputs
    for _ in range(3):
        hidden = layers.Dense(9, "tanh", activity_regularizer="l2")(x)
        x = ops.add(x, layers.Dense(6)(shared(layers.BatchNormalization()(hidden))))
    return keras.Model(inputs, layers.Dense(3)(x))


@pytest.mark.parametrize(
    ("batch_norm", "jit"),
    [
        ("keep", False),
        *(pytest.param(m, True, marks=pytest.mark.slow) for m in ("ghost", "freeze")),
    ],
)
def test_draws_statistics_and_added_losses_count_once(batch_norm, jit):
    check(flat_model(), vectors(8), 3, batch_norm, jit)


class Residual(keras.Layer):
    """It draws from its own seed, and uses a tensor, weight and number that are not passed in."""

    def __init__(self, outside, draw=None):
        super().__init__()
        self.dense, self.outside = layers.Dense(6, "tanh"), outside
        self.draw, self.seeds = draw, None if draw else keras.random.SeedGenerator(1)

    def call(self, x, scale=1.0):
        noise = (
            self.draw(ops.shape(x))
            if self.draw
            else keras.random.truncated_normal((6,), seed=self.seeds)
        )
        hidden = self.dense(x) * noise * scale * self.gain + self.outside()
        self.add_loss(ops.mean(hidden**2))
        return {"x": x + hidden, "unused": ops.argmax(x, axis=1)}


class Subclassed(keras.Model):
    def __init__(self, draw=None):
        super().__init__()
        self.first, self.head, held = layers.Dense(6), layers.Dense(3), {}
        self.hold = held.update
        self.blocks = [Residual(lambda: held["x"] * self.first.kernel[0], draw) for _ in range(2)]

    def call(self, x):
        self.hold(x=(x := ops.sin(self.first(x))))
        for block in self.blocks:
            block.gain = 2.0
            x = block(x, scale=0.5)["x"]
            block.gain = 0.0
        return self.head(x)


def test_a_subclassed_block_repeats_its_own_seed_and_reaches_all_that_it_uses():
    model, data = Subclassed(), vectors(8)
    model(data[0])
    check(model, data, 2)


def test_masks_cross_blocks_and_gradients_reach_adapters_behind_frozen_ones():
    inputs = keras.Input((7,), dtype="int32")
    x = layers.Embedding(11, 4, mask_zero=True)(inputs)
    for number in range(3):
        x = layers.MultiHeadAttention(2, 2, dropout=0.2)(x, x)
        x = layers.Dense(4, "tanh", name=f"dense{number}")(x)
    model = keras.Model(inputs, layers.Dense(11)(x))
    config = LoraConfig(rank=2, dropout=0.3, targets=["dense0"])
    [adapter] = add_adapters(model, config, seed=0, trains_head=False).adapters.values()
    adapter.b.assign(np.ones(adapter.b.shape))
    x, y = tokens(5)
    check(model, (x, np.maximum(y, 0)), 3)


@pytest.mark.parametrize(
    ("overrides", "shape", "inside"),
    [
        (["model=transformer", "model.layers=3"], (16,), ["block1_attention", "block3_project"]),
        (["model=resnet"], (16, 16, 1), ["stage1_block1_b_conv", "stage3_block1_b_conv"]),
        (["model=unet"], (16, 16, 1), ["down1_b_conv", "bottom_a_conv", "up1_a_conv"]),
    ],
)
def test_the_built_in_models_have_blocks(overrides, shape, inside):
    problem = Problem(
        task="classification",
        input_shape=shape,
        input_dtype="int32" if len(shape) == 1 else "float32",
        target_shape=shape[:2] if "model=unet" in overrides else (),
        classes=3,
        vocabulary_size=9,
    )
    config = compose(["dataset=arrays", "dataset.path=unread.npz", *overrides])
    blocks = find_blocks(build_model(config.model, problem))
    names = [{layer.name for layer in block.layers} for block in blocks]
    places = [[place for place, one in enumerate(names) if name in one] for name in inside]
    assert all(len(one) == 1 for one in places) and len({one[0] for one in places}) == len(inside)
    assert not any("head" in one for one in names)


def test_a_model_without_repeatable_blocks_is_refused_with_the_cause():
    data = tuple(map(tf.constant, vectors(8)))
    seedless = Subclassed(draw=tf.random.normal)
    seedless(data[0])
    for model, cause in ((mlp(), "has no repeated block"), (seedless, "'residual.*' draws random")):
        with pytest.raises(UserError, match=f"{cause}.*et recompute=false"):
            required_blocks(model, traced(model, data)[1])


@pytest.mark.slow
@pytest.mark.parametrize(("scope", "accum_steps"), [("example", 2), ("batch", 1)])
def test_a_run_on_replicas_ends_at_the_weights_of_one_without(tmp_path, scope, accum_steps):
    # Batch norm is slow to trace, and a loss over the whole batch traces two passes.
    norm = [layers.BatchNormalization] if scope == "example" else []
    kinds = [*norm, partial(layers.Dropout, 0.3), partial(layers.Dense, 8, "tanh")]
    model = mlp(*(kind() for kind in 2 * kinds))
    keys = ("global_batch_size=16", "max_steps=8", "optimizer=sgd", f"task.loss_scope={scope}")
    ghost = ("batch_norm.mode=ghost", "batch_norm.group_size=4")
    recipe = Recipe(tmp_path, model, *vectors(), *keys, *ghost)
    run = recipe.train("recompute=true", f"accum_steps={accum_steps}", replicas=2)
    assert drift(run.weights, recipe.train("recompute=false").weights, recipe.start) < LIMIT


@pytest.mark.slow
def test_neither_the_executor_nor_xla_keeps_the_activations():
    command = [sys.executable, "-m", "tests.accumulation.recompute_peaks"]
    environment = os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
    done = subprocess.run(command, cwd=CONF.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain, compiled = map(float, done.stdout.split())
    assert plain < 0.5 and compiled < 0.5

"""Chunked logits, against whole logits and a plain tape."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.accumulation.patches import PassState
from gacli.accumulation.patches.fast_layers import FlatProducts
from gacli.config.schema.lora import LoraConfig
from gacli.models.lora import add_adapters
from gacli.structure import Structure, declare
from gacli.tasks.head import Head
from gacli.tasks.logits import TokenCrossEntropy
from gacli.tasks.logits.loss import auto_chunk_tokens
from gacli.tasks.logits.projection import Projection
from tests.harness import tokens

VOCABULARY, WIDTH = 11, 6
layers, ops = keras.layers, keras.ops

HEADS = {
    "bias": lambda x, embed: layers.Dense(VOCABULARY, bias_initializer="random_normal")(x),
    "tied and capped": lambda x, embed: embed(x, reverse=True),
    "einsum": lambda x, embed: layers.EinsumDense("btd,vd->btv", (None, VOCABULARY), None, "v")(x),
    "capped outside": lambda x, embed: 2 * ops.tanh(layers.Dense(VOCABULARY)(x) / 2),
    "softmax": lambda x, embed: layers.Dense(VOCABULARY, "softmax")(x),
    "float16": lambda x, embed: layers.Dense(VOCABULARY, dtype="mixed_float16")(x),
    "mixes tokens": lambda x, embed: ops.cumsum(layers.Dense(VOCABULARY)(x), axis=1),
    "broadcast": lambda x, embed: layers.Dense(VOCABULARY)(x) + layers.Dense(VOCABULARY)(x[:, :1]),
}


def language_model(head):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None,), dtype="int32")
    embed = layers.ReversibleEmbedding(
        VOCABULARY, WIDTH, embeddings_initializer="he_normal", logit_soft_cap=1.5
    )
    hidden = layers.Dense(WIDTH, "tanh")(embed(inputs))
    model = keras.Model(inputs, HEADS["bias" if head == "adapter" else head](hidden, embed))
    if head == "adapter":
        lora = add_adapters(model, LoraConfig(rank=2, targets=["*"]), seed=0, trains_head=False)
        for adapter in lora.adapters.values():
            adapter.b.assign(keras.random.normal(adapter.b.shape))
    return model


def batch():
    x, y = tokens(5, 7, VOCABULARY)
    y[:, 1], y[3] = -1, -1
    return x, y, np.random.default_rng(0).uniform(0.5, 2, y.shape).astype("float32")


def plain_tape(model, variables, x, y, weights, head):
    with tf.GradientTape() as tape:
        outputs = tf.cast(model(x), tf.float32)
        scores = tf.math.log(outputs) if head == "softmax" else tf.nn.log_softmax(outputs)
        values = -tf.reduce_sum(scores * tf.one_hot(y, VOCABULARY), axis=-1)
        total = 3 * tf.reduce_sum(values * weights)
    return [total, *map(tf.convert_to_tensor, tape.gradient(total, variables))]


def traced(model, variables, loss, by_token, jit=False):
    """Neither the rows nor the length are known while it is traced."""
    specs = [tf.TensorSpec([None, None], dtype) for dtype in (tf.int32, tf.int32, tf.float32)]

    @tf.function(input_signature=specs, jit_compile=jit, autograph=False)
    def step(x, y, weights):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([variable.value for variable in variables])
            outputs = model(x)
            if by_token:
                total = 3 * tf.reduce_sum(loss.by_token(y, outputs) * weights)
            else:
                total = 3 * loss.total(y, outputs, y >= 0, weights)
        return [total, *map(tf.convert_to_tensor, tape.gradient(total, variables))]

    return step


def chunked_loss(size, head="bias"):
    loss = TokenCrossEntropy(Head.SOFTMAX if head == "softmax" else Head.LOGITS)
    loss.chunk_tokens = size
    return loss


def assert_close(found, expected, tolerance=1e-5):
    for one, other in zip(found, expected, strict=True):
        assert np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other)


@pytest.mark.parametrize("head", [*HEADS, "adapter"])
def test_each_kind_of_head_gets_the_plain_gradient(head):
    model, loss = language_model(head), chunked_loss(4, head)
    found = traced(model, model.trainable_weights, loss, by_token=False)(*batch())
    expected = plain_tape(model, model.trainable_weights, *batch(), head)
    # A float16 product is rounded to 11 bits, once for each chunk or once in all.
    assert_close(found, expected, 2e-3 if head == "float16" else 1e-5)
    assert (loss.chunk_shape is None) == (head == "mixes tokens")


@pytest.mark.parametrize("head", ["tied and capped", "adapter"])
def test_a_validation_pass_in_fast_layers_takes_its_logits_in_chunks(head):
    model, loss, (x, y, _) = language_model(head), chunked_loss(4), batch()

    @tf.function(input_signature=[tf.TensorSpec((None, None), tf.int32)] * 2, autograph=False)
    def score(x, y):
        with PassState(batch=None, training=False, patches=[FlatProducts()]).patched():
            logits = model(x)
        return loss.by_token(y, logits)

    assert_close([score(x, y)], [loss.call(tf.constant(y), model(x))])
    assert loss.chunk_shape == (4, VOCABULARY)


@pytest.mark.parametrize(
    ("by_token", "is_frozen", "jit", "products"),
    [
        (False, False, True, 3),
        (False, True, False, 2),
        (True, True, False, 2),
        (True, False, False, 4),
    ],
)
def test_no_product_is_spent_without_need(by_token, is_frozen, jit, products):
    model = language_model("bias")
    variables = model.trainable_weights[: -2 if is_frozen else None]
    step = traced(model, variables, chunked_loss(5), by_token, jit)
    x, y, weights = batch()
    for data in [(x, y, weights), (x[:1, :3], y[:1, :3], weights[:1, :3])]:
        assert_close(step(*data), plain_tape(model, variables, *data, "bias"))
    assert not any(np.any(one) for one in step(x, np.full_like(y, -1), weights))
    loops = step.get_concrete_function().graph.as_graph_def().library.function
    assert sum("MatMul" in node.op for loop in loops for node in loop.node_def) == products


@pytest.mark.parametrize("kind", ["dense", "tied", "adapter"])
def test_a_declared_head_needs_no_search_unless_it_has_an_adapter(kind, monkeypatch):
    inputs = keras.Input((None,), dtype="int32")
    embed = layers.ReversibleEmbedding(VOCABULARY, WIDTH, embeddings_initializer="he_normal")
    hidden = layers.Dense(WIDTH, "tanh")(embed(inputs))
    head = embed if kind == "tied" else layers.Dense(VOCABULARY, bias_initializer="random_normal")
    model = keras.Model(inputs, head(hidden, reverse=True) if kind == "tied" else head(hidden))
    declare(model, Structure(head=head))
    if kind == "adapter":
        lora = add_adapters(model, LoraConfig(rank=2, targets=["*"]), seed=0, trains_head=False)
        for adapter in lora.adapters.values():
            adapter.b.assign(keras.random.normal(adapter.b.shape, seed=0))
    else:
        monkeypatch.delattr(Projection, "behind")
    loss = chunked_loss(4)
    loss.watch_head_of(model)
    found = traced(model, model.trainable_weights, loss, by_token=False)(*batch())
    assert_close(found, plain_tape(model, model.trainable_weights, *batch(), kind))
    assert loss.chunk_shape == (4, VOCABULARY)


def test_auto_leaves_a_small_vocabulary_whole_and_bounds_a_large_one():
    assert auto_chunk_tokens(259, on_cpu=True) is None
    for vocabulary in np.random.default_rng(0).integers(2048, 2**18, 100).tolist():
        assert 2**22 <= auto_chunk_tokens(vocabulary, on_cpu=True) * vocabulary <= 2**24

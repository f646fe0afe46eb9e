"""A decoder's blocks share one trace, and compute what they do when each is run by itself."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.patches.recompute import Recompute
from gacli.accumulation.patches.shared_traces import SharedTraces
from gacli.accumulation.probes.layers import needs_probe
from gacli.config.schema.lora import LoraConfig
from gacli.layout.traced import required_blocks
from gacli.models.lora import add_adapters
from gacli.models.pretrained.family import native_families
from gacli.models.pretrained.layers import Layers
from gacli.models.pretrained.preset import Preset
from tests.accumulation.test_recompute import traced
from tests.harness import tokens

SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}


def adapted_decoder(family, targets, in_bfloat16):
    preset = Preset("tiny")
    preset.config = SIZES | {"attention_dropout": 0.2}
    make = Layers(deviation=0.3, in_bfloat16=lambda _: in_bfloat16)
    model = native_families()[family](preset).network(make)
    config = LoraConfig(rank=2, dropout=0.3, targets=targets)
    for adapter in add_adapters(model, config, seed=0, trains_head=False).adapters.values():
        adapter.b.assign(np.random.default_rng(0).normal(size=adapter.b.shape))
    return model


@pytest.mark.parametrize(
    ("family", "targets", "in_bfloat16", "recompute", "counts"),
    [
        ("llama", ["v_proj"], False, True, (18, 4)),
        pytest.param("gpt2", ["h.0.mlp.c_fc"], True, False, (12, 4), marks=pytest.mark.slow),
    ],
)
def test_each_block_keeps_its_own_weights_and_draws(
    family, targets, in_bfloat16, recompute, counts
):
    keras.utils.set_random_seed(0)
    model, (x, y) = adapted_decoder(family, targets, in_bfloat16), tokens(5)
    # A frozen block is traced apart only under a tape, which the first trace does not have.
    if family == "llama":
        model.get_layer("model.layers.0").trainable = False
    data = tf.constant(x), tf.constant(np.maximum(y, 0))
    # The second call has the next draws.
    twice = keras.Model(model.input, model(model.input) * model(model.input))
    forward, trace = traced(twice, data)
    assert not needs_probe(model, trace) and not trace.random_layers

    def gradients(x, y):
        batch = MicroBatch(x, y, None, tf.constant(3, tf.int64), tf.range(5))
        with tf.GradientTape() as tape:
            loss = forward(batch, training=True).terms[0].total
        return tf.concat([tf.reshape(g, [-1]) for g in tape.gradient(loss, forward.weights)], 0)

    expected = gradients(*data)  # Eager blocks are called as they are.
    recomputed = Recompute(twice, required_blocks(model, trace) if recompute else ())
    forward = forward.with_layout(SharedTraces(twice, forward.random), recomputed)
    function = tf.function(
        gradients, autograph=False, jit_compile=in_bfloat16
    ).get_concrete_function(*data)
    np.testing.assert_allclose(function(*data), expected, rtol=1e-4, atol=1e-4)
    calls = [op for op in function.graph.get_operations() if "PartitionedCall" in op.type]
    # Each kind of block has a forward and a backward function.
    functions = len({op.get_attr("f").name for op in calls})
    assert (len(calls), functions) == counts

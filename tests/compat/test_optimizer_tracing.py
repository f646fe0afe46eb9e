"""An update that is traced once for each shape gives the weights and state of Keras's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.compat import optimizer_tracing
from gacli.compat.optimizer_groups import Rates, set_rates

SHAPES = [(2, 3), (3,), (2, 3), (4,), (3,), (2, 3), (2, 3)]


def trained(name, options, shares, may_compile=False):
    generator = np.random.default_rng(0)
    weights = [keras.Variable(generator.normal(size=shape), dtype="float32") for shape in SHAPES]
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    optimizer = getattr(keras.optimizers, name)(rate, weight_decay=0.3, **options)
    optimizer.exclude_from_weight_decay([weights[2]])
    optimizer.build(weights)
    if shares:
        optimizer_tracing.share_traces(optimizer, may_compile)
    set_rates(optimizer, [(weights[5], Rates(2.0, 0.1))])
    apply = tf.function(optimizer.apply, autograph=False) if shares else optimizer.apply
    for _ in range(3):
        gradients = [tf.constant(generator.normal(size=shape), tf.float32) for shape in SHAPES]
        apply(gradients)
    if shares:
        operations = apply.get_concrete_function(gradients).graph.get_operations()
        called = [op.get_attr("f").name for op in operations if "PartitionedCall" in op.type]
        compiled = [op for op in operations if "_XlaMustCompile" in op.node_def.attr]
        assert any(op.get_attr("_XlaMustCompile") for op in compiled) == may_compile
        # A step's function depends on the shape, and a decay's only on its factor.
        assert (len(called), len(set(called))) == (6 + 5, 2 + 2 + may_compile)
    return [one.numpy() for one in (*weights, *optimizer.variables)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"amsgrad": True, "use_ema": True}),
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        ("Lion", {}),
    ],
)
def test_each_weight_keeps_its_own_state_rate_and_decay(monkeypatch, name, options):
    monkeypatch.setattr(optimizer_tracing, "_FEWEST_WEIGHTS", 2)
    monkeypatch.setattr(optimizer_tracing, "_FEWEST_COMPILED_VALUES", 6)
    shared = trained(name, options, shares=True, may_compile=name == "AdamW")
    for found, expected in zip(shared, trained(name, options, shares=False), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)

"""The faster forms of layers give the stock layers' outputs and gradients."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from gacli.accumulation.patches import PassState
from gacli.accumulation.patches.fast_layers import fast_layers
from gacli.compat.onednn import has_onednn
from gacli.compat.runtime import uses_onednn
from gacli.models.pretrained.attention import attend

SLOW = {"BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "MaxPool"}
TEXT, IMAGE = (None, 4), (7, 8, 2)


@pytest.mark.parametrize(
    ("layer", "shape", "is_rewritten"),
    [
        (lambda: layers.Dense(3, "softmax"), TEXT, True),
        (lambda: layers.Dense(3), IMAGE, True),
        (lambda: layers.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de"), TEXT, True),
        (lambda: layers.EinsumDense("abc,cde->abde", (5, 2, 3)), (5, 4), True),
        (lambda: layers.EinsumDense("abcd,cde->abe", (None, 3)), (None, 2, 4), True),
        (lambda: layers.EinsumDense("...c,cd->...d", 3), TEXT, True),
        (lambda: layers.EinsumDense("abc,bcd->abd", (5, 3)), (5, 4), False),
        (lambda: layers.Conv2D(3, (3, 2), activation="relu"), IMAGE, True),
        (lambda: layers.Conv2D(3, (2, 4), padding="same"), IMAGE, True),
        (lambda: layers.Conv2D(3, 3), (None, None, 2), False),
        (lambda: layers.Conv2D(3, 3, strides=2), IMAGE, False),
        (lambda: layers.Conv2D(3, 5), IMAGE, False),
        (layers.MaxPooling2D, IMAGE, True),
        (lambda: layers.MaxPooling2D((2, 3)), IMAGE, True),
        (lambda: layers.MaxPooling2D(3, 2), IMAGE, False),
        (lambda: layers.MaxPooling2D(padding="same"), IMAGE, False),
    ],
)
def test_outputs_and_gradients_are_the_stock_ones(layer, shape, is_rewritten):
    operations = compare_with_stock(keras.Sequential([keras.Input(shape), layer()]))
    assert SLOW.isdisjoint(operations) == is_rewritten


@pytest.mark.parametrize("returns_scores", [False, True])
def test_attention_needs_no_einsum(returns_scores):
    """Keras has one pair of equations for each case."""
    queries = keras.Input((7, 4))
    attended = layers.MultiHeadAttention(2, 3)(
        queries, queries[:, :5], return_attention_scores=returns_scores
    )
    model = keras.Model(queries, attended[0] if returns_scores else attended)
    assert "Einsum" not in compare_with_stock(model)


@pytest.mark.parametrize("training", [True, False])
def test_a_published_block_keeps_its_results_with_and_without_training(training):
    """A user's layer may take a gradient in a validation pass too."""
    x = keras.Input((None, 6, 4))
    mixed = attend(x, x[:, :, :2] * 2, x[:, :, 4:], "attention", scale=0.5, causal=True)
    operations = compare_with_stock(keras.Model(x, layers.Dense(3, "gelu")(mixed)), training)
    assert "Einsum" not in operations
    is_private = has_onednn() and not (training or uses_onednn())
    assert ({"_MklMatMul", "_MklBatchMatMulV2"} <= operations) == is_private


def compare_with_stock(model, training=True):
    """Returns the types of the faster form's operations."""
    shape = model.input_shape[1:]
    random = np.random.default_rng(0)
    # So few values that most pooling windows hold a tie.
    x = tf.constant(random.integers(-1, 2, (3, *(size or 6 for size in shape))), tf.float32)
    upstream = random.normal(size=model(x).shape).astype("float32")

    def results(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return [y, *tape.gradient(y, [x, *model.weights], tf.constant(upstream))]

    spec = tf.TensorSpec((None, *shape))
    patches = fast_layers(model, "cpu", jit=True)
    with PassState(batch=None, training=training, patches=patches).patched():
        traced = tf.function(results, autograph=False).get_concrete_function(spec)
    assert traced.structured_outputs[0].shape == model.output_shape
    for found, expected in zip(traced(x), results(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    return {one.type for one in traced.graph.get_operations()}

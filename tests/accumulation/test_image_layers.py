"""Keras's random image layers and drop-path draw for the example, and not for the micro-batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.src.applications.convnext import StochasticDepth

from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.patches import random_draws as dropout
from gacli.accumulation.trace import trace_model
from gacli.compat.compiled import build_compiled
from tests.harness import LIMIT, Recipe, as_first_release, drift, seeded

PIXELS = np.random.default_rng(0).uniform(0, 255, (7, 8, 10, 3)).astype("float32")
ARGUMENTS = {
    **dict.fromkeys(["Brightness", "ColorDegeneration", "Contrast", "Hue", "Rotation"], (0.4,)),
    **dict.fromkeys(["Erasing", "Flip", "GaussianBlur", "Perspective"], ()),
    **dict.fromkeys(["Grayscale", "Saturation", "Sharpness", "Zoom"], (0.5,)),
    **dict.fromkeys(["Shear", "Translation"], (0.3, 0.3)),
    "ColorJitter": ((0, 255), 0.3, 0.3, 0.3, 0.3),
    "Crop": (3, 4),
    "Invert": (0.9,),
    "Posterization": ((1, 7),),
}
CASES = [(getattr(layers, f"Random{name}"), given) for name, given in ARGUMENTS.items()]
CASES += [(layers.Solarization, (0.2, 0.5)), (StochasticDepth, (0.5,))]


def assert_draws_follow_the_example(layer, pixels=PIXELS):
    model = keras.Sequential([keras.Input(pixels.shape[1:]), layer, layers.Flatten()])
    model.compile(loss="mse")
    spec = (tf.TensorSpec((7, *pixels.shape[1:])), tf.TensorSpec((7, 1)))
    build_compiled(model, spec)
    forward = Forward(model, model, seed=0)
    assert trace_model(forward, spec).random_layers == ()

    def outputs(step, start, stop):
        batch = MicroBatch(tf.constant(pixels[start:stop]), None, None, step, tf.range(start, stop))
        return forward.outputs(batch, training=True)[0].numpy()

    whole = outputs(0, 0, 7)
    np.testing.assert_allclose([*outputs(0, 0, 5), *outputs(0, 5, 7)], whole, atol=1e-3)
    assert np.abs(outputs(1, 0, 7) - whole).max() > 0.1


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [*CASES, pytest.param(layers.RandAugment, ((0, 255), 1), marks=pytest.mark.slow)],
)
def test_a_layer_draws_alike_on_any_split_and_anew_each_step(kind, arguments):
    assert_draws_follow_the_example(kind(*arguments))


def test_every_image_layer_that_is_intercepted_is_tested():
    assert set(dropout.IMAGE_LAYERS) <= {layers.RandAugment, *(kind for kind, _ in CASES)}


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "swin_transformer.swin_transformer_layers.DropPath",
        "mit.mit_layers.DropPath",
        "mobilenetv5.mobilenetv5_layers.DropPath",
        "dinov2.dinov2_layers.DINOV2DropPath",
        "dinov3.dinov3_layers.DINOV3DropPath",
    ],
)
def test_the_drop_paths_of_keras_hub(name):
    module, _, kind = name.rpartition(".")
    module = pytest.importorskip(f"keras_hub.src.models.{module}")
    assert_draws_follow_the_example(getattr(module, kind)(0.5))


@pytest.fixture
def recipe(tmp_path):
    random = layers.RandomFlip(seed=1), layers.RandomContrast(0.5, seed=2)
    model = seeded(keras.Input((8, 10, 3)), *random, layers.Flatten(), layers.Dense(3))
    keys = ("optimizer=sgd", "global_batch_size=5", "max_steps=4", "checkpoint.every_steps=1")
    return Recipe(tmp_path, model, PIXELS / 255, np.arange(7) % 3, *keys)


@pytest.mark.slow
def test_a_run_is_independent_of_its_layout(recipe):
    whole, split = recipe.train(), recipe.train("accum_steps=2", "jit=true")
    assert split.result["split_invariant"] and "depend on the layout" not in split.notices
    assert drift(split.weights, whole.weights, recipe.start) < LIMIT


@pytest.mark.slow
def test_a_run_that_began_with_the_stock_draws_is_warned_once(recipe):
    folder = recipe.train(stop_at=1).folder
    as_first_release(folder)
    assert "Up to step 1, this run's random image" in recipe.train(folder=folder, stop_at=2).notices
    run = recipe.train(folder=folder)
    assert "Up to step" not in run.notices and run.result["split_invariant"] is False

"""Segmentation in the trainer: weights against a plain gradient tape, scores against NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from gacli.accumulation.micro_batches import MicroBatch
from gacli.config.schema.augment import AugmentConfig
from gacli.config.schema.models import UnetConfig
from gacli.errors import UserError
from gacli.models import unet
from gacli.models.spec import Problem
from gacli.pipeline.augment.geometry import flipped_and_shifted
from gacli.tasks.head import Head
from gacli.tasks.segmentation.dice import DiceCrossEntropy
from tests.harness import LIMIT, Recipe, assert_same_run, drift, seeded

BATCH, STEPS, RATE = 7, 6, 0.5
SGD = (
    *("task=segmentation", "optimizer=sgd", f"optimizer.learning_rate={RATE}"),
    *(f"global_batch_size={BATCH}", f"max_steps={STEPS}"),
)
AUGMENT = ("dataset.augment.flip=true", "dataset.augment.crop_padding=2")
slow = pytest.mark.slow


def scenes(count, classes, seed):
    """The classes' shares differ from image to image, and one image is wholly ignored."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 5, 7, 3)) + random.normal(size=(count, 1, 1, 3))
    y = np.where(random.random((count, 5, 7)) < 0.2, 255, x[..., :classes].argmax(-1))
    y[1] = 255
    return x.astype("float32"), y.astype("uint8")


def convolutions(outputs, activation=None):
    hidden = layers.Conv2D(4, 3, padding="same", activation="tanh")
    return seeded(keras.Input((5, 7, 3)), hidden, layers.Conv2D(outputs, 1, activation=activation))


def probabilities_of(model, x):
    outputs, is_activated = model(x), model.layers[-1].activation is not keras.activations.linear
    if outputs.shape[-1] > 1:
        return outputs if is_activated else tf.nn.softmax(outputs)
    foreground = outputs if is_activated else tf.sigmoid(outputs)
    return tf.concat([1 - foreground, foreground], -1)


def whole_batch_loss(model, x, y, weights, dice_weight=1, cross_entropy_weight=1):
    kept = y != 255
    p, labels = tf.boolean_mask(probabilities_of(model, x), kept), y[kept].astype("int32")
    w = np.broadcast_to(weights.reshape(weights.shape + (1,) * (3 - weights.ndim)), y.shape)[kept]
    cross_entropy = -tf.reduce_sum(w * tf.math.log(tf.gather(p, labels, batch_dims=1))) / w.sum()
    scored = [1] if model.output_shape[-1] == 1 else np.unique(labels)
    dice = [
        2
        * tf.reduce_sum(p[:, c] * w * (labels == c))
        / tf.reduce_sum(w * (p[:, c] + (labels == c)))
        for c in scored
    ]
    return dice_weight * (1 - tf.reduce_mean(dice)) + cross_entropy_weight * cross_entropy


def tape(model, x, y, weights, *factors):
    losses, starts = [], range(0, len(x), BATCH)
    for step in range(STEPS):
        rows = slice(start := starts[step % len(starts)], start + BATCH)
        with tf.GradientTape() as recorded:
            loss = whole_batch_loss(model, x[rows], y[rows], weights[rows], *factors)
        variables = model.trainable_weights
        for variable, gradient in zip(variables, recorded.gradient(loss, variables), strict=True):
            variable.assign_sub(RATE * gradient)
        losses.append(float(loss))
    return model.get_weights(), losses


def overlap(predicted, truth, classes):
    kept = truth != 255
    pairs = [(predicted[kept] == c, truth[kept] == c) for c in range(classes)]
    dice = [2 * (p & t).sum() / (p.sum() + t.sum()) for p, t in pairs]
    return {
        "val_mean_iou": np.mean([(p & t).sum() / (p | t).sum() for p, t in pairs]),
        "val_mean_dice": np.mean(dice),
        **{f"val_dice/{c}": value for c, value in enumerate(dice)},
    }


@pytest.mark.parametrize(
    ("outputs", "activation", "weight_shape", "replicas", "keys"),
    [
        (3, None, (16,), 2, "accum_steps=2"),
        pytest.param(1, None, (16, 5, 7), 1, "accum_steps=3", marks=slow),
        pytest.param(1, "sigmoid", (16,), 3, "accum_steps=1", marks=slow),
        pytest.param(3, "softmax", (16, 5, 7), 1, "accum_steps=2 jit=true", marks=slow),
    ],
)
def test_weights_and_scores(tmp_path, outputs, activation, weight_shape, replicas, keys):
    classes, model = max(outputs, 2), convolutions(outputs, activation)
    (x, y), (x_test, y_test) = scenes(16, classes, 0), scenes(10, classes, 1)
    w = np.random.default_rng(0).uniform(0.2, 2, weight_shape).astype("float32")
    factors = ("task.dice_weight=2", "task.cross_entropy_weight=0.5")
    recipe = Recipe(tmp_path, model, x, y, *SGD, *factors, w_train=w, x_test=x_test, y_test=y_test)
    run = recipe.train(*keys.split(), replicas=replicas)

    expected, losses = tape(model, x, y, w, 2, 0.5)
    assert drift(run.weights, expected, recipe.start) < LIMIT
    assert [record["loss"] for record in run.records] == pytest.approx(losses, rel=1e-4)
    assert (run.result["split_invariant"], run.result["loss_scope"]) == (True, "batch")
    scores = overlap(np.argmax(probabilities_of(run.model, x_test), -1), y_test, classes)
    assert {name: run.result["metrics"][name] for name in scores} == pytest.approx(scores)
    assert run.folder.overlays.exists()


@slow
def test_an_augmented_unet_is_the_same_on_any_layout(tmp_path):
    x, y = scenes(16, 3, 0)
    keras.utils.set_random_seed(0)
    model = built((5, 7, 3), (5, 7), 3, filters=[3, 4], dropout=0.2)
    keys = (*AUGMENT, "optimizer.learning_rate=0.05")
    recipe = Recipe(tmp_path, model, x, y, *SGD, *keys)
    whole = recipe.train()
    split = recipe.train("accum_steps=2", replicas=2)
    assert drift(split.weights, whole.weights, recipe.start) < LIMIT
    assert split.result["split_invariant"]


@slow
def test_a_mean_over_pixels_counts_those_that_the_crop_leaves(tmp_path):
    """Its denominator comes from a pass of its own, which must crop as the training pass does."""
    loss = (
        "task.loss={_target_: keras.losses.SparseCategoricalCrossentropy, from_logits: true, "
        "ignore_class: -1}"
    )
    recipe = Recipe(tmp_path, convolutions(3), *scenes(16, 3, 0), *SGD, *AUGMENT)
    own, users = recipe.train("task.dice_weight=0"), recipe.train(loss, "accum_steps=3")
    assert users.result["loss_scope"] == "example"
    assert drift(users.weights, own.weights, recipe.start) < LIMIT


@slow
def test_a_step_without_pixels_is_skipped_and_a_stop_changes_nothing(tmp_path):
    keys = (*SGD, *AUGMENT, "checkpoint.every_steps=1")
    x, y = scenes(16, 3, 0)
    y[14:] = 255  # all of each epoch's last batch
    recipe = Recipe(tmp_path, convolutions(3), x, y, *keys, "accum_steps=2")
    whole = recipe.train()
    assert [record["step"] for record in whole.records if "skipped" in record] == [3, 6]
    assert_same_run(recipe.train(folder=recipe.train(stop_at=4).folder), whole)


def test_the_dice_term_in_closed_form():
    y = np.array([[[1, 1], [0, 0]], [[1, 0], [0, 0]]])
    p = np.random.default_rng(0).uniform(0.1, 0.9, (2, 2, 2, 1)).astype("float32")
    one_logit = DiceCrossEntropy(Head.BINARY_LOGIT, 1, 0)(y, np.log(p / (1 - p)))
    assert float(one_logit) == pytest.approx(float(keras.losses.Dice()(y[..., None], p)), rel=1e-5)

    loss, logits = DiceCrossEntropy(Head.LOGITS, 1, 1), tf.zeros((2, 2, 2, 4))
    # Only class 0 occurs, and each pixel gives it a quarter.
    assert float(loss(0 * y, logits)) == pytest.approx(1 - 2 * 0.25 / 1.25 + np.log(4))
    with tf.GradientTape() as recorded:
        recorded.watch(logits)
        nothing = loss(0 * y - 1, logits)
    assert float(nothing) == 0 and not recorded.gradient(nothing, logits).numpy().any()


def test_masks_and_weights_move_with_their_images_and_change_no_draw():
    images = np.random.default_rng(0).integers(1, 256, (40, 4, 5, 1), np.uint8)
    masks, config = images[..., 0].astype("int32"), AugmentConfig(flip=True, crop_padding=1)
    x, y, w = map(tf.constant, (images, masks, masks.astype("float32")))
    batch = MicroBatch(x, y, w, tf.constant(3, tf.int64), tf.range(40))
    moved, alone = (
        flipped_and_shifted(config, 0, one) for one in (batch, batch._replace(y=y[:, 0, 0]))
    )
    np.testing.assert_array_equal(moved.x, alone.x)
    pixels = moved.x.numpy()[..., 0].astype("int32")
    assert (pixels == 0).any()
    np.testing.assert_array_equal(moved.y, np.where(pixels == 0, -1, pixels))
    np.testing.assert_array_equal(moved.sample_weight, pixels)


def built(input_shape, target_shape, classes, **keys):
    shapes = {"input_shape": input_shape, "target_shape": target_shape}
    problem = Problem(task="segmentation", input_dtype="float32", classes=classes, **shapes)
    return unet.build(UnetConfig(_target_="gacli.models.unet.build", **keys), problem)


@pytest.mark.parametrize("size", [(1, 1), (13, 6)])
def test_the_unet_takes_any_size_with_stock_layers(size):
    model = built(size, size, 3, filters=[2, 2, 2])
    assert model(np.ones((1, *size), "float32")).shape == (1, *size, 3)
    assert all(type(layer).__module__.startswith("keras.") for layer in model.layers)


def test_a_model_that_does_not_suit_the_task_is_refused():
    with pytest.raises(UserError, match="output for each pixel"):
        built((8, 8), (), 3)
    shapes = {"input_shape": (8, 8), "target_shape": (8, 8), "input_dtype": "float32"}
    with pytest.raises(UserError, match="model=unet"):
        Problem(task="segmentation", per_pixel=True, **shapes).head(keras.Input((4,)))

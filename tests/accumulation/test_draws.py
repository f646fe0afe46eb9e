"""The random numbers are good ones, and belong to the example."""

import numpy as np
import pytest
import tensorflow as tf

from gacli.accumulation.layers.rng import ExampleRng
from gacli.accumulation.micro_batches import MicroBatch
from gacli.config.schema.augment import AugmentConfig
from gacli.pipeline.augment.geometry import flipped_and_shifted

ROWS, WIDTH = 256, 4096
# Five standard errors of a correlation over a whole table of draws.
NOISE = 5 / np.sqrt(ROWS * WIDTH)


def draws(seed=0, stream="a", step=0, positions=range(ROWS)):
    return ExampleRng(seed, stream, tf.constant(step, tf.int64), tf.constant(list(positions)))


def mask(rate=0.5, **which):
    return draws(**which).chance([ROWS, WIDTH], rate).numpy().astype(float)


def correlation(one, other):
    return abs(np.corrcoef(one.ravel(), other.ravel())[0, 1])


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.5, 0.9])
def test_masks_have_the_right_rate(rate):
    kept, deviation = mask(rate), np.sqrt(rate * (1 - rate))
    assert abs(kept.mean() - rate) < NOISE * deviation
    # Each example, and each unit, strays from the rate as far as a binomial would.
    assert kept.mean(axis=1).std() == pytest.approx(deviation / np.sqrt(WIDTH), rel=0.2)
    assert kept.mean(axis=0).std() == pytest.approx(deviation / np.sqrt(ROWS), rel=0.1)


@pytest.mark.parametrize("other", [{"seed": 1}, {"stream": "b"}, {"step": 1}, {"step": 2**20}])
def test_masks_are_uncorrelated_between_seeds_layers_and_steps(other):
    assert correlation(mask(), mask(**other)) < NOISE
    # Nor is one an example along from the other, as a sum of counters would make it.
    assert correlation(mask()[1:], mask(**other)[:-1]) < NOISE


def test_masks_are_uncorrelated_between_examples_and_between_units():
    kept = mask()
    pairs = np.corrcoef(kept)[np.triu_indices(ROWS, 1)] * np.sqrt(WIDTH)
    assert pairs.std() == pytest.approx(1, rel=0.03)
    assert abs(pairs).max() < 5.5
    for lag in (1, 2, 64):
        assert correlation(kept[:, lag:], kept[:, :-lag]) < NOISE


def test_normal_draws_have_the_right_moments():
    z = draws().normal([ROWS, WIDTH]).numpy().astype(float)
    assert [np.mean(z**power) for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.04)


def test_an_example_gets_its_numbers_in_any_micro_batch_and_under_xla():
    whole = draws(positions=range(10)).bits([10, 3, 5]).numpy()
    part = tf.function(lambda: draws(positions=range(7, 10)).bits([3, 3, 5]), jit_compile=True)()
    np.testing.assert_array_equal(part, whole[7:])
    merged = draws(positions=range(7, 10)).bits([9, 5]).numpy()
    np.testing.assert_array_equal(merged, whole[7:].reshape(9, 5))


def test_augmentation_gives_every_flip_and_crop_equally_often():
    image = np.arange(1, 41, dtype="uint8").reshape(4, 5, 2)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = [padded[top : top + 4, left : left + 5] for top in range(3) for left in range(3)]
    possible = [crop.tobytes() for crop in crops] + [crop[:, ::-1].tobytes() for crop in crops]

    images = tf.constant(np.tile(image, (3600, 1, 1, 1)))
    batch = MicroBatch(images, None, None, tf.constant(3, tf.int64), tf.range(3600))
    made = flipped_and_shifted(AugmentConfig(flip=True, crop_padding=1), 0, batch).x.numpy()
    counts = np.bincount([possible.index(one.tobytes()) for one in made], minlength=18)
    assert np.abs(counts - 200).max() < 5 * np.sqrt(200)

"""Which models get bytes as they are, and which get them divided by 255."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from gacli.assembly.pixel_range import takes_raw_bytes, with_pixel_range
from gacli.data import Data, DataInfo
from gacli.data.splits import in_memory
from gacli.errors import UserError

PIXELS = np.full((1, 4, 4, 3), 51, np.uint8)
CAFFE = keras.applications.resnet50.preprocess_input


def starting_with(first):
    inputs = keras.Input(PIXELS.shape[1:])
    return keras.Model(inputs, layers.Dense(2)(first(inputs)))


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (lambda x: layers.Rescaling(1 / 255)(x), True),
        (
            lambda x: keras.Sequential([layers.RandomFlip(), layers.Rescaling(1 / 127.5, -1)])(x),
            True,
        ),
        (lambda x: layers.Normalization(mean=120.0, variance=60.0**2)(x), True),
        (lambda x: x / 255, True),
        (CAFFE, True),
        (lambda x: layers.Embedding(200, 2)(x), True),
        (lambda x: x, False),
        (lambda x: layers.Rescaling(2.0, -1)(x), False),
        (lambda x: layers.Normalization(mean=0.45, variance=0.05)(x), False),
        (lambda x: layers.BatchNormalization()(x), False),
        (lambda x: keras.ops.tanh(x / 10), False),
        (lambda x: CAFFE(x * 255), False),
    ],
)
def test_a_model_that_reads_bytes_itself_is_recognised(first, expected):
    assert takes_raw_bytes(starting_with(first), tf.constant(PIXELS)) == expected


def test_a_subclassed_model_may_scale_its_second_input():
    class Both(keras.Model):
        def __init__(self):
            super().__init__()
            self.deep = keras.Sequential([layers.Dense(2) for _ in range(5)])
            self.head = layers.Dense(2)

        def call(self, inputs):
            return self.deep(inputs[0]), self.head(inputs[1] / 255)

    model, vectors = Both(), tf.ones((1, 2))
    model((vectors, tf.cast(PIXELS, tf.float32)))
    assert takes_raw_bytes(model, (vectors, tf.constant(PIXELS)))


@pytest.mark.parametrize(("asked", "value"), [("auto", 51), (255, 51), (1, np.float32(0.2))])
def test_the_key_overrules_the_model(asked, value):
    info = DataInfo(input_shape=PIXELS.shape[1:], input_dtype="float32")
    data = Data(train=in_memory((PIXELS, np.zeros(1), None), ""), validation=None, info=info)
    data = with_pixel_range(data, starting_with(layers.Rescaling(1 / 255)), asked)
    assert (data.to_model_input(tf.constant(PIXELS)).numpy() == value).all()
    assert data.info.pixel_range == (1 if asked == 1 else 255)


def test_images_that_are_already_scaled_are_not_scaled_again():
    scaled = {"intensity": {"span": 4095}}
    info = DataInfo(input_shape=PIXELS.shape[1:], input_dtype="float32", preprocessing=scaled)
    data = Data(train=in_memory((PIXELS / 255, np.zeros(1), None), ""), validation=None, info=info)
    own = starting_with(layers.Rescaling(1 / 255))
    with pytest.raises(UserError, match=r"Rescaling\(255\)"):
        with_pixel_range(data, own, "auto")
    assert with_pixel_range(data, starting_with(lambda x: own(x * 255)), "auto") is data

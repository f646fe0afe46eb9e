"""Callbacks, layers and losses that tests name in a config."""

import functools
import os
from pathlib import Path

import keras
import tensorflow as tf


def halve_the_rate_each_epoch():
    return keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)


def scaled(epoch, rate, factor):
    return rate * factor


def announce_pid():
    Path("pid.tmp").write_text(str(os.getpid()))
    Path("pid.tmp").replace("pid")
    return keras.callbacks.Callback()


class Diary(keras.callbacks.Callback):
    entries = []  # noqa: RUF012

    def __init__(self, stop_after=None):
        super().__init__()
        self.stop_after = stop_after
        self.entries.clear()

    def on_train_batch_end(self, batch, logs=None):
        self.entries.append(("batch", batch, sorted(logs)))
        if int(self.model.optimizer.iterations.numpy()) == self.stop_after:
            self.model.stop_training = True

    def on_test_end(self, logs=None):
        self.entries.append(("test", sorted(logs)))

    def on_epoch_end(self, epoch, logs=None):
        self.entries.append(("epoch", epoch, sorted(logs)))

    def on_train_end(self, logs=None):
        self.entries.append((type(self.model).__name__, type(self.model.optimizer).__name__))


class Uploader(keras.callbacks.Callback):
    weights = []  # noqa: RUF012

    def __init__(self, path):
        super().__init__()
        self.path = path

    def on_train_end(self, logs=None):
        self.weights.append(keras.saving.load_model(self.path).get_weights()[0].item())


@keras.saving.register_keras_serializable("tests")
class Centre(keras.layers.Layer):
    def call(self, inputs):
        return inputs - 0.1 * keras.ops.mean(inputs, axis=0)


def _model(*middle):
    dense = keras.layers.Dense
    return keras.Sequential(
        [keras.Input((28, 28, 1)), keras.layers.Flatten(), dense(8), *middle, dense(10)]
    )


def centring_model():
    return _model(keras.Sequential([keras.layers.Dropout(0.1), Centre(name="centre")]))


def model_with_a_bias_before_batch_norm():
    return _model(keras.layers.BatchNormalization(name="norm"))


def hardest_counts_double(targets, logits):
    each = keras.losses.sparse_categorical_crossentropy(targets, logits, from_logits=True)
    return each + keras.ops.max(each)


class Hog(keras.callbacks.Callback):
    """Takes memory away in mid-run, as another process on the GPU might."""

    def __init__(self, megabytes, after_batch):
        super().__init__()
        self.megabytes, self.after_batch = megabytes, after_batch

    def on_train_batch_begin(self, batch, logs=None):
        if batch > self.after_batch and not hasattr(self, "held"):
            self.held = keras.ops.ones(self.megabytes * 250_000)


class NoticesFastLayers(keras.layers.Layer):
    """Stands for a layer that gacli's faster products would get wrong."""

    def call(self, inputs):
        return inputs * (2.0 if isinstance(tf.matmul, functools.partial) else 1.0)


def model_that_notices_fast_layers(input_shape, classes):
    head = [keras.layers.Dense(classes), NoticesFastLayers()]
    return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), *head])


def model_that_magnifies_rounding(input_shape, classes):
    """Each block multiplies a small difference in its inputs many times over."""
    layers = [keras.Input(input_shape), keras.layers.Flatten()]
    for _ in range(4):
        norm = keras.layers.BatchNormalization(gamma_initializer=keras.initializers.Constant(20))
        layers += [keras.layers.Dense(16, use_bias=False), norm, keras.layers.Activation("tanh")]
    return keras.Sequential([*layers, keras.layers.Dense(classes)])

"""What a user might keep in the working folder."""

import json
from pathlib import Path

import keras
import numpy as np
from keras import layers


def sequential(output_shape, width=5):
    return keras.Sequential(
        [
            layers.Dense(width, activation="tanh", name="body"),
            layers.Lambda(lambda x: 2 * x),
            layers.Dense(output_shape[-1], activation="softmax"),
        ]
    )


class Subclassed(keras.Model):
    def __init__(self, classes, regularizer=None, **options):
        super().__init__(**options)
        self.classes = classes
        self.body = layers.Dense(5, kernel_regularizer=regularizer, activity_regularizer="l1")
        self.head = layers.Dense(classes)

    def call(self, x):
        return self.head(self.body(x))

    def get_config(self):
        return {"classes": self.classes}


class OwnStep(Subclassed):
    def train_step(self, data):
        return super().train_step(data)


class OwnLoss(Subclassed):
    def compute_loss(self, *arguments, **options):
        return 2 * super().compute_loss(*arguments, **options)


class WithoutOptions(keras.Model):
    def __init__(self, classes=3):
        super().__init__()
        self.head = layers.Dense(classes)

    def call(self, x):
        return self.head(x)


class Unsavable(keras.Model):
    def __init__(self, body):
        super().__init__()
        self.head = layers.Dense(3)

    def call(self, x):
        return self.head(x)


class Doubled(layers.Layer):
    def call(self, x):
        return 2 * x


def broken(input_shape):
    return input_shape[7]


class WriteLogs(keras.callbacks.Callback):
    def __init__(self, path):
        super().__init__()
        self.path = Path(path)

    def on_epoch_end(self, epoch, logs=None):
        self.path.write_text(json.dumps({name: float(value) for name, value in logs.items()}))


def sums_that_mislead():
    ones = np.ones((3, 1), "float32")
    x = {"left": ones, "right": ones}
    return {"train": (x, ones), "validation": (x, 0.4 * ones)}


def two_inputs():
    inputs = {name: keras.Input((1,), name=name) for name in ("left", "right")}
    joined = layers.Concatenate()(list(inputs.values()))
    return keras.Model(inputs, layers.Dense(1, use_bias=False, kernel_initializer="zeros")(joined))


def compiled(output_shape, loss):
    model = sequential(output_shape)
    model.compile("adam", loss)
    return model

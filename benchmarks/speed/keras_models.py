"""gacli's three models in stock layers that Keras 2 and Keras 3 both have."""

import keras
from keras import layers

from benchmarks.speed.workloads import CLASSES, HEADS, LAYERS, TOKENS, WIDTH, WORDS


def mlp():
    images = keras.Input((28, 28, 1))
    x = layers.Dense(128, activation="relu")(layers.Flatten()(images))
    return keras.Model(images, layers.Dense(CLASSES)(x))


def cnn():
    images = keras.Input((28, 28, 1))
    x = layers.MaxPooling2D()(layers.Conv2D(32, 3, activation="relu")(images))
    return keras.Model(images, layers.Dense(CLASSES)(layers.Flatten()(x)))


class AddPositions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(name="table", shape=shape[1:], initializer="uniform")

    def call(self, x):
        return x + self.table


def transformer():
    tokens = keras.Input((TOKENS,), dtype="int32")
    x = AddPositions()(layers.Embedding(WORDS, WIDTH)(tokens))
    for _ in range(LAYERS):
        normalized = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(HEADS, WIDTH // HEADS, use_bias=False)
        x += attention(normalized, normalized, use_causal_mask=True)
        hidden = layers.Dense(4 * WIDTH, activation="gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(WIDTH)(hidden)
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
    return keras.Model(tokens, layers.Dense(CLASSES)(x))


MODELS = {"mlp": mlp, "cnn": cnn, "transformer": transformer}

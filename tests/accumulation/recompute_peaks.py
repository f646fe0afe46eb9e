"""Prints a pass's peak memory, with recomputation ÷ without. It needs the BFC allocator."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.patches.recompute import Recompute
from gacli.layout.traced import required_blocks
from tests.accumulation.test_recompute import traced


def peak(forward, data, jit):
    @tf.function(autograph=False, jit_compile=jit)
    def gradients(x, y, step):
        with tf.GradientTape() as tape:
            batch = MicroBatch(x, y, None, step, tf.range(y.shape[0]))
            loss = forward(batch, training=True).terms[0].total
        return tape.gradient(loss, forward.weights)

    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    gradients(*data, tf.constant(3, tf.int64))
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


def ratio(model, data, jit):
    forward, trace = traced(model, data := tuple(map(tf.constant, data)))
    whole = peak(forward, data, jit)
    forward = forward.with_layout(Recompute(model, required_blocks(model, trace)))
    return peak(forward, data, jit) / whole


if __name__ == "__main__":
    x = inputs = keras.Input((4,))
    for _ in range(8):
        x += layers.Dense(4)(layers.Dropout(0.1)(layers.Dense(256, "tanh")(x)))
    data = np.ones((4096, 4), "float32"), np.zeros(4096, "int32")
    print(*(ratio(keras.Model(inputs, x), data, jit) for jit in (False, True)))

"""One timed run of `fit`: plain Keras 3, or GradientAccumulator on TensorFlow 2.12.

Takes the arguments of `main` as JSON, and prints its result as JSON.
"""

import json
import math
import sys
import time

import keras
import numpy as np
import tensorflow as tf

from benchmarks.speed.keras_models import MODELS
from benchmarks.speed.workloads import ACCUM_STEPS, BATCH, WORKLOADS


def main(workload, data, seconds, wrapper=None, accum_steps=ACCUM_STEPS, tune=False, **options):
    strategy = two_cpu_replicas() if wrapper == "optimizer" else tf.distribute.get_strategy()
    batch = BATCH // accum_steps
    dataset = shuffled_batches(np.load(data), batch)

    def measure(**options):
        with strategy.scope():
            model = compiled(MODELS[workload](), wrapper, accum_steps, options)
        call = max(options.get("steps_per_execution", 1), accum_steps)
        batches_per_second, compile_seconds = time_fit(model, dataset, call, seconds)
        return {
            "examples_per_second": batches_per_second * batch,
            "compile_seconds": compile_seconds,
            "device": "gpu" if "GPU" in tf.identity(model.weights[0]).device else "cpu",
            "options": options,
        }

    if tune:
        return best_of(measure, [accum_steps * n for n in WORKLOADS[workload].steps_per_call])
    return measure(**options)


def two_cpu_replicas():
    tf.config.set_visible_devices([], "GPU")
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def shuffled_batches(arrays, batch):
    """Endless epochs, each in a new order. Whole batches are gathered from memory."""
    with tf.device("CPU:0"):
        inputs, labels = tf.constant(arrays["x_train"]), tf.constant(arrays["y_train"])

    def epoch(_):
        order = tf.random.shuffle(tf.range(len(labels)))
        return tf.data.Dataset.from_tensor_slices(tf.reshape(order, (-1, batch)))

    def fetch(indices):
        x = tf.gather(inputs, indices)
        x = tf.cast(x, tf.float32) * (1 / 255) if x.dtype == tf.uint8 else x
        return x, tf.gather(labels, indices)

    return tf.data.Dataset.range(1).repeat().flat_map(epoch).map(fetch).prefetch(64)


def compiled(model, wrapper, accum_steps, options):
    if wrapper is None:
        steps = accum_steps if accum_steps > 1 else None
        optimizer = keras.optimizers.Adam(gradient_accumulation_steps=steps)
    else:
        from gradient_accumulator import GradientAccumulateModel, GradientAccumulateOptimizer

        # The optimizer wrapper takes only the legacy class, whose fused update is also the faster.
        optimizer = tf.keras.optimizers.legacy.Adam()
        if wrapper == "model":
            model = GradientAccumulateModel(accum_steps, inputs=model.input, outputs=model.output)
        else:
            optimizer = GradientAccumulateOptimizer(optimizer, accum_steps)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, metrics=["accuracy"], **options)
    return model


def time_fit(model, dataset, call, seconds):
    """Batches per second once warm, and the seconds that compiling took."""

    def fit(calls):
        # Timing the epoch leaves out what `fit` does once before it.
        marks = []
        clock = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: marks.append(time.perf_counter()),
            on_epoch_end=lambda *_: marks.append(time.perf_counter()),
        )
        model.fit(dataset, steps_per_epoch=calls * call, callbacks=[clock], verbose=0)
        return marks[1] - marks[0]

    start = time.perf_counter()
    fit(1)
    cold = time.perf_counter() - start
    calls, elapsed = 1, fit(1)
    compile_seconds = cold - elapsed
    while elapsed < 0.7 * seconds:
        calls = math.ceil(calls * min(seconds / elapsed, 30))
        elapsed = fit(calls)
    return calls * call / elapsed, compile_seconds


def best_of(measure, steps_per_execution):
    """XLA or not, then the steps per call: the two hardly interact."""

    def fastest(trials):
        return max(trials, key=lambda trial: trial["examples_per_second"])

    likeliest, *others = steps_per_execution
    best = fastest(measure(jit_compile=jit, steps_per_execution=likeliest) for jit in (False, True))
    jit = best["options"]["jit_compile"]
    return fastest([best, *(measure(jit_compile=jit, steps_per_execution=n) for n in [*others, 1])])


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))

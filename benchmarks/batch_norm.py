"""Batch norm over the whole batch, beside `batch_norm.mode=keep` on the same split.

python -m benchmarks.batch_norm [drift throughput start memory]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import psutil
import tensorflow as tf
from keras import layers

from benchmarks.costs import MB, NO_VALIDATION, train
from benchmarks.layers import warm
from gacli.launch.job import Job, run_job
from gacli.runs.events import Progress
from gacli.runs.folder import RunFolder
from tests.harness import Recipe, configure, cross_entropy, drift

ROUNDS, SIDE, RATE = 7, 96, 0.01
SPLIT = "global_batch_size=32", "micro_batch_size=4"
MODES = {
    "keep": ("batch_norm.mode=keep",),
    "in memory": ("activation_store=device",),
    "on disk": ("activation_store=disk",),
    "some cuts": ("activation_store=device", "recompute=true"),
}
NETS = {"ResNet50": list(MODES), "MobileNetV2": ["keep", "in memory"]}


def application(input_shape, classes, name):
    make = getattr(keras.applications, name)
    return make(weights=None, input_shape=input_shape, classes=classes, classifier_activation=None)


def shallow_net(input_shape, classes):
    stack = [keras.Input(input_shape)]
    for filters in (8, 16, 32):
        convolution = layers.Conv2D(filters, 3, 2, use_bias=False)
        stack += [convolution, layers.BatchNormalization(), layers.Activation("silu")]
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(classes)])


def noise(examples, side):
    images = np.random.default_rng(0).random((examples, side, side, 3), "float32")
    return images, np.arange(examples) % 10


def on_noise(folder, name):
    path = Path(folder, "images.npz")
    if not path.exists():
        images, labels = noise(256, SIDE)
        np.savez(path, x_train=(255 * images).astype("uint8"), y_train=labels)
    model = "model._target_=benchmarks.batch_norm.application", f"+model.name={name}"
    return *model, "dataset=arrays", f"dataset.path={path}", NO_VALIDATION, "optimizer=sgd"


def in_keras(recipe, batch, orders, **options):
    """The weights after one epoch of plain Keras, for each order of the examples."""
    model = keras.saving.load_model(recipe.path / "model.keras")
    model.compile(keras.optimizers.SGD(RATE, **options), cross_entropy())
    for order in orders:
        model.set_weights(recipe.start)
        model.fit(recipe.x[order], recipe.y[order], batch, shuffle=False, verbose=0)
        yield model.get_weights()


def on_workers(recipe):
    keys = "strategy=multi_worker", "strategy.workers=2", "micro_batch_size=1"
    folder = RunFolder(recipe.path / "workers")
    outcome = run_job(Job(configure([*recipe.overrides, *keys]), folder))
    if outcome.status != "finished":
        sys.exit(outcome.cause)
    return keras.saving.load_model(folder.model).get_weights()


def print_drift(folder):
    """Within a few steps, rounding takes a deep net anywhere, so that one gets a single step."""
    keras.utils.set_random_seed(0)
    batch, shape = 16, (64, 64, 3)
    cases = {
        "3 convolutions, 8 steps": (shallow_net(shape, 10), 8),
        "ResNet-50, 1 step": (application(shape, 10, "ResNet50"), 1),
    }
    columns = "micro-batches of 1|2 replicas|2 workers|Keras, reordered|`keep`|Keras, accumulating"
    print(f"| Net | {columns.replace('|', ' | ')} |\n|---{'|---' * 6}|")
    for name, (model, steps) in cases.items():
        keys = "optimizer=sgd", f"optimizer.learning_rate={RATE}", f"global_batch_size={batch}"
        recipe = Recipe(folder, model, *noise(batch * steps, 64), *keys, "epochs=1")
        stored = np.arange(batch * steps)
        shuffles = [np.random.default_rng(seed) for seed in range(3)]
        others = [one.permuted(stored.reshape(steps, batch), axis=1).ravel() for one in shuffles]
        whole, *reordered = in_keras(recipe, batch, [stored, *others])
        cells = [
            [recipe.train("micro_batch_size=1").weights],
            [recipe.train("micro_batch_size=1", replicas=2).weights],
            [on_workers(recipe)],
            reordered,
            [recipe.train("micro_batch_size=1", "batch_norm.mode=keep").weights],
            list(in_keras(recipe, 1, [stored], gradient_accumulation_steps=batch)),
        ]
        drifts = (statistics.median(drift(w, whole, recipe.start) for w in one) for one in cells)
        print(f"| {name} | {' | '.join(f'{one:.1e}' for one in drifts)} |", flush=True)


def print_throughput(folder):
    def seconds(runner):
        start = time.perf_counter()
        runner.run(range(1))
        return time.perf_counter() - start

    print("| Net | Store | Examples/s | ÷ `keep` | Range |\n|---|---|---|---|---|")
    for name, modes in NETS.items():
        runners = [warm(*on_noise(folder, name), *SPLIT, *MODES[one], steps=2) for one in modes]
        # The first round is left out, since its times are up to seven times those of the others.
        rounds = np.array([list(map(seconds, runners)) for _ in range(1 + ROUNDS)])[1:]
        for mode, own in zip(modes, rounds.T, strict=True):
            ratios = rounds[:, 0] / own
            figures = f"{32 / np.median(own):.1f} | {np.median(ratios):.2f}"
            print(f"| {name} | {mode} | {figures} | {min(ratios):.2f}–{max(ratios):.2f} |")


def first_step(*keys):
    """The seconds from a job's start to the end of its first step, and its resident peak then."""
    found, start = [], time.perf_counter()

    def measure(event):
        if isinstance(event, Progress):
            job = max(psutil.Process().children(recursive=True), key=lambda one: one.create_time())
            status = Path(f"/proc/{job.pid}/status").read_text()
            peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
            found.append((time.perf_counter() - start, peak))

    train(*keys, "max_steps=1", on_event=measure)
    return found[0]


def print_start(folder):
    first_step("model=mlp")  # The jobs fork from a server, whose start this leaves out.
    for name in NETS:
        keep, batch = (
            first_step(*on_noise(folder, name), *SPLIT, *MODES[one])[0]
            for one in ("keep", "in memory")
        )
        print(f"{name}: first step after {batch:.1f} s, `keep` {keep:.1f} s; {batch / keep:.2f} ×")


def print_memory(folder):
    keys = *on_noise(folder, "ResNet50"), "micro_batch_size=4", *MODES["on disk"]
    small, large = (first_step(*keys, f"global_batch_size={size}")[1] / MB for size in (32, 256))
    print(f"Resident: {small:.0f} MB at a batch of 32, {large:.0f} at 256; {large / small:.2f} ×")


if __name__ == "__main__":
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    parts = {
        "drift": print_drift,
        "throughput": print_throughput,
        "start": print_start,
        "memory": print_memory,
    }
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or parts:
            parts[part](scratch)

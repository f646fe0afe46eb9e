"""A tiny recipe with dropout and ghost batch norm, and the means to compare its weights."""

import io
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np

EXAMPLES, BATCH, STEPS = 53, 14, 12
_random = np.random.default_rng(0)
KERNELS = [_random.normal(0, 0.5, shape).astype("float32") for shape in ((5, 8), (8, 3))]
X = _random.normal(size=(EXAMPLES, 5)).astype("float32")
Y = _random.integers(0, 3, EXAMPLES)
# After `overrides`: a model that needs 4 MB for each example.
WIDE = ["model._target_=tests.launch.model.build_wide", "batch_norm.mode=keep", "epochs=1"]


def write_data(path, examples=EXAMPLES):
    np.savez(path, x_train=X[:examples], y_train=Y[:examples], x_test=X[:11], y_test=Y[:11])
    return path


def overrides(data):
    """Three epochs of four steps, of which the last is short."""
    return [
        "dataset=arrays",
        f"dataset.path={data}",
        "model._target_=tests.launch.model.build",
        "callbacks=[{_target_:tests.launch.model.Mishap}]",
        "optimizer=sgd",
        "optimizer.learning_rate=0.1",
        "optimizer.momentum=0.9",
        f"global_batch_size={BATCH}",
        "batch_norm.mode=ghost",
        "batch_norm.group_size=3",
        "epochs=3",
        "jit=false",
        "checkpoint.every_steps=2",
    ]


def weights(folder):
    """Every weight and moving statistic of `model.keras`, read without TensorFlow."""
    with zipfile.ZipFile(Path(folder, "model.keras")) as archive:
        stored = h5py.File(io.BytesIO(archive.read("model.weights.h5")))
    layers = stored["layers"]
    names = ("dense", "dense_1", "batch_normalization")
    return np.concatenate([v[()].ravel() for n in names for v in layers[n]["vars"].values()])


def drift(folder, reference):
    ones, zeros = np.ones(8), np.zeros(8)
    start = np.concatenate([*(k.ravel() for k in KERNELS), ones, zeros, zeros, ones])
    expected = weights(reference)
    return np.linalg.norm(weights(folder) - expected) / np.linalg.norm(expected - start)


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def records(folder):
    return map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())


def logged_steps(folder):
    return [record["step"] for record in records(folder)]


def epoch_accuracies(folder):
    return [record["accuracy"] for record in records(folder) if "accuracy" in record]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def mishap(action, *, step, worker=0, once=None):
    """The value of `MISHAP`. It is no part of the config, so every run here has one recipe.

    With `once`, the action first writes the process's id to that file, and only if it is new.
    """
    return json.dumps(
        {"action": action, "step": step, "worker": worker, "once": once and str(once)}
    )

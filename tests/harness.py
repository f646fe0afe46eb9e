"""Runs gacli's real trainer in this process, and plain Keras beside it."""

import functools
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from omegaconf import OmegaConf
from tensorflow.python.framework.config import disable_op_determinism

from gacli.config.schema import Config
from gacli.runs.events import Notice
from gacli.runs.folder import RunFolder
from gacli.strategies.context import DistributedContext
from gacli.training.checkpoints import Checkpoints
from gacli.training.trainer import Trainer

LIMIT = 1e-4
CONF = Path(__file__).parents[1] / "conf"


def drift(weights, reference, start):
    def distance(ones, others):
        pairs = zip(ones, others, strict=True)
        return np.sqrt(sum(np.sum(np.square(np.float64(a) - b)) for a, b in pairs))

    return float(distance(weights, reference) / distance(reference, start))


@functools.cache
def strategy_of(replicas):
    if replicas == 1:
        return tf.distribute.OneDeviceStrategy("CPU:0")
    # Collectives allow one group size in a process. The other way is the one that NCCL takes.
    reduction = None if replicas == 2 else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"CPU:{n}" for n in range(replicas)], reduction)


def configure(overrides):
    """What Hydra would compose, in a fiftieth of the time. Later overrides win."""
    values = dict(line.split("=", 1) for line in ["optimizer=adam", *overrides])
    groups = {
        key: values.pop(key)
        for key in list(values)
        if (CONF / key).is_dir() and "{" not in values[key]
    }
    options = {key: OmegaConf.load(CONF / key / f"{name}.yaml") for key, name in groups.items()}
    keys = OmegaConf.from_dotlist([f"{key}={value}" for key, value in values.items()])
    return Config.model_validate(OmegaConf.to_container(OmegaConf.merge(options, keys)))


@dataclass
class Listener:
    """The trainer's channel. It asks for a stop once `stop_at` steps are done."""

    stop_at: int | None = None
    events: list = field(default_factory=list)

    def send(self, event):
        self.events.append(event)

    def stop_requested(self):
        steps = [getattr(event, "step", 0) for event in self.events]
        return self.stop_at is not None and max(steps) >= self.stop_at

    def should_prune(self, scored):
        return False

    def set_segfault_error(self, error):
        pass


@dataclass
class Run:
    folder: RunFolder
    events: list

    @property
    def model(self):
        return keras.saving.load_model(self.folder.model)

    @property
    def weights(self):
        return self.model.get_weights()

    @property
    def result(self):
        return self.folder.read_result()

    @property
    def records(self):
        return list(self.folder.read_metrics())

    @property
    def notices(self):
        return "\n".join(event.text for event in self.events if isinstance(event, Notice))


class Recipe:
    """A model file and an .npz, which `train` trains in any layout."""

    def __init__(self, path, model, x, y, *overrides, **arrays):
        self.path = Path(tempfile.mkdtemp(dir=path))
        self.x, self.y, self.sample_weight = x, y, arrays.get("w_train")
        self.start = model.get_weights()
        model.save(self.path / "model.keras")
        np.savez(self.path / "data.npz", x_train=x, y_train=y, **arrays)
        self.overrides = [
            *("model=file", f"model.path={self.path / 'model.keras'}"),
            *("dataset=arrays", f"dataset.path={self.path / 'data.npz'}"),
            *("dataset.shuffle=false", "jit=false", *overrides),
        ]

    def train(self, *overrides, replicas=1, folder=None, stop_at=None, accelerator="cpu"):
        config = configure([*self.overrides, *overrides])
        folder = folder or RunFolder(Path(tempfile.mkdtemp(dir=self.path)))
        devices = tuple(f"CPU:{place}" for place in range(replicas))
        dist = DistributedContext(
            strategy=strategy_of(replicas), accelerator=accelerator, devices=devices
        )
        channel = Listener(stop_at)
        try:
            Trainer(config, dist, folder, channel).run()
        finally:
            keras.config.set_dtype_policy("float32")
            disable_op_determinism()
        return Run(folder, channel.events)

    def plain_keras(self, optimizer, loss, batch_size, steps):
        model = keras.saving.load_model(self.path / "model.keras")
        data = self.x, self.y, self.sample_weight
        return plain_keras(model, optimizer, loss, data, batch_size, steps)


def plain_keras(model, optimizer, loss, data, batch_size, steps, **compile_options):
    """Whole batches in their stored order, with no gacli code. Returns the weights and losses."""
    apply = optimizer.apply

    def apply_dense(gradients, variables):
        # Keras's optimizers do not sum the repeated rows of a sparse gradient.
        return apply([g if g is None else tf.convert_to_tensor(g) for g in gradients], variables)

    optimizer.apply = apply_dense
    model.compile(optimizer, loss, run_eagerly=True, **compile_options)
    starts = range(0, len(keras.tree.flatten(data)[0]), batch_size)
    losses = []
    for step in range(steps):
        rows = slice(starts[step % len(starts)], starts[step % len(starts)] + batch_size)
        batch = keras.tree.map_structure(lambda a, rows=rows: a if a is None else a[rows], data)
        losses.append(model.train_on_batch(*batch, return_dict=True)["loss"])
    optimizer.finalize_variable_values(model.trainable_weights)
    return model.get_weights(), losses


def as_first_release(folder):
    """Rewrite the newest checkpoint with only the fields that the first release had."""
    checkpoints = Checkpoints(folder.checkpoints, keep=3)
    arrays = checkpoints.read_newest(print)
    later = ("format_version", "recipe", "code", "records", "loss_scope", "initial_metrics")
    later += ("predates_exact_layers",)
    fields = json.loads(arrays["position"].tobytes())
    old = {key: value for key, value in fields.items() if key not in later}
    arrays["position"] = np.frombuffer(json.dumps(old).encode(), np.uint8)
    checkpoints.write(old["step"], arrays)


def untimed(records):
    return [{k: v for k, v in one.items() if k != "examples_per_second"} for one in records]


def assert_same_run(run, whole):
    assert [w.tobytes() for w in run.weights] == [w.tobytes() for w in whole.weights]
    assert untimed(run.records) == untimed(whole.records)
    for key in ("status", "steps", "examples", "metrics", "best_step", "best_score"):
        assert run.result[key] == whole.result[key]


def cross_entropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)


def seeded(*layers, seed=0):
    """A sequential model whose weights, and not only whose seeds, are the same every time."""
    model = keras.Sequential(layers)
    generator = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        if "kernel" in weight.name or "embeddings" in weight.name:
            weight.assign(generator.normal(0, 0.3, weight.shape))
    return model


def mlp(*middle, **dense_options):
    dense = keras.layers.Dense
    return seeded(keras.Input((6,)), dense(8, "tanh", **dense_options), *middle, dense(3))


def vectors(count=53, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(count, 6)).astype("float32"), generator.integers(0, 3, count)


def tokens(count=53, length=7, vocabulary=11, seed=0):
    """Sequences of any length from 1 up, padded with 0, with -1 for the padding's targets."""
    generator = np.random.default_rng(seed)
    real = np.arange(length) < generator.integers(1, length + 1, (count, 1))
    x, y = generator.integers(1, vocabulary, (2, count, length))
    return np.where(real, x, 0).astype("int32"), np.where(real, y, -1).astype("int32")

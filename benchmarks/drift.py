"""Drift from the whole-batch run, for Keras's built-in accumulation and for gacli.

    python -m benchmarks.drift [means] [batch] [savings]

Fashion-MNIST, batch 128 as 4 × 32 (as 2 × 2 × 32 on two replicas), 8 steps.
"""

import contextlib
import io
import pkgutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import gacli.data
from gacli.assembly.build import assemble
from gacli.config.compose import compose
from gacli.data.targets import ClassLabels
from gacli.launch.job import Job, run_job
from gacli.runs.folder import RunFolder
from tests.harness import Recipe, configure, cross_entropy, drift, strategy_of, tokens
from tests.trimming.texts import Texts

BATCH, SPLIT, STEPS = 128, 4, 8


@dataclass
class Case:
    optimizer: str = "sgd"
    options: dict = field(default_factory=dict)
    examples: int = BATCH * STEPS
    middle: type | None = None
    linear: bool = False
    text: bool = False

    def make_optimizer(self, **extra):
        options = {"learning_rate": self.rate} | self.options | extra
        if self.linear:
            options["learning_rate"] = keras.optimizers.schedules.PolynomialDecay(
                self.rate, STEPS, 0.0
            )
        return keras.optimizers.get({"class_name": self.optimizer, "config": options})

    @property
    def rate(self):
        return 0.001 if self.optimizer == "adam" else 0.05

    def recipe(self, scratch, images, labels):
        keras.utils.set_random_seed(0)
        if self.text:
            x, y = tokens(self.examples, length=32, vocabulary=50)
            stack = [keras.Input((32,), dtype="int32"), layers.Embedding(50, 32), layers.Dense(50)]
        else:
            x, y = images[: self.examples], labels[: self.examples]
            middle = [self.middle()] if self.middle else []
            stack = [
                keras.Input(x.shape[1:]),
                layers.Flatten(),
                layers.Dense(128, "relu"),
                *middle,
                layers.Dense(10),
            ]
        keys = [
            f"optimizer.{key}={value}"
            for key, value in ({"learning_rate": self.rate} | self.options).items()
        ]
        keys += [f"optimizer={self.optimizer}", f"global_batch_size={BATCH}", f"max_steps={STEPS}"]
        keys += [
            "batch_norm.mode=ghost",
            "jit=auto",
            f"schedule={'linear' if self.linear else 'constant'}",
        ]
        return Recipe(scratch, keras.Sequential(stack), x, y, *keys)


CASES = {
    "SGD": Case(),
    "momentum": Case(options={"momentum": 0.9}),
    "Adam": Case("adam"),
    "learning-rate schedule": Case(linear=True),
    "global-norm clipping": Case(options={"global_clipnorm": 0.5}),
    "weight EMA": Case(options={"use_ema": True, "ema_momentum": 0.9}),
    "short last micro-batch": Case(examples=3 * BATCH + 101),
    "short last window": Case(examples=3 * BATCH + 64),
    "masked tokens": Case(text=True),
    "dropout": Case(middle=lambda: layers.Dropout(0.2, seed=1)),
    "batch norm": Case(middle=layers.BatchNormalization),
}


def built_in(case, recipe, replicas, loss):
    """Keras's `gradient_accumulation_steps`, or None if it crashes."""
    split = SPLIT // replicas
    with strategy_of(replicas).scope() if replicas > 1 else contextlib.nullcontext():
        model = keras.saving.load_model(recipe.path / "model.keras")
        model.compile(case.make_optimizer(gradient_accumulation_steps=split), loss)
    epochs = STEPS // -(-case.examples // BATCH)
    try:
        model.fit(recipe.x, recipe.y, BATCH // split, epochs, verbose=0, shuffle=False)
    except (RuntimeError, ValueError, tf.errors.OpError):
        return None
    return model.get_weights()


def root_mean_squared_error(y_true, y_pred):
    return keras.ops.sqrt(keras.ops.mean(keras.ops.square(y_true - y_pred)))


class RecallFirst(keras.losses.Tversky):
    """At its defaults, Tversky's loss is Dice's."""

    def __init__(self):
        super().__init__(alpha=0.3, beta=0.7)


@dataclass
class BatchCase:
    """A loss over the whole batch, on the MLP. `target` is for `task.loss`."""

    target: str
    head: Callable[[], list] = lambda: [layers.Dense(10, "sigmoid")]
    targets: Callable = lambda labels: np.eye(10, dtype="float32")[labels]
    rate: float = 0.5
    examples: int = BATCH * STEPS

    def make_loss(self):
        found = pkgutil.resolve_name(self.target)
        return found() if isinstance(found, type) else found

    def make_optimizer(self, **extra):
        return keras.optimizers.SGD(self.rate, **extra)

    @property
    def training_keys(self):
        keys = ["jit=auto", "optimizer=sgd", f"optimizer.learning_rate={self.rate}"]
        keys += [f"global_batch_size={BATCH}", f"max_steps={STEPS}"]
        return [*keys, "dataset.validation_fraction=0"]

    def recipe(self, scratch, images, labels):
        keras.utils.set_random_seed(0)
        stack = [keras.Input(images.shape[1:]), layers.Flatten(), layers.Dense(128, "relu")]
        keys = [f"task.loss._target_={self.target}", "task=regression", *self.training_keys]
        model = keras.Sequential([*stack, *self.head()])
        return Recipe(scratch, model, images, self.targets(labels), *keys)

    def whole_batch(self, recipe):
        """A gradient tape, which trains the loss's own weights too, as Keras's `fit` does not."""
        model, loss = keras.saving.load_model(recipe.path / "model.keras"), self.make_loss()
        own = [one for one in vars(loss).values() if isinstance(one, keras.Variable)]
        weights = model.trainable_weights + [one for one in own if one.trainable]
        optimizer = self.make_optimizer()
        for x, y in zip(np.split(recipe.x, STEPS), np.split(recipe.y, STEPS), strict=True):
            with tf.GradientTape() as tape:
                value = loss(y, model(x))
            optimizer.apply(tape.gradient(value, weights), weights)
        return model.get_weights()


class WholeMatrixInfoNCE(keras.losses.Loss):
    def __init__(self, learn_scale):
        super().__init__()
        self.log_scale = keras.Variable(np.log(np.float32(20)), trainable=learn_scale)

    def call(self, y_true, y_pred):
        anchors, positives = tf.unstack(tf.math.l2_normalize(y_pred, axis=-1), axis=1)
        logits = tf.exp(self.log_scale) * tf.matmul(anchors, positives, transpose_b=True)
        return -tf.linalg.diag_part(tf.nn.log_softmax(logits))


@dataclass
class ContrastiveCase(BatchCase):
    """`task=embedding`, where the top half of each image picks its bottom half."""

    target: str = ""
    rate: float = 0.02
    learn_scale: bool = False

    def make_loss(self):
        return WholeMatrixInfoNCE(self.learn_scale)

    def recipe(self, scratch, images, labels):
        keras.utils.set_random_seed(0)
        stack = [layers.Reshape((2, -1)), layers.Dense(128, "relu"), layers.Dense(32)]
        model = keras.Sequential([keras.Input(images.shape[1:]), *stack])
        keys = ["task=embedding", f"task.learn_scale={self.learn_scale}"]
        return Recipe(scratch, model, images, np.arange(len(images)), *keys, *self.training_keys)


BATCH_CASES = {
    "`Circle`": BatchCase(
        "keras.losses.Circle",
        head=lambda: [layers.Dense(32), layers.UnitNormalization()],
        targets=lambda labels: labels.astype("float32"),
        rate=0.001,
    ),
    "`Dice`": BatchCase("keras.losses.Dice"),
    "`Tversky`": BatchCase("benchmarks.drift.RecallFirst"),
    "a scalar function (RMSE)": BatchCase("benchmarks.drift.root_mean_squared_error"),
    "contrastive": ContrastiveCase(),
    "contrastive, with a learned scale": ContrastiveCase(learn_scale=True),
}


def on_workers(recipe):
    """The weights from two worker processes on this host."""
    layout = ["strategy.workers=2", "strategy.accelerator=cpu", f"accum_steps={SPLIT // 2}"]
    folder = RunFolder(Path(tempfile.mkdtemp(dir=recipe.path)))
    outcome = run_job(Job(compose([*recipe.overrides, *layout]), folder))
    if outcome.status != "finished":
        sys.exit(outcome.cause)
    return keras.saving.load_model(folder.model).get_weights()


def mean_loss_cells(case, recipe):
    """Each column's weights, with their reference."""
    whole, _ = recipe.plain_keras(case.make_optimizer(), cross_entropy(), BATCH, STEPS)
    cells = [(built_in(case, recipe, replicas, cross_entropy()), whole) for replicas in (1, 2)]
    # gacli's masks and ghost groups are its own, so there it is its own reference.
    reference = recipe.train("jit=false").weights if case.middle else whole
    for wrapper in ("model", "optimizer"):
        for replicas in (1, 2):
            layout = f"accumulation={wrapper}", f"accum_steps={SPLIT // replicas}"
            cells.append((recipe.train(*layout, replicas=replicas).weights, reference))
    return cells


def batch_loss_cells(case, recipe):
    trained = [built_in(case, recipe, 1, case.make_loss())]
    trained += [recipe.train(f"accum_steps={SPLIT // n}", replicas=n).weights for n in (1, 2)]
    whole = case.whole_batch(recipe)
    return [(weights, whole) for weights in (*trained, on_workers(recipe))]


# Each one's keys, and its replicas.
SAVINGS = {
    "trimming": (["trim_padding=true", "micro_batch_tokens=450"], 1),
    "chunked logits": (["loss_chunk_tokens=7"], 1),
    "recomputation": (["recompute=true"], 1),
    "sharded optimizer": (["strategy.shard_optimizer=true"], 2),
}
SAVINGS["all four"] = ([key for keys, _ in SAVINGS.values() for key in keys], 2)


class ChatCase:
    """The built-in transformer on chats of uneven length, at a batch of 23."""

    def recipe(self, scratch, images, labels):
        recipe = Texts(scratch, "chat")
        recipe.overrides += ["model.layers=2", "model.width=32", f"max_steps={STEPS}"]
        recipe.overrides += ["optimizer=adam", "optimizer.learning_rate=0.001"]
        recipe.overrides += ["trim_padding=false", "loss_chunk_tokens=null", "recompute=false"]
        recipe.start = assemble(configure(recipe.overrides)).saved_model.get_weights()
        return recipe


def savings_cells(case, recipe):
    plain = recipe.train().weights
    return [(recipe.train(*keys, replicas=n).weights, plain) for keys, n in SAVINGS.values()]


TABLES = {
    "means": (
        CASES,
        [f"{who}, {replicas}" for who in ("Keras", "model", "optimizer") for replicas in (1, 2)],
        mean_loss_cells,
    ),
    "batch": (BATCH_CASES, ["Keras", "one device", "2 replicas", "2 workers"], batch_loss_cells),
    "savings": ({"chats, Adam, dropout": ChatCase()}, list(SAVINGS), savings_cells),
}


def print_table(cases, columns, cells_of, images, labels):
    print(f"| Case | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
            recipe = case.recipe(scratch, images, labels)
            cells = cells_of(case, recipe)
        drifts = [drift(*cell, recipe.start) if cell[0] else np.nan for cell in cells]
        texts = [
            "crash" if np.isnan(d) else f"{d:.0e}" if d < 0.005 else f"**{d:.2f}**" for d in drifts
        ]
        print(f"| {name} | {' | '.join(texts)} |", flush=True)


def main():
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    data = gacli.data.load(compose([]).dataset, task=ClassLabels("classification"), seed=0)
    images, labels, _ = data.train.fetch(tf.range(BATCH * STEPS, dtype=tf.int64))
    images, labels = data.to_model_input(images).numpy(), labels.numpy()

    for name in sys.argv[1:] or TABLES:
        print_table(*TABLES[name], images, labels)


if __name__ == "__main__":
    main()

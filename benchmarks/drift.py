"""Drift from the whole-batch run, for Keras's built-in accumulation and for gacli.

    python -m benchmarks.drift

Fashion-MNIST, batch 128 as 4 × 32 (as 2 × 2 × 32 on two replicas), 8 steps.
"""

import contextlib
import io
import tempfile
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import gacli.data
from gacli.config.compose import compose
from tests.harness import Recipe, cross_entropy, drift, strategy_of, tokens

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


def built_in(case, recipe, replicas):
    """Keras's `gradient_accumulation_steps`, or None if it crashes."""
    split = SPLIT // replicas
    with strategy_of(replicas).scope() if replicas > 1 else contextlib.nullcontext():
        model = keras.saving.load_model(recipe.path / "model.keras")
        model.compile(case.make_optimizer(gradient_accumulation_steps=split), cross_entropy())
    epochs = STEPS // -(-case.examples // BATCH)
    try:
        model.fit(recipe.x, recipe.y, BATCH // split, epochs, verbose=0, shuffle=False)
    except (RuntimeError, ValueError, tf.errors.OpError):
        return None
    return model.get_weights()


def main():
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    data = gacli.data.load(compose([]).dataset, task="classification", seed=0)
    images, labels, _ = data.train.fetch(tf.range(BATCH * STEPS, dtype=tf.int64))
    images, labels = data.to_model_input(images).numpy(), labels.numpy()

    columns = [
        f"{who}, {replicas}" for who in ("Keras", "model", "optimizer") for replicas in (1, 2)
    ]
    print(f"| Case | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
            recipe = case.recipe(scratch, images, labels)
            whole, _ = recipe.plain_keras(case.make_optimizer(), cross_entropy(), BATCH, STEPS)
            cells = [(built_in(case, recipe, replicas), whole) for replicas in (1, 2)]
            # gacli's masks and ghost groups are its own, so there it is its own reference.
            reference = recipe.train("jit=false").weights if case.middle else whole
            for wrapper in ("model", "optimizer"):
                for replicas in (1, 2):
                    layout = f"accumulation={wrapper}", f"accum_steps={SPLIT // replicas}"
                    cells.append((recipe.train(*layout, replicas=replicas).weights, reference))
        drifts = [drift(*cell, recipe.start) if cell[0] else np.nan for cell in cells]
        texts = [
            "crash" if np.isnan(d) else f"{d:.0e}" if d < 0.005 else f"**{d:.2f}**" for d in drifts
        ]
        print(f"| {name} | {' | '.join(texts)} |", flush=True)


if __name__ == "__main__":
    main()

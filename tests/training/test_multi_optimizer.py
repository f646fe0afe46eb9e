"""Keras's MultiOptimizer, against a closed form for a model of two weights."""

import keras
import numpy as np
import pytest

from gacli.errors import UserError
from tests.harness import Recipe, assert_same_run

STEPS = 6
KERNEL = "{_target_: keras.optimizers.SGD, learning_rate: 0.1, momentum: 0.5}"
BIAS = "{_target_: keras.optimizers.SGD, learning_rate: 0.05, use_ema: true, ema_momentum: 0.5}"
MAP = f"default_optimizer: {KERNEL}, optimizer_map: {{.*bias: {BIAS}}}"
BY_MAP = (
    "optimizer={_target_: keras.optimizers.MultiOptimizer, "
    f"optimizer_map: {{_target_: keras.optimizers.OptimizerMap, {MAP}}}}}"
)


def by_function():
    def choose(weight):
        if weight.name == "bias":
            return keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5)
        return keras.optimizers.SGD(0.1, momentum=0.5)

    return keras.optimizers.MultiOptimizer(choose)


BY_FUNCTION = f"optimizer={{_target_: {__name__}.by_function}}"


@pytest.fixture
def recipe(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    ones = np.ones((10, 1), "float32")
    twice = np.concatenate([ones, ones])
    keys = ("task=regression", "global_batch_size=5", f"max_steps={STEPS}", "accum_steps=2")
    return Recipe(tmp_path, model, ones, ones, *keys, x_test=twice, y_test=twice)


def expected():
    kernel = bias = velocity = average = 0
    for step in range(STEPS):
        gradient, factor = 2 * (kernel + bias - 1), 1 - step / STEPS
        velocity = 0.5 * velocity - 0.1 * factor * gradient
        kernel, bias = kernel + velocity, bias - 0.05 * factor * gradient
        average = (average + bias) / 2 if step else bias
    return [kernel, average]


@pytest.mark.slow
def test_each_optimizer_follows_the_schedule_and_resumes(recipe):
    keys = (BY_MAP, "schedule=linear", "checkpoint.every_steps=1")
    whole = recipe.train(*keys)
    assert [weight.item() for weight in whole.weights] == pytest.approx(expected())
    assert whole.result["metrics"]["val_mae"] == pytest.approx(abs(sum(expected()) - 1), abs=1e-6)
    assert_same_run(recipe.train(*keys, folder=recipe.train(*keys, stop_at=3).folder), whole)


def test_a_function_may_choose_the_optimizers_on_any_layout(recipe):
    run = recipe.train(BY_FUNCTION, "schedule=linear", "accumulation=optimizer", replicas=2)
    assert [weight.item() for weight in run.weights] == pytest.approx(expected())


DECAY = (
    "{_target_: keras.optimizers.schedules.CosineDecay, initial_learning_rate: 1, decay_steps: 9}"
)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([BY_MAP, "callbacks=[{_target_: keras.callbacks.ReduceLROnPlateau}]"], "has several"),
        ([BY_MAP.replace("0.05", DECAY), "schedule=cosine"], "a learning-rate schedule of its own"),
        ([BY_MAP.replace("use_ema: true", "gradient_accumulation_steps: 2")], "accumulates"),
    ],
)
def test_what_cannot_work_is_refused(recipe, keys, message):
    with pytest.raises(UserError, match=message):
        recipe.train(*keys)

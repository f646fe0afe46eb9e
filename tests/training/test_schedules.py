"""Schedules and groups of weights, against closed forms, NumPy and Keras's own schedules."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import schedules

from gacli.assembly.schedule import make_schedule
from gacli.assembly.weight_groups import matches, weight_rates
from gacli.config.compose import compose
from gacli.config.schema.schedule import ScheduleConfig, share_of
from gacli.errors import UserError
from tests.harness import LIMIT, Recipe, drift, seeded, vectors


def rates(total, steps_per_epoch=1, **keys):
    schedule = make_schedule(ScheduleConfig(**keys), steps_per_epoch, total)
    return [float(schedule(step)) for step in range(total)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"warmup_ratio": 0.3}, [0, 1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"name": "linear", "final_ratio": 0.3}, [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4]),
        ({"name": "step"}, [1, 1, 1, 1, 0.1, 0.1, 0.01]),
        ({"name": "step", "every_steps": 2, "final_ratio": 0.05}, [1, 1, 0.1, 0.1] + [0.05] * 3),
        ({"name": "step", "every_epochs": 1, "factor": 0.5}, [1] * 3 + [0.5] * 3 + [0.25]),
        ({"name": "step", "after_epochs": [2, 9], "warmup_steps": 2}, [0, 0.5, 1, 1, 1, 1, 0.1]),
        (
            {"name": "warmup_stable_decay", "warmup_steps": 1, "decay_ratio": 0.5},
            [0, 1, 1, 1, 0.75, 0.5, 0.25],
        ),
    ],
)
def test_the_rates_of_seven_steps_in_epochs_of_three(keys, expected):
    assert rates(7, 3, **keys) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(4))
def test_the_curves_are_those_of_keras(seed):
    draw = np.random.default_rng(seed)
    total, every, percent = int(draw.integers(20, 40)), *draw.integers(1, 19, 2).tolist()
    final, factor = draw.uniform(0.05, 0.9, 2).tolist()
    warmup = -(-total * percent // 100)
    cosine = schedules.CosineDecay(0.0, total - warmup, final, warmup_target=1, warmup_steps=warmup)
    for keys, stock in [
        ({"name": "cosine", "final_ratio": final, "warmup_ratio": percent / 100}, cosine),
        ({"name": "linear", "final_ratio": final}, schedules.PolynomialDecay(1.0, total, final)),
        (
            {"name": "step", "every_steps": every, "factor": factor},
            schedules.ExponentialDecay(1.0, every, factor, staircase=True),
        ),
    ]:
        expected = [float(stock(step)) for step in range(total)]
        assert rates(total, **keys) == pytest.approx(expected, rel=1e-5)


def test_a_share_of_the_steps_is_exact():
    assert [share_of(100, percent / 100) for percent in range(100)] == list(range(100))


@pytest.mark.slow
def test_plateau_cuts_as_keras_does_and_resumes_on_another_layout(tmp_path):
    """The weight passes the validation target on its way to 1, so val_loss falls, then rises."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model, ones = keras.Sequential([keras.Input((1,)), dense]), np.ones((5, 1), "float32")
    keys = "task=regression optimizer=sgd optimizer.learning_rate=0.1 global_batch_size=5 epochs=9 "
    keys += "schedule=plateau schedule.factor=0.5 schedule.final_ratio=0.2"
    recipe = Recipe(tmp_path, model, ones, ones, *keys.split(), x_test=ones, y_test=0.35 * ones)
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    stock = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_lr=0.02)
    fitted = model.fit(
        ones, ones, epochs=9, validation_data=(ones, 0.35 * ones), callbacks=[stock], verbose=0
    )
    assert fitted.history["learning_rate"][3:] == pytest.approx(
        [0.1, 0.05, 0.05, 0.025, 0.025, 0.02]
    )

    stopped = recipe.train("jit=true", "checkpoint.every_steps=1", stop_at=5)
    assert stopped.result["steps"] == 5
    layout = ("accum_steps=2", "accumulation=optimizer", "strategy.shard_optimizer=true")
    run = recipe.train(*layout, replicas=2, folder=stopped.folder)
    logged = {record["step"]: record["learning_rate"] for record in run.records}
    assert list(logged.values()) == pytest.approx(fitted.history["learning_rate"])
    assert run.weights[0] == pytest.approx(model.get_weights()[0])


def nested_model():
    layers = keras.layers
    base = seeded(keras.Input((6,)), layers.Dense(4, name="wide"), layers.LayerNormalization())
    base.name = "base"
    model = seeded(keras.Input((6,)), base, layers.Dense(3, name="head"))
    for weight in model.weights:
        weight.assign(weight + 0.1)  # A weight of 0 would hide its decay.
    return model


GROUPED = (
    "optimizer=adamw optimizer.learning_rate=0.01 optimizer.weight_decay=2 optimizer.epsilon=0.01 "
    "optimizer.global_clipnorm=0.1 optimizer.no_decay=[gamma,head/bias] optimizer.groups=["
    "{match:[wide.kernel],weight_decay:5},{match:[base],learning_rate_scale:0.25}] "
    "schedule=warmup_stable_decay schedule.warmup_ratio=0.2 schedule.decay_ratio=0.4 "
    "schedule.final_ratio=0.25 global_batch_size=11 max_steps=7"
)


def adamw_by_hand(model, x, y):
    scales, decays = [1, 0.25, 0.25, 0.25, 1, 1], [5, 2, 0, 2, 2, 0]
    first, second = ([0.0] * 6 for _ in "mv")
    for step, factor in enumerate([0, 0.5, 1, 1, 1, 0.75, 0.5], start=1):
        rows = slice((step - 1) % 3 * 11, (step - 1) % 3 * 11 + 11)
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy(True)(y[rows], model(x[rows]))
        gradients = tf.clip_by_global_norm(tape.gradient(loss, model.weights), 0.1)[0]
        for at, (weight, gradient) in enumerate(zip(model.weights, gradients, strict=True)):
            rate = 0.01 * factor * scales[at]
            first[at] = 0.9 * first[at] + 0.1 * gradient.numpy()
            second[at] = 0.999 * second[at] + 0.001 * gradient.numpy() ** 2
            size = rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            change = size * first[at] / (np.sqrt(second[at]) + 0.01)
            weight.assign(weight.numpy() * (1 - rate * decays[at]) - change)
    return model.get_weights()


@pytest.fixture
def grouped(tmp_path):
    keys = [key.replace(":", ": ") for key in GROUPED.split()]
    recipe = Recipe(tmp_path, model := nested_model(), *vectors(29), *keys)
    return recipe, adamw_by_hand(model, recipe.x, recipe.y)


def test_groups_have_their_own_rates_and_share_one_clipping(grouped):
    recipe, expected = grouped
    run = recipe.train("accum_steps=2", replicas=2)
    assert drift(run.weights, expected, recipe.start) < LIMIT
    assert "1 in the group wide.kernel; 3 in the group base; 2 without decay" in run.notices


@pytest.mark.slow
def test_groups_resume_under_xla_from_a_sharded_run(grouped):
    recipe, expected = grouped
    keys = ("jit=true", "accum_steps=3", "accumulation=optimizer", "checkpoint.every_steps=1")
    sharded = recipe.train(*keys, "strategy.shard_optimizer=true", replicas=2, stop_at=4)
    run = recipe.train(*keys, folder=sharded.folder)
    assert run.result["resumed_from_step"] == 4
    assert drift(run.weights, expected, recipe.start) < LIMIT


def test_a_pattern_stands_for_whole_names():
    path = "model.layers.10.input_layernorm/scale"
    assert all(matches(one, path) for one in ("scale", "*norm", "layers.10", "layers/1?", path))
    assert not any(matches(one, path) for one in ("norm", "layers.1", "", "model/scale"))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (
            "no_decay=[bias,gama]",
            "no_decay: 'gama' matches no trained weight. Did you mean 'gamma'",
        ),
        ("groups=[{match:head,weight_decay:0}]", "groups.0.match: 'head' matches no trained"),
        ("groups=[{match:base,weight_decay:0},{match:wide,weight_decay:1}]", "narrower group"),
        ("groups=[{match:base}]", "optimizer.groups: A group has `match`, and"),
        ("groups=[{match:base,lr:1}]", "optimizer.groups: A group has `match`, and"),
        ("groups=[{match:base,learning_rate_scale:-1}]", "optimizer.groups.*greater than or equal"),
    ],
)
def test_groups_that_cannot_work_are_refused(key, message):
    model = nested_model()
    model.get_layer("head").trainable = False
    with pytest.raises(UserError, match=message):
        weight_rates(compose([f"optimizer.{key}"]).optimizer, model, model.trainable_weights, print)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("schedule.warmup_steps=1 schedule.warmup_ratio=0.1", "warmup_ratio set the same thing"),
        ("schedule.warmup_ratio=10", "schedule.warmup_ratio=10: It must be less than 1"),
        ("schedule=step schedule.after_epochs=[3,2]", "after_epochs must rise"),
        ("schedule=step schedule.every_epochs=4", "every_epochs first cuts the rate after step 12"),
        ("schedule=warmup_stable_decay schedule.warmup_steps=9", "takes 2 of the run's 10 steps"),
    ],
)
def test_schedules_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        make_schedule(compose(keys.split()).schedule, 3, 10)


def test_plateau_needs_a_metric_to_follow(tmp_path):
    with pytest.raises(UserError, match="plateau follows val_loss, but the data has no validation"):
        Recipe(tmp_path, nested_model(), *vectors()).train("schedule=plateau")

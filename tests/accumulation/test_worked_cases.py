"""One weight, starting at 0, and SGD at 0.1: a right step is w += 0.2 × (mean(y) − w)."""

import keras
import numpy as np
import pytest

from gacli.errors import Diverged, UserError
from gacli.runs.folder import RunFolder
from tests.harness import Recipe

SGD = ("task=regression", "optimizer=sgd", "optimizer.learning_rate=0.1", "epochs=1")
# Both wrappers run the same step, so each goes with one of the two ways to split it.
IN_TWO = pytest.mark.parametrize(
    ("replicas", "split"),
    [
        (1, ("accum_steps=2", "accumulation=optimizer")),
        pytest.param(2, ("accumulation=model",), marks=pytest.mark.slow),
    ],
    ids=["micro", "replicas"],
)
LOSSES = "task.loss._target_=tests.accumulation.losses"


def column(values):
    return np.array(values, "float32")[:, None]


def one_weight(tmp_path, targets, *overrides, **arrays):
    head = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), head])
    return Recipe(
        tmp_path, model, np.ones_like(column(targets)), column(targets), *SGD, *overrides, **arrays
    )


def one_weight_per_token(tmp_path, sequences, *overrides):
    """An input of 0 masks its token."""
    x, y = np.zeros((2, len(sequences), 9, 1), "float32")
    for row, targets in enumerate(sequences):
        x[row, : len(targets)], y[row, : len(targets), 0] = 1, targets
    head = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((9, 1)), keras.layers.Masking(), head])
    return Recipe(tmp_path, model, x, y, *SGD, *overrides)


def w(run):
    return run.weights[0].item()


@IN_TWO
def test_masked_tokens(tmp_path, replicas, split):
    recipe = one_weight_per_token(tmp_path, [[10], [0] * 9], "global_batch_size=2")
    assert w(recipe.train(*split, replicas=replicas)) == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("targets", "layout", "replicas", "steps", "right"),
    [
        pytest.param([1, 1, 4], "global_batch_size=3", 2, 1, 0.4, id="uneven replicas"),
        pytest.param(
            [1] * 8 + [5, 5],
            "global_batch_size=8 micro_batch_size=2",
            1,
            2,
            1.16,
            id="short window",
        ),
        pytest.param(
            [1, 1, 1, 1, 6],
            "global_batch_size=8 micro_batch_size=4",
            1,
            1,
            0.4,
            id="short micro-batch",
        ),
        pytest.param([1, 1, 1, 1, 6], "global_batch_size=4", 2, 2, 1.36, id="empty replica"),
        pytest.param(
            [1, 1, 1, 1, 6], "global_batch_size=4 jit=true", 2, 2, 1.36, id="empty replica, XLA"
        ),
    ],
)
def test_sizes_that_do_not_divide(tmp_path, targets, layout, replicas, steps, right):
    run = one_weight(tmp_path, targets).train(*layout.split(), replicas=replicas)
    assert (w(run), run.result["steps"]) == (pytest.approx(right), steps)
    assert run.result["examples"] == len(targets)


@IN_TWO
def test_clipping(tmp_path, replicas, split):
    recipe = one_weight(tmp_path, [10, -9], "global_batch_size=2", "optimizer.global_clipnorm=0.5")
    run = recipe.train(*split, replicas=replicas)
    assert w(run) == pytest.approx(0.05)
    assert run.records[0]["gradient_norm"] == pytest.approx(1)


@IN_TWO
def test_weight_ema(tmp_path, replicas, split):
    ema = ("optimizer.use_ema=true", "optimizer.ema_momentum=0.5")
    recipe = one_weight(
        tmp_path, [1] * 6, "global_batch_size=2", *ema, x_test=column([1]), y_test=column([1])
    )
    run = recipe.train(*split, "validation.every_steps=1", replicas=replicas)
    assert w(run) == pytest.approx(0.384)
    averages = np.array([0.2, 0.28, 0.384])
    assert [record["val_loss"] for record in run.records] == pytest.approx((1 - averages) ** 2)


def test_logged_loss(tmp_path):
    run = one_weight(tmp_path, [1, 1, 3, 3]).train("global_batch_size=4", "micro_batch_size=2")
    assert [(record["step"], record["loss"]) for record in run.records] == [(1, 5.0)]
    assert run.result["metrics"] == {"loss": 5.0, "mae": 2.0}


def test_schedule(tmp_path):
    run = one_weight(tmp_path, [1] * 12).train(
        "global_batch_size=3", "accum_steps=3", "schedule=linear"
    )
    rates = [record["learning_rate"] for record in run.records]
    assert rates == pytest.approx([0.1, 0.075, 0.05, 0.025])
    assert w(run) == pytest.approx(1 - np.prod(1 - 2 * np.array(rates)))


@IN_TWO
def test_validation(tmp_path, replicas, split):
    held_out = {"x_test": column([1, 1, 1]), "y_test": column([1, 1, 4])}
    recipe = one_weight(tmp_path, [0, 0], "global_batch_size=2", **held_out)
    assert recipe.train(*split, replicas=replicas).result["metrics"]["val_loss"] == 6.0


def test_tiny_dataset(tmp_path):
    recipe = one_weight(tmp_path, [1, 1, 4], "global_batch_size=8", "accum_steps=2")
    run = recipe.train()
    assert (w(run), run.result["steps"]) == (pytest.approx(0.4), 1)
    assert "only 3 examples" in run.notices
    with pytest.raises(UserError, match="drop_remainder=true leaves no step"):
        recipe.train("dataset.drop_remainder=true")


def test_drop_remainder(tmp_path):
    run = one_weight(tmp_path, [1, 1, 9]).train(
        "global_batch_size=2", "dataset.drop_remainder=true"
    )
    assert (w(run), run.result["examples"]) == (pytest.approx(0.2), 2)


@IN_TWO
def test_a_step_with_no_target_is_skipped(tmp_path, replicas, split):
    sequences = [[1], [1], [], [], [1], [1]]
    recipe = one_weight_per_token(tmp_path, sequences, "global_batch_size=2", "schedule=linear")
    run = recipe.train(*split, replicas=replicas)
    # The third step is the schedule's second.
    assert w(run) == pytest.approx(0.2 + 2 * (0.1 * 2 / 3) * 0.8)
    assert [record.get("skipped") for record in run.records] == [None, "no_targets", None]
    assert (run.result["steps"], run.result["examples"], run.result["skipped_steps"]) == (3, 6, 1)


@keras.saving.register_keras_serializable("tests")
class InFloat16(keras.layers.Layer):
    def call(self, inputs):
        return keras.ops.cast(keras.ops.cast(inputs, "float16"), "float32")


@IN_TWO
def test_overflow_in_the_second_part_skips_the_step_once(tmp_path, replicas, split):
    head = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), head, InFloat16()])
    # At a scale of 2**15, a gradient of 100 is past float16's 65,504, and one of 0.5 is not.
    targets = column([0.5, 100, 0.5, 0.5])
    recipe = Recipe(tmp_path, model, np.ones_like(targets), targets, *SGD, "global_batch_size=2")
    run = recipe.train(*split, "precision=mixed_float16", replicas=replicas)
    assert w(run) == pytest.approx(0.1)
    log = [(record.get("skipped"), record["loss_scale"]) for record in run.records]
    assert log == [("overflow", 2**15), (None, 2**14)]
    assert run.result["skipped_steps"] == 1


@IN_TWO
def test_a_non_finite_step_stops_the_run_before_the_weights(tmp_path, replicas, split):
    recipe = one_weight(tmp_path, [1, 1, 1, 1e30, 1, 1], "global_batch_size=2")
    folder, seen = RunFolder(tmp_path), []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Diverged, match="at step 2 "):
        patch.setattr(
            keras.callbacks.History, "on_train_begin", lambda self, logs: seen.append(self.model)
        )
        recipe.train(*split, replicas=replicas, folder=folder)
    assert seen[0].get_weights()[0].item() == pytest.approx(0.2)
    assert [record["step"] for record in folder.read_metrics()] == [1]
    assert not folder.model.exists()


@IN_TWO
def test_root_mean_squared_error(tmp_path, replicas, split):
    loss = f"{LOSSES}.root_mean_squared_error"
    held_out = {"x_test": column([0] * 5), "y_test": column([1, 1, 7, 7, 10])}
    recipe = one_weight(tmp_path, [1, 1, 7, 7], "global_batch_size=4", loss, **held_out)
    run = recipe.train(*split, replicas=replicas)
    assert w(run) == pytest.approx(0.08)
    # Validation takes whole batches, and weights each by its examples.
    assert run.result["metrics"]["val_loss"] == pytest.approx((4 * 5 + 10) / 5)
    assert (run.result["loss_scope"], run.result["split_invariant"]) == ("batch", True)
    assert "'root_mean_squared_error' mixes examples, so it is taken once" in run.notices


def test_dice(tmp_path):
    head = keras.layers.Dense(
        1, use_bias=False, kernel_initializer=keras.initializers.Constant(0.5)
    )
    model, keys = keras.Sequential([keras.Input((1,)), head]), (*SGD, "global_batch_size=4")
    recipe = Recipe(tmp_path, model, column([1] * 4), column([1, 1, 0, 0]), *keys, "accum_steps=2")
    dice = "task.loss._target_=keras.losses.Dice"
    assert w(recipe.train(dice)) == pytest.approx(0.55)

    with pytest.raises(UserError, match="The loss 'dice' mixes examples"):
        recipe.train(dice, "task.loss_scope=example")
    forced = recipe.train(dice, "task.loss_scope=example", "allow_drift=true")
    assert w(forced) == pytest.approx(0.5444, abs=1e-4)
    assert (forced.result["loss_scope"], forced.result["split_invariant"]) == ("example", False)
    assert "The loss 'dice' mixes examples" in forced.notices


def test_a_loss_with_its_own_call_is_not_bypassed(tmp_path):
    recipe = one_weight(tmp_path, [1, 1, 4], "global_batch_size=3", f"{LOSSES}.Tripled")
    assert w(recipe.train("accum_steps=2")) == pytest.approx(1.2)
    assert w(recipe.train("accum_steps=2", "task.loss_scope=example")) == pytest.approx(1.2)


def test_in_batch_negatives_are_all_the_real_pairs(tmp_path):
    """Equal vectors give the logarithm of the number of pairs: 8, and then a short batch of 5."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
    ones, loss = column([1] * 13), f"{LOSSES}.InBatchNegatives"
    recipe = Recipe(tmp_path, model, ones, ones, *SGD, loss, "global_batch_size=8")
    run = recipe.train("accum_steps=4", "jit=true")
    assert [record["loss"] for record in run.records] == pytest.approx(np.log([8, 5]))

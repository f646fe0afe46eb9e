"""The sharded optimizer on logical devices. tests/launch/test_workers.py has it on workers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from gacli.accumulation.shards import deal
from gacli.errors import UserError
from tests.harness import LIMIT, Recipe, cross_entropy, drift, mlp, strategy_of, vectors

SHARD, BATCH, STEPS = "strategy.shard_optimizer=true", 14, 8
optimizers = keras.optimizers


class Normalized(keras.Optimizer):
    """A user's own, with a norm over all gradients, and with scalar state for each weight."""

    def __init__(self):
        super().__init__(learning_rate=0.05)

    def build(self, variables):
        super().build(variables)
        self.sizes = [self.add_variable((), "ones") for _ in variables]
        self.velocities = [keras.Variable(np.full(v.shape, 0.1, "float32")) for v in variables]

    def apply(self, grads, trainable_variables=None):
        norm = tf.linalg.global_norm(grads)
        super().apply([gradient / norm for gradient in grads], trainable_variables)

    def update_step(self, gradient, variable, learning_rate):
        index = self._get_variable_index(variable)
        self.assign_add(self.sizes[index], ops.sum(ops.square(gradient)))
        self.assign(self.velocities[index], 0.5 * self.velocities[index] + gradient)
        self.assign_sub(variable, learning_rate * self.velocities[index] / self.sizes[index])


class OneTotal(optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.total = self.add_variable((), name="total")

    def update_step(self, gradient, variable, learning_rate):
        self.assign_add(self.total, ops.sum(ops.square(gradient)))
        super().update_step(gradient, variable, learning_rate / (1 + self.total))


class Lookahead(optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.slow = self.add_optimizer_variables(variables, "slow")

    def apply(self, grads, trainable_variables=None):
        super().apply(grads, trainable_variables)
        for slow, weight in zip(self.slow, trainable_variables, strict=True):
            slow.assign((slow + weight) / 2)


class ReadsAnotherWeight(keras.Optimizer):
    """Each weight's step depends on the new value of the first, which only its owner has."""

    def __init__(self):
        super().__init__(learning_rate=0.1)

    def update_step(self, gradient, variable, learning_rate):
        factor = ops.cos(ops.sum(self._trainable_variables[0]))
        self.assign_sub(variable, learning_rate * factor * gradient)


def adamw():
    ema = {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 3}
    return optimizers.AdamW(0.02, weight_decay=0.3, global_clipnorm=0.1, **ema)


def several():
    """State with counters of its own, with other shapes than the weights', and set in `build`."""
    by_shape = {
        (6, 8): optimizers.Adafactor(0.05, clipnorm=0.1),
        (8,): optimizers.Nadam(0.02, use_ema=True, ema_momentum=0.5),
        (3,): optimizers.Muon(0.02),
    }
    default = optimizers.ScheduleFreeAdamW(0.02)
    return optimizers.MultiOptimizer(lambda weight: by_shape.get(tuple(weight.shape), default))


def own(make):
    return f"optimizer={{_target_: {__name__}.{make.__name__}}}"


@pytest.fixture
def recipe(tmp_path):
    x, y = vectors()
    keys = (f"global_batch_size={BATCH}", f"max_steps={STEPS}")
    model = mlp(kernel_constraint=keras.constraints.MaxNorm(0.7))
    return Recipe(tmp_path, model, x, y, *keys, x_test=x[:9], y_test=y[:9])


def checkpoint(run):
    reader = tf.train.load_checkpoint(str(max(run.folder.checkpoints.glob("step-*")) / "state"))
    names = reader.get_variable_to_shape_map().keys() - {"position"}
    return {name: reader.get_tensor(name) for name in names}


def test_the_parts_differ_by_no_more_than_their_smallest_weight():
    random = np.random.default_rng(0)
    for _ in range(200):
        sizes, replicas = random.integers(1, 1000, random.integers(1, 30)), random.integers(2, 9)
        owners = np.array(deal(sizes.tolist(), replicas))
        loads = np.bincount(owners, sizes, replicas)
        assert len(loads) == replicas
        assert loads.max() - loads.min() <= sizes[owners == loads.argmax()].min()


@pytest.mark.parametrize(
    ("make", "replicas", "layout"),
    [
        (adamw, 2, ["accum_steps=2", "accumulation=optimizer"]),
        pytest.param(several, 3, ["jit=true"], marks=pytest.mark.slow),
    ],
)
def test_it_trains_the_weights_of_plain_keras(recipe, make, replicas, layout):
    run = recipe.train(own(make), SHARD, *layout, replicas=replicas)
    expected, _ = recipe.plain_keras(make(), cross_entropy(), BATCH, STEPS)
    assert drift(run.weights, expected, recipe.start) < LIMIT
    assert run.result["shard_optimizer"] is True
    logits = run.model(recipe.x[:9])
    assert run.result["metrics"]["val_loss"] == pytest.approx(cross_entropy()(recipe.y[:9], logits))


@pytest.mark.slow
def test_a_users_optimizer_resumes_on_any_replicas_sharded_or_not(recipe):
    keys = (own(Normalized), "checkpoint.every_steps=1")
    folder = recipe.train(*keys, SHARD, replicas=3, stop_at=3).folder
    alone = recipe.train(*keys, SHARD, folder=folder, stop_at=5)
    assert "does nothing with one replica" in alone.notices
    run = recipe.train(*keys, SHARD, replicas=2, folder=folder)
    assert run.result["resumed_from_step"] == 5
    expected, _ = recipe.plain_keras(Normalized(), cross_entropy(), BATCH, STEPS)
    assert drift(run.weights, expected, recipe.start) < LIMIT


@pytest.mark.slow
def test_skipped_steps_clipping_and_callbacks_leave_the_checkpoint_of_an_unsharded_run(recipe):
    plateau = "{_target_: keras.callbacks.ReduceLROnPlateau, patience: 0, min_delta: 9}"
    keys = (
        *("precision=mixed_float16", "adaptive_clipping.enabled=true", f"callbacks=[{plateau}]"),
        *("max_steps=12", f"task.loss={{_target_: {__name__}.Overflowing}}"),
    )
    run, whole = (recipe.train(*keys, *more, replicas=2) for more in ([SHARD], []))
    assert 0 < run.result["skipped_steps"] == whole.result["skipped_steps"] < 8
    assert run.records[-1]["learning_rate"] < run.records[0]["learning_rate"]
    np.testing.assert_equal(checkpoint(run), checkpoint(whole))


class Overflowing(keras.losses.SparseCategoricalCrossentropy):
    loss_scope = "example"

    def __init__(self):
        super().__init__(from_logits=True)

    def call(self, y_true, y_pred):
        return 30 * super().call(y_true, y_pred)


def test_each_device_holds_only_its_part_of_the_state(recipe, monkeypatch):
    made, keys = [], own(adamw)
    monkeypatch.setattr(f"{__name__}.adamw", lambda: made.append(optimizers.Adam()) or made[0])
    run = recipe.train(keys, SHARD, "max_steps=1", replicas=3)
    held = dict.fromkeys(strategy_of(3).extended.worker_devices, 0)
    for variable in made[0].variables:
        for copy in strategy_of(3).experimental_local_results(variable.value):
            held[copy.device] += copy.numpy().size * (variable.shape.rank > 0)
    assert list(held.values()) == [2 * 48, 2 * 24, 2 * (8 + 3)]
    assert "no replica keeps more than 384 B of its 664 B" in run.notices


@pytest.mark.parametrize(
    ("make", "message"),
    [(OneTotal, "'total' is used beyond one weight's"), (Lookahead, "slow' is written outside")],
)
def test_state_that_is_not_one_weights_own_is_refused(recipe, make, message):
    with pytest.raises(UserError, match=f"{message}.*shard_optimizer=false"):
        recipe.train(own(make), SHARD, replicas=2)

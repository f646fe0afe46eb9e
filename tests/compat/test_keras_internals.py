"""Each test pins a private behaviour that `gacli.compat` leans on. An upgrade may change one."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.compat.compiled import build_compiled, loss_calls, loss_trackers, uncompiled
from gacli.compat.fit import Calls, fit_calls, watches_batches
from gacli.compat.layers import added_losses, all_layers, intercepted_random, mask_of
from gacli.compat.variables import as_single_device, inside_xla, start_average, swapped
from tests.harness import mlp, strategy_of


@pytest.mark.parametrize("replicas", [2, 3])
def test_a_replica_can_update_its_own_copy_without_the_others(replicas):
    strategy = strategy_of(replicas)
    with strategy.scope():
        weight = keras.Variable(np.zeros(1, "float32"))
        optimizer = keras.optimizers.SGD(1.0, weight_decay=0.0)
        optimizer.build([weight])

    def step():
        own = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.float32)
        with as_single_device([weight, *optimizer.variables], optimizer):
            tf.function(lambda: optimizer.apply([own[None]], [weight]), jit_compile=True)()
            return keras.losses.MeanSquaredError()(tf.ones((1, 1)), tf.zeros((1, 1)))

    losses = strategy.experimental_local_results(tf.function(lambda: strategy.run(step))())
    copies = strategy.experimental_local_results(weight.value)
    assert [copy.numpy().item() for copy in copies] == [-place for place in range(replicas)]
    assert [loss.numpy() for loss in losses] == [1] * replicas


def test_the_first_update_ignores_the_average_that_it_starts_from():
    weight = keras.Variable([3.0])
    optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
    optimizer.build([weight])
    start_average(optimizer, [weight])
    optimizer.finalize_variable_values([weight])
    assert weight.numpy() == 3
    optimizer.apply([tf.ones(1)], [weight])
    optimizer.finalize_variable_values([weight])
    assert weight.numpy() == 2


def test_code_can_tell_that_xla_compiles_it():
    def in_a_loop():
        return tf.while_loop(lambda n, _: n < 1, lambda n, _: (n + 1, int(inside_xla())), (0, 9))[1]

    assert [int(tf.function(in_a_loop, jit_compile=jit)()) for jit in (False, True)] == [0, 1]


def test_layers_keep_their_order_which_decides_their_random_streams():
    a, b, c = (keras.layers.Dropout(0.1, name=name) for name in "abc")
    model = keras.Sequential([a, keras.Sequential([b, c], name="inner")], name="outer")
    assert [layer.name for layer in all_layers(model)] == ["outer", "a", "inner", "c", "b"]


def test_added_losses_are_means_over_examples_and_leave_out_weight_regularisers():
    l1 = keras.regularizers.L1(1.0)
    model = keras.Sequential(
        [
            keras.layers.Dense(
                2, kernel_initializer="ones", kernel_regularizer=l1, activity_regularizer=l1
            )
        ]
    )
    for _ in range(2):
        model(np.ones((5, 3)))
        assert [float(loss) for loss in added_losses(model)] == [6]


def test_a_loss_marks_ignored_labels_with_a_mask():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    assert mask_of(loss.call(tf.constant([1.0, -1.0]), tf.zeros((2, 3)))).numpy().tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        (keras.layers.SpatialDropout1D, "dropout"),
        (keras.layers.GaussianNoise, "normal"),
        (keras.layers.AlphaDropout, "uniform"),
    ],
)
def test_random_layers_draw_through_the_backend(kind, function):
    layer, seeds = kind(0.5), []

    def handler(stock, *args, seed, **kwargs):
        seeds.append(seed)
        return stock(*args, seed=seed, **kwargs)

    with intercepted_random(**{function: handler}):
        layer(tf.ones((2, 2, 2)), training=True)
    layer(tf.ones((2, 2, 2)), training=True)
    assert seeds == [layer.seed_generator]


def test_compile_matches_losses_to_outputs_and_can_be_hidden(tmp_path):
    inputs = keras.Input((1,))
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ab"])
    model.compile("adam", {"b": "mae", "a": "mse"}, loss_weights={"a": 2.0, "b": 3.0})
    ones = tf.ones((1, 1))
    build_compiled(model, (ones, [ones, ones]))
    calls = loss_calls(model, [ones, 2 * ones], [ones, ones], None)
    assert [
        (call.loss.fn.__name__, call.factor, call.targets.numpy().item()) for call in calls
    ] == [
        ("mean_squared_error", 2, 1),
        ("mean_absolute_error", 3, 2),
    ]
    overall, by_output = loss_trackers(model)
    assert [tracker.name for tracker in (overall, *by_output)] == ["loss", "a_loss", "b_loss"]
    with uncompiled(model):
        model.save(tmp_path / "plain.keras")
    assert model.compiled
    assert not keras.saving.load_model(tmp_path / "plain.keras").compiled


def test_fit_runs_the_given_calls():
    model, seen = mlp(), []
    model.compile("sgd", "mse")
    watcher = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append((batch, logs["n"]))
    )
    calls = Calls(lambda: iter([(3, 4, 2), (5, 5, 1)]), num_batches=6)
    fit_calls(model, calls, lambda n: {"n": n}, callbacks=[watcher])
    assert seen == [(4, 2), (5, 1)]
    assert watches_batches(watcher)
    assert not watches_batches(keras.callbacks.EarlyStopping())


def test_swapping_a_name_that_does_not_exist_fails():
    optimizer = keras.optimizers.SGD()
    with pytest.raises(AttributeError, match="SGD has no attribute '_renamed'"):
        swapped(optimizer, "_renamed", None).__enter__()
    assert not hasattr(optimizer, "_renamed")

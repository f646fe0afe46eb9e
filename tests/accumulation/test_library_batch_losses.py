"""The model wrapper with losses over the whole batch, beside plain Keras on whole batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops, optimizers

from gacli import GradientAccumulateModel
from tests.accumulation.losses import InBatchNegatives, SummedDice, Tripled, root_mean_squared_error
from tests.accumulation.wrappers import REPLICAS, column, fit, one_weight, scope, wrapped
from tests.harness import LIMIT, cross_entropy, drift, plain_keras, seeded, vectors

# In windows of 3 × 4: a full window, then batches of 4 and 1, which leaves a second replica empty.
X, LABELS = vectors(17)
MASKS = (X[:, :4] > 0).astype("float32")
WEIGHTS = np.linspace(0.1, 2, 17, dtype="float32")
slow = pytest.mark.slow


def encoder(*middle, activation=None):
    return seeded(keras.Input((6,)), layers.Dense(8, "tanh"), *middle, layers.Dense(4, activation))


def segmenter(*middle):
    return encoder(*middle, activation="sigmoid")


def with_loss(build, make_loss):
    return lambda: (build(), make_loss())


def learned_scale():
    model, loss = encoder(), InBatchNegatives()
    model.scale = loss.scale
    return model, loss


def two_outputs():
    body = segmenter()
    head = layers.Dense(3, kernel_initializer=keras.initializers.RandomNormal(seed=1))
    outputs = {"mask": body.outputs[0], "label": head(body.layers[0].output)}
    return keras.Model(body.inputs[0], outputs), {"mask": "dice", "label": cross_entropy()}


def regularized():
    return segmenter(layers.Dense(5, kernel_regularizer="l2", activity_regularizer="l1"))


CASES = {
    "dice": (with_loss(regularized, lambda: "dice"), MASKS, None),
    "circle": (with_loss(encoder, lambda: losses.Circle(gamma=2.0)), LABELS, WEIGHTS),
    "scalar": (with_loss(encoder, lambda: root_mean_squared_error), MASKS, WEIGHTS),
    "own call": (with_loss(encoder, Tripled), MASKS, WEIGHTS),
    "summed": (with_loss(segmenter, SummedDice), MASKS, WEIGHTS),
    "learned scale": (learned_scale, MASKS, None),
    "two outputs": (two_outputs, {"mask": MASKS, "label": LABELS}, None),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("case", "replicas", "options"),
    [
        *((case, 1, {"run_eagerly": True}) for case in CASES if case != "dice"),
        ("dice", 1, {"steps_per_execution": 2}),
        ("learned scale", 2, {}),
        pytest.param("two outputs", 2, {"loss_weights": {"mask": 2.0, "label": 0.5}}, marks=slow),
        pytest.param("summed", 3, {}, marks=slow),
        pytest.param("circle", 1, {"jit_compile": True}, marks=slow),
    ],
)
def test_the_weights_and_the_logged_loss_are_those_of_the_whole_batch(case, replicas, options):
    build, y, sample_weight = CASES[case]
    with scope(replicas):
        plain, loss = build()
        model = wrapped("model", plain, optimizers.SGD(0.1, momentum=0.5), 3, loss, **options)
    start = model.get_weights()
    history = fit(model, X, y, 4, sample_weight=sample_weight, epochs=2).history
    assert model.resolved_loss_scope == "batch"

    reference, loss = build()
    optimizer, data = optimizers.SGD(0.1, momentum=0.5), (X, y, sample_weight)
    factors = {"loss_weights": options.get("loss_weights")}
    weights, logged = plain_keras(reference, optimizer, loss, data, 12, 4, **factors)
    assert drift(model.get_weights(), weights, start) <= LIMIT
    np.testing.assert_allclose(history["loss"], np.reshape(logged, (2, 2)) @ [12, 5] / 17, 1e-5)
    if case == "two outputs" and replicas == 1:
        parts = np.add(history["mask_loss"], history["label_loss"])
        np.testing.assert_allclose(parts, history["loss"], 1e-5)


def test_flush_metrics_and_validation_with_a_scalar_loss():
    """Targets 1, 1, 7, 7 have a root mean square of 5, whose gradient at w = 0 is -0.8."""
    model = GradientAccumulateModel.wrap(one_weight(), 3)
    model.compile(optimizers.SGD(0.1), root_mean_squared_error, metrics=["mae"], run_eagerly=True)
    x, y = column([1] * 4), column([1, 1, 7, 7])
    assert model.train_on_batch(x[:2], y[:2]) == [0, 1]
    assert model.train_on_batch(x[2:], y[2:]) == [0, 7]
    assert model.get_weights()[0].item() == 0
    for _ in range(2):  # The second has nothing to apply.
        model.flush()
        assert model.get_weights()[0].item() == pytest.approx(0.08)

    model.set_weights([np.zeros((1, 1))])
    logs = fit(model, x, y, 2, validation_data=(x, y)).history
    # Validation is Keras's own: the mean of each batch's loss.
    expected = {"loss": 5, "mae": 4, "val_loss": 3.92, "val_mae": 3.92}
    assert {name: values[0] for name, values in logs.items()} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss_scope", "loss", "resolved", "right"),
    [
        ("auto", lambda y, p: ops.abs(y - p)[:, 0], "example", 0.1),
        ("batch", "mae", "batch", 0.1),
        ("example", root_mean_squared_error, "example", 0.1),  # As told, and not 0.08.
    ],
)
@pytest.mark.filterwarnings("ignore:.*is not a mean")
def test_loss_scope(loss_scope, loss, resolved, right):
    model = GradientAccumulateModel.wrap(one_weight(), 2, loss_scope=loss_scope, allow_drift=True)
    model.compile(optimizers.SGD(0.1), loss)
    fit(model, column([1] * 4), column([1, 1, 7, 7]), 2)
    assert model.resolved_loss_scope == resolved
    assert model.get_weights()[0].item() == pytest.approx(right)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=slow)])
def test_both_passes_repeat_dropout_and_count_ghost_statistics_once(replicas):
    def train(replicas, batch_size, accum_steps):
        with scope(replicas):
            plain = segmenter(layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3))
            options = {"batch_norm": "ghost", "group_size": 3, "seed": 1}
            model = GradientAccumulateModel.wrap(plain, accum_steps, **options)
            model.compile(optimizers.SGD(0.5), "dice", run_eagerly=replicas == 1)
        start = model.get_weights()
        fit(model, X, MASKS, batch_size, epochs=2)
        return model.get_weights(), start

    assert drift(train(replicas, 6, 2)[0], *train(1, 12, 1)) <= LIMIT


class Jitter(layers.Layer):
    """Draws for itself, so only its seed can make the second pass repeat the first."""

    def __init__(self):
        super().__init__()
        self.seed_generator = keras.random.SeedGenerator(3)
        self.calls = keras.metrics.Sum(name="calls")

    def call(self, inputs, training=False):
        self.calls.update_state(1.0)
        noise = (
            keras.random.truncated_normal(ops.shape(inputs), seed=self.seed_generator)
            if training
            else 0
        )
        return inputs * (1 + noise)


@pytest.mark.filterwarnings("ignore:.*Batch norm")
@pytest.mark.filterwarnings("ignore:.*draws of .jitter")
@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=slow)])
def test_other_layers_draw_and_move_their_state_once_for_each_batch(eager):
    def build():
        return segmenter(layers.BatchNormalization(momentum=0.5), Jitter())

    model = GradientAccumulateModel.wrap(build(), 3, batch_norm="keep", allow_drift=True)
    model.compile(optimizers.SGD(1.0), "dice", run_eagerly=eager)
    assert fit(model, X[:12], MASKS[:12], 4).history["calls"] == [3]

    reference = build()
    with tf.GradientTape() as tape:
        outputs = [reference(part, training=True) for part in np.split(X[:12], 3)]
        loss = losses.Dice()(MASKS[:12], tf.concat(outputs, 0))
    weights = reference.trainable_weights
    optimizers.SGD(1.0).apply(tape.gradient(loss, weights), weights)
    assert drift(model.get_weights(), reference.get_weights(), build().get_weights()) <= LIMIT


def test_batches_of_a_window_may_differ_in_length():
    def build():
        embedding = layers.Embedding(5, 4, mask_zero=True)
        return seeded(
            keras.Input((None,), dtype="int32"), embedding, layers.GlobalAveragePooling1D()
        )

    rows = tf.ragged.constant([[1], [2, 3], [4, 1, 2], [3], [2, 2, 4, 1], [1, 3]])
    model = wrapped("model", build(), optimizers.SGD(0.1), 3, root_mean_squared_error)
    for start in (0, 2, 4):
        model.train_on_batch(rows[start : start + 2].to_tensor(), MASKS[start : start + 2])
    data = rows.to_tensor().numpy(), MASKS[:6]
    weights, _ = plain_keras(build(), optimizers.SGD(0.1), root_mean_squared_error, data, 6, 1)
    assert drift(model.get_weights(), weights, build().get_weights()) <= LIMIT


@REPLICAS
def test_a_scalar_loss_on_outputs_of_unequal_length_is_a_mean_only_if_declared(replicas):
    def mean_squared_error(y_true, y_pred):
        return tf.reduce_mean(tf.square(y_true - y_pred))

    def train(**options):
        with scope(replicas):
            head = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
            plain = keras.Sequential([keras.Input((None, 1)), head])
            model = GradientAccumulateModel.wrap(plain, 3, **options)
            model.compile(optimizers.SGD(0.1), mean_squared_error)
        for length, target in ((2, 1), (3, 1), (1, 7)):
            model.train_on_batch(np.ones((2, length, 1)), np.full((2, length, 1), target))
        return head.kernel.numpy().item()

    assert train(loss_scope="example") == pytest.approx(0.2 * 3)
    with pytest.raises(ValueError, match=r"of one shape.*loss_scope='example'"):
        train()


def test_float16_scales_the_second_pass_and_skips_a_window_that_overflows():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = wrapped("model", one_weight(), optimizers.SGD(0.1), 2, root_mean_squared_error)
    finally:
        keras.config.set_dtype_policy("float32")
    fit(model, column([1, 1, 1, 1000, 1, 1, 1, 1]), column([1, 1, 7, 7] * 2), 2)
    assert model.get_weights()[0].item() == pytest.approx(0.08, rel=2**-10)
    assert model.optimizer.dynamic_scale.numpy() == 2**14


def test_an_interrupt_in_the_second_pass_leaves_no_gradient_behind():
    backward_passes = []

    @tf.custom_gradient
    def interrupting(inputs):
        def backward(gradient):
            backward_passes.append(None)
            if len(backward_passes) == 2:
                raise KeyboardInterrupt
            return gradient

        return inputs, backward

    plain = one_weight()
    plain.add(layers.Lambda(interrupting, output_shape=(1,)))
    loss = root_mean_squared_error
    model = wrapped("model", plain, optimizers.SGD(0.1), 2, loss, run_eagerly=True)
    with pytest.raises(KeyboardInterrupt):
        fit(model, column([1] * 4), column([1, 1, 7, 7]), 2)
    fit(model, column([1] * 4), column([1, 1, 7, 7]), 2)
    assert model.get_weights()[0].item() == pytest.approx(0.08)


def test_a_weight_that_only_the_loss_holds_stays_as_in_keras_and_is_named():
    loss = InBatchNegatives()
    model = wrapped("model", encoder(), "sgd", 2, loss, run_eagerly=True)
    with pytest.warns(UserWarning, match=r"'scale'.*attribute of the model"):
        fit(model, X[:4], MASKS[:4], 2)
    assert loss.scale.numpy() == 2


def test_what_two_passes_cannot_do_is_refused_by_name():
    plain = keras.Sequential([keras.Input((None, 1)), layers.Dense(1)])
    model = wrapped("model", plain, "sgd", 2, "dice", run_eagerly=True)
    short, long = np.ones((2, 1, 1), "float32"), np.ones((2, 3, 1), "float32")
    with pytest.raises(ValueError, match="Call `fit` or `train_on_batch`"):
        model.train_step((short, short))
    model.train_on_batch(short, short)
    with pytest.raises(ValueError, match=r"sample weights.*within a window"):
        model.train_on_batch(short, short, np.ones(2))
    with pytest.raises(ValueError, match=r"one shape.*SummedLoss"):
        model.train_on_batch(long, long)


class Centred(layers.Layer):
    def call(self, inputs):
        return inputs - ops.mean(inputs, axis=0)


class Balanced(layers.Layer):
    def call(self, inputs):
        self.add_loss(ops.sum(ops.square(ops.mean(inputs, axis=0))))
        return inputs


class Unseeded(layers.Layer):
    def call(self, inputs):
        return inputs + tf.random.normal(tf.shape(inputs))


class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, inputs):
        self.calls.assign_add(1.0)
        return inputs


class FourRows(layers.Layer):
    def call(self, inputs):
        return ops.reshape(inputs, (4, 8))

    def compute_output_shape(self, shape):
        return shape


class FourCentred(FourRows):
    def call(self, inputs):
        return super().call(inputs - ops.mean(inputs, axis=0))


@pytest.mark.parametrize(
    ("kind", "batch_size", "loss", "message"),
    [
        (Centred, 1, "mse", "'own' .Centred. mixes examples"),
        (Balanced, 4, "mse", "'own' .Balanced. adds a loss that is not a mean"),
        (FourCentred, 4, "mse", "'own' .FourCentred. mixes examples"),
        (Counting, 4, "mse", "change their own state on each batch: 'own'"),
        (Unseeded, 4, "mae", "draws of 'own' follow the batch"),
        (Unseeded, 4, "dice", "without a seed generator of their own: 'own'"),
    ],
)
def test_layers_that_are_not_exact_are_refused_unless_allowed(kind, batch_size, loss, message):
    def train(accum_steps, **options):
        model = GradientAccumulateModel.wrap(encoder(kind(name="own")), accum_steps, **options)
        model.compile("sgd", loss, run_eagerly=loss == "mse")
        model.train_on_batch(X[:batch_size], MASKS[:batch_size])
        model.flush()
        return model.optimizer.iterations

    with pytest.raises(ValueError, match=f"{message}.*allow_drift=True"):
        train(2)
    with pytest.warns(UserWarning, match=message):
        assert train(2, allow_drift=True) == 1
    assert train(1) == 1


def test_a_loss_that_mixes_examples_cannot_be_declared_a_mean():
    model = GradientAccumulateModel.wrap(segmenter(), 2, loss_scope="example")
    model.compile("sgd", "dice", run_eagerly=True)
    with pytest.raises(ValueError, match=r"'dice' is not a mean.*allow_drift"):
        model.train_on_batch(X[:4], MASKS[:4])


def test_a_custom_loop_has_its_loss_and_layers_probed_too():
    def train(loss, *middle):
        model = wrapped("model", encoder(*middle), "sgd", 2, loss)
        tf.function(model.train_step)((tf.constant(X[:4]), tf.constant(MASKS[:4])))
        return model.resolved_loss_scope

    assert train(lambda y, p: ops.mean(ops.abs(y - p), axis=-1), FourRows()) == "example"
    with pytest.raises(ValueError, match="two passes"):
        train(root_mean_squared_error)
    with pytest.raises(ValueError, match="mixes examples"):
        train("mse", Centred())


def test_sparse_inputs_are_probed():
    class Product(layers.Layer):
        def call(self, inputs):
            return tf.sparse.to_dense(inputs)

        def compute_output_spec(self, inputs):
            return keras.KerasTensor(inputs.shape)

    plain = seeded(keras.Input((6,), sparse=True), Product(), Centred(), layers.Dense(4))
    model = wrapped("model", plain, "sgd", 2, "mse", run_eagerly=True)
    with pytest.raises(ValueError, match=r"Centred\) mixes examples"):
        model.train_on_batch(tf.sparse.from_dense(X[:4]), MASKS[:4])


class KnownSize(layers.Layer):
    def call(self, inputs):
        return ops.reshape(inputs, (inputs.shape[0], -1))

    def compute_output_shape(self, shape):
        return shape


def root_mean_of_known_size(y_true, y_pred):
    return ops.sqrt(ops.sum(ops.square(y_true - y_pred)) / y_pred.shape[0])


@REPLICAS
@pytest.mark.parametrize("loss", ["mse", root_mean_of_known_size])
def test_code_that_reads_the_batch_size_gives_the_whole_batchs_weights(loss, replicas):
    def train(*middle, rows, accum_steps, replicas=1):
        with scope(replicas):
            model = encoder(*middle)
            if accum_steps:
                model = GradientAccumulateModel.wrap(model, accum_steps, seed=0)
            model.compile(optimizers.SGD(0.1), loss, run_eagerly=not accum_steps)
        if accum_steps:
            data = tf.data.Dataset.from_tensor_slices((X, MASKS)).batch(rows, drop_remainder=True)
            model.fit(data, shuffle=False, verbose=0)
        else:
            fit(model, X[:16], MASKS[:16], rows)
        return model.get_weights()

    start = encoder().get_weights()
    split = train(KnownSize(), rows=4, accum_steps=3, replicas=replicas)
    assert drift(split, train(rows=12, accum_steps=0), start) <= LIMIT
    if loss == "mse":
        split = train(KnownSize(), layers.Dropout(0.5), rows=4, accum_steps=2, replicas=replicas)
        assert drift(split, train(layers.Dropout(0.5), rows=8, accum_steps=1), start) <= LIMIT

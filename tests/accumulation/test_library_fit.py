"""What `compile` and `fit` accept: the model wrapper beside plain Keras on whole batches."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, losses, ops, optimizers

from gacli import GradientAccumulateModel
from tests.accumulation.wrappers import WRAPPERS, column, fit, one_weight, scope, wrapped
from tests.harness import LIMIT, cross_entropy, drift, mlp, seeded, tokens, vectors

X, LABELS = vectors(20)
Y = X[:, :3] ** 2
WEIGHTS = np.linspace(0.1, 2, 20, dtype="float32")
WORDS, TAGS = tokens(20)


def side_by_side(
    build=mlp, data=(X, Y), fit_options=dict, eager=False, replicas=1, **compile_options
):
    """Batches of 4 in windows of 3, beside batches of 12. `data` may be a function of the size."""
    results = []
    for size in (12, 4):
        keras.utils.set_random_seed(0)
        with scope(replicas if size == 4 else 1):
            model = build()
            model = GradientAccumulateModel.wrap(model, 3) if size == 4 else model
            options = {"optimizer": lambda: optimizers.SGD(0.1), "loss": "mse"} | compile_options
            options = {key: one() if callable(one) else one for key, one in options.items()}
            model.compile(**options, run_eagerly=eager or size == 12)
        given = {"x": data(size)} if callable(data) else dict(zip("xy", data, strict=False))
        given |= {} if callable(data) else {"batch_size": size}
        start = model.get_weights()
        history = model.fit(**given, **fit_options(), epochs=2, shuffle=False, verbose=0).history
        results.append((model.get_weights(), history))
    (reference, expected), (weights, history) = results
    assert drift(weights, reference, start) <= LIMIT
    return history, expected


def assert_same_logs(history, expected):
    assert history.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(history[name], values, rtol=1e-5, err_msg=name)


def two_heads():
    inputs = keras.Input((6,))
    hidden = layers.Dense(5, "tanh")(inputs)
    return keras.Model(inputs, [layers.Dense(3, name=name)(hidden) for name in "ab"])


def by_name(pair):
    return dict(zip("ab", pair, strict=True))


class Batches(keras.utils.PyDataset):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def __len__(self):
        return -(-len(X) // self.size)

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        return X[rows], Y[rows], WEIGHTS[rows]


class Sums(keras.Model):
    """Takes a dense, ragged or sparse tensor, beside an input that is None."""

    def __init__(self):
        super().__init__()
        self.head = layers.Dense(3)
        self.head.build((None, 1))
        self.built = True

    def call(self, inputs):
        rows, absent = inputs if isinstance(inputs, tuple) else (inputs, None)
        assert absent is None
        reduce = tf.sparse.reduce_sum if isinstance(rows, tf.SparseTensor) else tf.reduce_sum
        return self.head(tf.reshape(reduce(rows, axis=1), (-1, 1)) / 4)


class SelfSupervised(layers.Dense):
    def call(self, inputs):
        outputs = super().call(inputs)
        self.add_loss(ops.mean(ops.square(outputs - inputs)))
        return outputs


def dataset(make_inputs):
    return lambda size: tf.data.Dataset.from_tensor_slices((make_inputs(), Y)).batch(size)


def text_model():
    lookup = layers.TextVectorization(vocabulary=list("abc"), output_mode="count")
    return keras.Sequential([keras.Input((), dtype="string"), lookup, layers.Dense(3)])


def constrained():
    penalty = keras.regularizers.L1L2(0.01, 0.02)
    constraint = keras.constraints.MaxNorm(0.5)
    return mlp(kernel_constraint=constraint, bias_regularizer=penalty, activity_regularizer=penalty)


def ragged():
    return tf.RaggedTensor.from_tensor(X, lengths=np.arange(20) % 6 + 1)


def texts():
    return [" ".join("abcab"[: 1 + row % 5]) for row in range(20)]


CASES = {
    "class weights, weighted metrics and a validation split": {
        "data": (X, LABELS),
        "fit_options": lambda: {"class_weight": {0: 0.5, 1: 2, 2: 1}, "validation_split": 0.1},
        "loss": cross_entropy,
        "metrics": ["accuracy"],
        "weighted_metrics": ["accuracy"],
    },
    "a list of outputs, one without a loss, under weight decay": {
        "build": two_heads,
        "data": (X, [Y, Y]),
        "loss": ["mse", None],
        "optimizer": lambda: optimizers.AdamW(0.01, 0.5),
    },
    "add_loss alone": {
        "build": lambda: keras.Sequential([keras.Input((6,)), SelfSupervised(6)]),
        "data": (X,),
        "loss": None,
    },
    "constraints, regularisers and a fixed loss scale": {
        "build": constrained,
        "optimizer": lambda: optimizers.SGD(0.1, loss_scale_factor=128.0),
    },
    "a PyDataset, several steps a call": {"data": Batches, "steps_per_execution": 2},
    "ragged rows": {"build": Sums, "data": dataset(ragged)},
    "ragged rows on replicas": {"build": Sums, "data": dataset(ragged), "replicas": 2},
    "sparse rows": {"build": Sums, "data": dataset(lambda: ragged().to_sparse())},
    "an input that is None": {"build": Sums, "data": dataset(lambda: (X, None))},
    "strings": {"build": text_model, "data": dataset(texts)},
}
QUICK = ("class weights, weighted metrics and a validation split", "ragged rows")


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:.*on parts of a batch")
@pytest.mark.parametrize(
    "case",
    [case if case in QUICK else pytest.param(case, marks=pytest.mark.slow) for case in CASES],
)
def test_the_weights_and_logs_are_those_of_keras(case):
    assert_same_logs(*side_by_side(**CASES[case]))


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight"])
def test_each_reduction_with_a_mask_and_sample_weights_for_a_dict_of_outputs(reduction):
    def build():
        inputs = keras.Input((7,), dtype="int32")
        embedded = layers.Embedding(11, 4, mask_zero=True)(inputs)
        pooled = layers.GlobalAveragePooling1D()(embedded)
        return keras.Model(inputs, by_name([layers.Dense(11)(embedded), layers.Dense(3)(pooled)]))

    tagging = losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    side_by_side(
        build,
        (WORDS, by_name([np.maximum(TAGS, 0), Y])),
        lambda: {"sample_weight": by_name([WORDS / 10, WEIGHTS])},
        eager=True,
        loss=by_name([tagging, losses.Huber(reduction=reduction)]),
        loss_weights=by_name([0.03, 0.2]),
    )


STOCK_OPTIMIZERS = [
    kind
    for kind in vars(optimizers).values()
    if isinstance(kind, type)
    and issubclass(kind, keras.Optimizer)
    and kind not in (keras.Optimizer, optimizers.LossScaleOptimizer, optimizers.MultiOptimizer)
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", STOCK_OPTIMIZERS)
def test_every_stock_optimizer(kind):
    side_by_side(optimizer=lambda: kind(learning_rate=0.1), eager=True)


@pytest.mark.slow
def test_stock_callbacks(tmp_path):
    def options():
        return {
            "validation_data": (X, Y),
            "callbacks": [
                callbacks.SwapEMAWeights(),
                callbacks.ReduceLROnPlateau(patience=0, min_delta=10),
                callbacks.EarlyStopping(patience=5, restore_best_weights=True),
                callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
                callbacks.CSVLogger(tmp_path / "log.csv"),
                callbacks.TensorBoard(tmp_path / "board", histogram_freq=1, update_freq=1),
                callbacks.TerminateOnNaN(),
            ],
        }

    def optimizer():
        return optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)

    assert_same_logs(*side_by_side(fit_options=options, optimizer=optimizer))


def test_a_generator_loses_no_batch_and_each_epoch_ends_its_window():
    batches = ((column([1]), column([target])) for target in (1, 3, 5, 7, 9, 11))
    model = wrapped("model", one_weight(), optimizers.SGD(0.5), 2, "mse", run_eagerly=True)
    seen = []
    watch = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(model.get_weights())
    )
    model.fit(batches, steps_per_epoch=3, epochs=2, shuffle=False, verbose=0, callbacks=[watch])
    assert np.ravel(seen).tolist() == [0, 2, 2, 5, 8, 8]  # At this rate, each step gives mean(y).


def test_run_eagerly_lets_layers_losses_and_metrics_use_numpy():
    class Checked(layers.Dense):
        def call(self, inputs):
            assert np.isfinite(inputs.numpy()).all()
            return super().call(inputs)

        def compute_output_shape(self, shape):
            return *shape[:-1], self.units

    def loss(y_true, y_pred):
        return ops.mean(ops.square(y_true.numpy() - y_pred), axis=-1)

    def error(y_true, y_pred):
        return np.abs(y_true.numpy() - y_pred.numpy()).max(axis=-1)

    logs = side_by_side(lambda: mlp(Checked(4)), eager=True, loss=lambda: loss, metrics=[error])
    assert_same_logs(*logs)


def test_a_models_own_metrics_and_steps_for_testing_and_predicting_are_used():
    class Own(keras.Sequential):
        def __init__(self):
            super().__init__([keras.Input((6,)), layers.Dense(3)])
            self.size = keras.metrics.Mean(name="size")

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            self.size.update_state(ops.abs(y_pred))
            return super().compute_metrics(x, y, y_pred, sample_weight)

        def test_step(self, data):
            return super().test_step((data[0], 2 * data[1]))

        def predict_step(self, data):
            return ops.argmax(super().predict_step(data), axis=-1)

    logs = side_by_side(Own, fit_options=lambda: {"validation_data": (X, Y)}, eager=True)
    assert_same_logs(*logs)
    assert "val_size" in logs[0]
    assert GradientAccumulateModel.wrap(Own()).predict_on_batch(X).shape == (20,)


@pytest.mark.parametrize("eager", [False, True])
def test_freezing_a_layer_between_fits(eager):
    """Keras's graphs see the change at the next `compile`, and its eager steps see it at once."""
    results = []
    for size in (12, 4):
        model = mlp() if size == 12 else GradientAccumulateModel.wrap(mlp(), 3)
        for frozen in (False, True):
            model.layers[0].trainable = not frozen
            if not (eager and frozen):
                optimizer = optimizers.SGD(0.1, momentum=0.9)
                model.compile(optimizer, "mse", run_eagerly=eager or size == 12)
            fit(model, X[:12], Y[:12], size)
        results.append(model.get_weights())
    assert drift(*results, mlp().get_weights()) <= LIMIT


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_train_on_batch_with_and_without_sample_weights_in_one_window(replicas):
    with scope(replicas):
        loss = losses.MeanSquaredError(reduction="sum")
        model = wrapped("model", one_weight(), optimizers.SGD(0.01), 3, loss, run_eagerly=True)
    model.train_on_batch(column([1, 1, 1]), column([1, 2, 3]))
    model.train_on_batch(column([1, 1]), column([4, 5]), np.array([0.5, 2]))
    assert model.get_weights()[0].item() == 0
    model.flush()
    assert model.get_weights()[0].item() == pytest.approx(0.02 * (6 + 2 + 10))


def test_ragged_outputs_train_as_a_mean_over_examples_and_are_refused_otherwise():
    class Scaled(keras.Model):
        def __init__(self):
            super().__init__()
            self.factor = self.add_weight((), "zeros")

        def call(self, rows):
            return rows * self.factor.value

    def train(loss_scope):
        model = GradientAccumulateModel.wrap(Scaled(), 2, loss_scope=loss_scope)
        model.compile(optimizers.SGD(0.1), lambda y, p: tf.reduce_mean((y - p) ** 2, axis=1))
        rows = tf.ragged.constant([[1.0], [1.0, 3.0]])
        model.fit(
            tf.data.Dataset.from_tensor_slices((rows, rows)).batch(1), shuffle=False, verbose=0
        )
        return model.get_weights()[0]

    assert train("example") == pytest.approx(0.2 * (1 + 5) / 2)
    with pytest.raises(ValueError, match=r"ragged.*`loss_scope`"):
        train("auto")


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_train_step_in_a_custom_loop(replicas):
    with scope(replicas):
        model = wrapped("model", one_weight(), optimizers.SGD(0.1, momentum=0.5), 2, "mse")
    step = tf.function(lambda batch: model.distribute_strategy.run(model.train_step, (batch,)))
    for targets in ([1, 1], [3, 7]):
        step((column([1, 1]), column(targets)))
    assert model.get_weights()[0].item() == pytest.approx(0.6)


@WRAPPERS
def test_a_fixed_loss_scale_is_applied_and_divided_out(wrapper):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = one_weight()
    finally:
        keras.config.set_dtype_policy("float32")
    optimizer = optimizers.SGD(2.0**29, loss_scale_factor=2.0**20)
    model = wrapped(wrapper, model, optimizer, 2, "mse", run_eagerly=True, auto_scale_loss=False)
    fit(model, column([1, 1]), column([2.0**-30] * 2), 1)  # Unscaled, the gradient rounds to 0.
    assert model.get_weights()[0].item() == 1


def test_a_model_that_cannot_learn_is_reported_as_keras_reports_it():
    model = wrapped("model", one_weight(), "sgd", 2, lambda y, _: y, run_eagerly=True)
    with pytest.raises(ValueError, match="No gradients provided"):
        fit(model, column([1]), column([1]), 1)
    model.trainable = False
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.warns(UserWarning, match="any trainable weights"):
        assert fit(model, column([1]), column([2]), 1).history["loss"] == [4]


@WRAPPERS
def test_float8_weights_are_refused(wrapper):
    model = one_weight()
    model.weights[0].overwrite_with_gradient = True  # As for the scales of float8 training.
    with pytest.raises(ValueError, match="float8"):
        fit(wrapped(wrapper, model, "sgd", 2, "mse", run_eagerly=True), column([1]), column([1]), 1)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["mse", "dice"])
def test_synchronized_batch_norm_spans_uneven_and_empty_replicas(loss):
    def build():
        norm = layers.BatchNormalization(synchronized=True, momentum=0.5)
        head = layers.Dense(3, "sigmoid", activity_regularizer=keras.regularizers.L2(0.1))
        return seeded(
            keras.Input((6,)), layers.Dense(4, "tanh", activity_regularizer="l1"), norm, head
        )

    with scope(2):
        model = GradientAccumulateModel.wrap(build(), batch_norm="keep")
        model.compile(optimizers.SGD(0.1), loss)
    reference = build()
    reference.compile(optimizers.SGD(0.1), loss, run_eagerly=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for one in (model, reference):
            fit(one, X[:11], Y[:11], 5)  # The replicas get 3 and 2, and at last 1 and 0.
    assert drift(model.get_weights(), reference.get_weights(), build().get_weights()) <= LIMIT


@pytest.mark.parametrize(
    ("mode", "outcome"),
    [
        ("keep", lambda: pytest.warns(UserWarning, match=r"Batch norm \('norm'\).*'batch'")),
        ("ghost", lambda: pytest.raises(ValueError, match=r"4 examples.*size=16.*allow_drift")),
    ],
)
def test_batch_norm_that_depends_on_the_split_is_named(mode, outcome):
    plain = mlp(layers.BatchNormalization(name="norm"))
    model = GradientAccumulateModel.wrap(plain, 2, batch_norm=mode)
    model.compile("sgd", "mse", run_eagerly=True)
    with outcome():
        model.train_on_batch(X[:4], Y[:4])

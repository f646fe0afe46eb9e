"""Losses and metrics against NumPy, for every kind of head."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from gacli.config.schema.tasks import SCHEMAS
from gacli.errors import UserError
from gacli.models.outputs import OutputSpec, check_vocabulary, probe
from gacli.models.spec import Problem
from gacli.tasks.objective import objective


def task_config(name="classification", **keys):
    return SCHEMAS[name](**keys)


def problem_for(labels, task="classification"):
    return Problem(
        task=task,
        input_shape=(3,),
        input_dtype="float32",
        target_shape=labels.shape[1:],
        classes=None if task == "regression" else int(labels.max()) + 1,
    )


def goal_for(model, x, labels, task="classification", **keys):
    outputs = probe(model, tf.constant(x[:1]))
    return objective(task_config(name=task, **keys), outputs, problem_for(labels, task), labels)


def cross_entropies(logits, labels):
    logits = logits.astype("float64")
    picked = np.take_along_axis(logits, np.maximum(labels, 0)[..., None], -1)[..., 0]
    return np.logaddexp.reduce(logits, axis=-1) - picked


class Applies(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


def identity_dense(activation):
    return layers.Dense(3, activation, kernel_initializer="identity")


HEADS = {
    "logits": lambda: identity_dense(None),
    "activation argument": lambda: identity_dense("softmax"),
    "Softmax layer": layers.Softmax,
    "Activation layer": lambda: layers.Activation("softmax"),
    "nested": lambda: keras.Sequential([keras.Sequential([identity_dense("softmax")])]),
    "subclassed": lambda: Applies(tf.nn.softmax),
    "by hand": lambda: Applies(lambda x: tf.exp(x) / tf.reduce_sum(tf.exp(x), -1, True)),
    "log softmax": lambda: layers.Activation("log_softmax"),
}


@pytest.mark.parametrize("head", HEADS)
def test_every_head_gets_the_cross_entropy_of_its_logits(head):
    # The last row is a confident mistake, whose loss and gradient a clipped softmax would lose.
    x = np.array([[1, 2, 3], [0.5, -1, 0], [2, 2, 0], [30, 0, 0]], "float32")
    labels = np.array([2, 1, -1, 1], "int32")
    model = keras.Sequential([HEADS[head]()])
    goal = goal_for(model, x, labels)
    inputs = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = goal.loss(labels, model(inputs))
    assert float(loss) == pytest.approx(cross_entropies(x, labels)[labels >= 0].mean(), rel=1e-5)
    np.testing.assert_allclose(tape.gradient(loss, inputs)[3], [1 / 3, -1 / 3, 0], atol=1e-5)


@pytest.mark.parametrize("activation", [tf.identity, tf.sigmoid, keras.activations.sigmoid])
@pytest.mark.parametrize(
    ("output_shape", "label_shape"), [((1,), ()), ((1,), (1,)), ((), ()), ((3,), (3,))]
)
def test_a_binary_head_gets_binary_cross_entropy(activation, output_shape, label_shape):
    generator = np.random.default_rng(0)
    z = generator.normal(size=(7, *output_shape)).astype("float32")
    labels = generator.integers(0, 2, (7, *label_shape), "int32")
    model = Applies(activation)
    goal = goal_for(model, z, labels)
    flat_z, flat_labels = z.ravel(), labels.ravel()
    expected = np.mean(np.logaddexp(0, flat_z) - flat_z * flat_labels)
    assert float(goal.loss(labels, model(z))) == pytest.approx(expected, rel=1e-5)
    assert float(goal.metrics[0](labels, model(z))) == pytest.approx(
        np.mean((flat_z > 0) == flat_labels)
    )


@pytest.mark.parametrize("seed", range(6))
def test_metrics_skip_ignored_labels_and_padded_rows_on_any_split(seed):
    generator = np.random.default_rng(seed)
    shape = (11, *generator.integers(2, 4, seed % 3))
    labels = generator.integers(-1, 4, shape, "int32")
    labels.flat[0] = 3
    logits = generator.normal(size=(*shape, 4)).astype("float32")
    real = np.arange(11) < 9
    counted = (labels >= 0) & real.reshape(-1, *[1] * (len(shape) - 1))
    logits[~real] = np.nan
    expected = {
        "classification": (logits.argmax(-1) == labels)[counted].mean(),
        "language_model": np.exp(cross_entropies(np.nan_to_num(logits), labels)[counted].mean()),
    }
    for task, value in expected.items():
        outputs, problem = OutputSpec(logits.shape[1:]), problem_for(labels, task)
        metric = objective(task_config(name=task), outputs, problem, labels).metrics[0]
        for rows in np.split(np.arange(11), [generator.integers(1, 11)]):
            metric.update_state(labels[rows], logits[rows], sample_weight=real[rows])
        assert float(metric.result()) == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize("target_shape", [(2, 3), (2, 3, 1)])
def test_regression_leaves_out_masked_tokens(target_shape):
    x = np.array([[1, 0, 0], [2, 3, 4]], "float32")[..., None]
    y = np.array([[4, 99, 99], [2, 3, 5]], "float32").reshape(target_shape)
    model = keras.Sequential([layers.Masking(0.0), layers.Dense(1, kernel_initializer="ones")])
    goal = goal_for(model, x, y, "regression")
    assert float(goal.loss(y, model(x))) == pytest.approx((9 + 1) / 4)
    assert float(goal.metrics[0](y, model(x))) == pytest.approx((3 + 1) / 4)


@pytest.mark.parametrize(
    ("outputs", "labels", "task", "message"),
    [
        (OutputSpec((3,)), [0, 4], "classification", "go up to 4, but the model has only 3"),
        (OutputSpec((1,)), [0, 2], "classification", "tells only 0 from 1"),
        (OutputSpec((3,), "sigmoid"), [0, 2], "classification", "End it in a softmax"),
        (OutputSpec((3,), "softmax"), [[0, 1, 0]], "classification", "end it in a sigmoid"),
        (OutputSpec((5, 3)), [0, 2], "classification", r"need \(3,\)"),
        (OutputSpec((3,)), [[0.5]], "regression", r"a target has shape \(1,\)"),
    ],
)
def test_labels_that_do_not_fit_the_model_are_named(outputs, labels, task, message):
    labels = np.array(labels)
    with pytest.raises(UserError, match=message):
        objective(task_config(name=task), outputs, problem_for(labels, task), labels)


def test_inputs_that_do_not_fit_the_model_are_named():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
    with pytest.raises(UserError, match=r"examples are float32 \(3,\).*4"):
        probe(model, tf.zeros((1, 3)))
    with pytest.raises(UserError, match="returns one tensor"):
        probe(Applies(lambda x: [x, x]), tf.zeros((1, 3)))
    problem = Problem(
        task="regression", input_shape=(3,), input_dtype="int32", target_shape=(), vocabulary_size=9
    )
    with pytest.raises(UserError, match=r"tokens up to 8.*has 8 rows"):
        check_vocabulary(keras.Sequential([layers.Embedding(8, 2)]), problem)


def test_a_failed_operation_is_described_by_its_cause():
    with pytest.raises(UserError, match=r"indices\[0\] = 9 is not in \[0, 4\)") as caught:
        probe(
            keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(4, 2)]),
            tf.constant([9]),
        )
    assert "File" not in str(caught.value)


@pytest.mark.parametrize("head", ["two logits", "one logit", "sigmoid", "three labels"])
def test_yes_or_no_metrics_get_the_probability_from_any_head(head):
    generator = np.random.default_rng(0)
    shape = (40, 3) if head == "three labels" else (40,)
    z, labels = generator.normal(size=shape).astype("float32"), generator.integers(-1, 2, shape)
    chance = 1 / (1 + np.exp(-z))
    outputs = {"two logits": np.stack([-z / 2, z / 2], -1), "sigmoid": chance[:, None]}.get(head, z)
    kinds = [{"_target_": f"keras.metrics.{name}"} for name in ("Recall", "BinaryAccuracy", "AUC")]
    found = OutputSpec(outputs.shape[1:], "sigmoid" if head == "sigmoid" else None)
    goal = objective(task_config(metrics=kinds), found, problem_for(labels), labels)
    plain = keras.metrics.AUC()(labels[labels >= 0], chance[labels >= 0])
    expected = [(z > 0)[labels == 1].mean(), ((z > 0) == labels)[labels >= 0].mean(), float(plain)]
    assert [float(one(labels, outputs)) for one in goal.metrics[1:]] == pytest.approx(expected)


def power_error(y_true, y_pred, power):
    return tf.reduce_mean(tf.abs(y_true - y_pred) ** power, axis=-1)


def test_users_losses_and_metrics_may_be_classes_or_functions():
    y, outputs = np.array([[1.0], [4.0]], "float32"), tf.constant([[0.0], [1.0]])
    cube = {"_target_": f"{__name__}.power_error", "power": 3}
    task = task_config(
        name="regression",
        loss=cube,
        metrics=[cube | {"name": "cubed"}, {"_target_": "keras.metrics.RootMeanSquaredError"}],
    )
    goal = objective(task, OutputSpec((1,)), problem_for(y, "regression"), y)
    assert float(goal.loss(y, outputs)) == 14
    # Trying them out has left no trace in their sums.
    assert {metric.name: float(metric(y, outputs)) for metric in goal.metrics} == pytest.approx(
        {"mae": 2, "cubed": 14, "root_mean_squared_error": 5**0.5}
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss": {"_target_": "keras.losses.SparseCategoricalCrossentropy"}}, "from_logits=true"),
        (
            {"loss": {"_target_": "keras.losses.sparse_categorical_crossentropy"}},
            "from_logits=true",
        ),
        ({"loss": {"_target_": "keras.losses.Huber", "detla": 1}}, "Did you mean 'delta'"),
        ({"loss": {"_target_": "keras.layers.ReLU"}}, "Name a Keras Loss"),
        ({"metrics": [{"_target_": "keras.metrics.AUC"}]}, "two classes apart, and the data has 3"),
        ({"metrics": [{"_target_": "keras.metrics.R2Score"}]}, "task.metrics.0"),
        ({"metrics": [{"_target_": "keras.metrics.MeanIoU", "num_classes": 2}]}, "Raise it"),
        (
            {"metrics": [{"_target_": "keras.metrics.SparseCategoricalAccuracy", "name": "loss"}]},
            "is taken",
        ),
    ],
)
def test_a_users_loss_or_metric_that_cannot_work_is_refused(keys, message):
    labels = np.array([0, 2], "int32")
    with pytest.raises(UserError, match=message):
        objective(task_config(**keys), OutputSpec((3,)), problem_for(labels), labels)


def test_only_the_tasks_own_loss_and_metrics_may_see_padding():
    y, cube = np.ones((2, 1), "float32"), {"_target_": f"{__name__}.power_error", "power": 3}
    found = [
        objective(task_config(name="regression", **keys), OutputSpec((1,)), problem_for(y), y)
        for keys in ({}, {"loss": cube}, {"metrics": [cube]})
    ]
    assert [one.ignores_padding for one in found] == [True, False, False]

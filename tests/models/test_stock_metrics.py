"""Every metric of Keras, in a real run on two replicas, against Keras on the whole set."""

import inspect

import keras
import numpy as np
import pytest
from keras import metrics

from tests.harness import Recipe, seeded

ARGUMENTS = {
    "IoU": {"num_classes": 3, "target_class_ids": [0, 2]},
    "OneHotIoU": {"num_classes": 3, "target_class_ids": [1]},
    "MeanIoU": {"num_classes": 3},
    "OneHotMeanIoU": {"num_classes": 3},
    "SparseTopKCategoricalAccuracy": {"k": 2},
    "TopKCategoricalAccuracy": {"k": 2},
    "FBetaScore": {"beta": 2.0, "average": "weighted"},
    "PrecisionAtRecall": {"recall": 0.5},
    "RecallAtPrecision": {"precision": 0.3},
    "SensitivityAtSpecificity": {"specificity": 0.5},
    "SpecificityAtSensitivity": {"sensitivity": 0.5},
}
# By the labels and predictions that Keras expects.
MULTICLASS = {
    ("labels", "classes"): "Accuracy IoU MeanIoU",
    ("labels", "probabilities"): "SparseCategoricalAccuracy SparseTopKCategoricalAccuracy "
    "SparseCategoricalCrossentropy",
    ("one_hot", "probabilities"): "CategoricalAccuracy TopKCategoricalAccuracy KLDivergence "
    "CategoricalCrossentropy F1Score FBetaScore OneHotIoU OneHotMeanIoU",
    ("one_hot", "logits"): "CategoricalHinge",
}
BINARY = (
    "AUC BinaryAccuracy BinaryCrossentropy BinaryIoU Precision PrecisionAtRecall Recall "
    "RecallAtPrecision SensitivityAtSpecificity SpecificityAtSensitivity TruePositives "
    "TrueNegatives FalsePositives FalseNegatives"
)
REGRESSION = (
    "ConcordanceCorrelation PearsonCorrelation CosineSimilarity Hinge SquaredHinge LogCoshError "
    "MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredError MeanSquaredLogarithmicError "
    "Poisson R2Score RootMeanSquaredError"
)
GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(11, 2, 2, 4)).astype("float32")


def validate(tmp_path, layers, y, names, *overrides, arguments=ARGUMENTS):
    """Each metric's validation figure after a step, and the trained model's outputs."""
    configs = [
        {"_target_": f"keras.metrics.{name}", "name": name, **arguments.get(name, {})}
        for name in names
    ]
    model = seeded(keras.Input(X.shape[1:]), *layers)
    recipe = Recipe(tmp_path, model, -X, y, *overrides, x_test=X, y_test=y)
    layout = ["global_batch_size=7", "accum_steps=2", "max_steps=1"]
    run = recipe.train(*layout, f"task.metrics={configs}", replicas=2)
    found = {name: run.result["metrics"][f"val_{name}"] for name in names}
    return found, run.model(X).numpy()


def in_keras(name, y_true, y_pred, arguments=ARGUMENTS):
    return float(np.mean(getattr(metrics, name)(**arguments.get(name, {}))(y_true, y_pred)))


def test_no_stock_metric_is_left_out():
    stock = {name for name, kind in vars(metrics).items() if inspect.isclass(kind)}
    bases = {"Metric", "Mean", "MeanMetricWrapper", "Sum"}
    assert stock - bases == set(" ".join([*MULTICLASS.values(), BINARY, REGRESSION]).split())


@pytest.mark.slow
def test_multiclass_metrics_on_masks_with_ignored_pixels(tmp_path):
    y = GENERATOR.integers(-1, 3, X.shape[:3])
    names = " ".join(MULTICLASS.values()).split()
    found, outputs = validate(tmp_path, [keras.layers.Dense(3)], y, names)
    labels, logits = y[y >= 0], outputs[y >= 0]
    forms = {"labels": labels, "one_hot": np.eye(3)[labels], "logits": logits}
    forms |= {"classes": logits.argmax(-1), "probabilities": keras.ops.softmax(logits)}
    expected = {
        name: in_keras(name, forms[y_true], forms[y_pred])
        for (y_true, y_pred), listed in MULTICLASS.items()
        for name in listed.split()
    }
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_binary_metrics_on_several_labels(tmp_path):
    y = GENERATOR.integers(0, 2, (len(X), 3))
    names, arguments = [*BINARY.split(), "F1Score"], ARGUMENTS | {"F1Score": {"threshold": 0.4}}
    layers = [keras.layers.Flatten(), keras.layers.Dense(3)]
    found, outputs = validate(tmp_path, layers, y, names, arguments=arguments)
    chances = keras.ops.sigmoid(outputs)
    expected = {
        name: in_keras(name, y.reshape(-1, 1), chances.numpy().reshape(-1, 1)) for name in names
    }
    expected["F1Score"] = in_keras("F1Score", y, chances, arguments)
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_regression_metrics(tmp_path):
    y = GENERATOR.uniform(0.5, 2, (len(X), 3)).astype("float32")
    layers = [keras.layers.Flatten(), keras.layers.Dense(3, "softplus")]
    found, outputs = validate(tmp_path, layers, y, REGRESSION.split(), "task=regression")
    assert found == pytest.approx({name: in_keras(name, y, outputs) for name in found}, rel=1e-4)

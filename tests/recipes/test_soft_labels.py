"""Labels that are distributions over the classes, against Keras's categorical loss and metrics."""

import keras
import numpy as np
import pytest

from gacli.config.schema.tasks import ClassificationConfig
from gacli.data.base import DataInfo
from gacli.models.outputs import OutputSpec
from gacli.tasks import make_task
from gacli.tasks.metrics import metric_results
from gacli.tasks.objective import objective
from tests.recipes.samples import auc, softmax

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.dirichlet([1, 2, 3], 19).astype("float32")
LOGITS = RANDOM.normal(size=(19, 3)).astype("float32")
INFO = DataInfo(
    input_shape=(6,), input_dtype="float32", target_shape=(3,), classes=3, soft_labels=True
)


def measured(**keys):
    config = ClassificationConfig.model_validate(keys)
    return objective(config, OutputSpec((3,)), make_task(config).problem(INFO), LABELS[:3])


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_the_loss_is_the_categorical_cross_entropy(smoothing):
    stock = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=smoothing)
    found = measured(label_smoothing=smoothing).loss(LABELS, LOGITS)
    assert float(found) == pytest.approx(float(stock(LABELS, LOGITS)))


def test_metrics_take_the_likeliest_class_unless_they_compare_distributions():
    own = measured(metrics=["auc", {"_target_": "keras.metrics.KLDivergence", "name": "kl"}])
    for metric in own.metrics:
        metric.update_state(LABELS, LOGITS)
    true, chances = LABELS.argmax(-1), softmax(LOGITS)
    expected = {
        "accuracy": np.mean(true == LOGITS.argmax(-1)),
        "kl": np.mean(np.sum(LABELS * np.log(LABELS / chances), axis=-1)),
        "auc": np.mean([auc(true == c, chances[:, c]) for c in np.unique(true)]),
    }
    found = metric_results(own.metrics) | own.score_whole_set(LABELS, LOGITS)
    assert found == pytest.approx(expected, rel=1e-5)


def test_balanced_weights_count_each_class_by_its_share():
    task = make_task(ClassificationConfig(class_weights="balanced"))
    assert task.class_weights(INFO, lambda: [LABELS]) == pytest.approx(19 / 3 / LABELS.sum(axis=0))

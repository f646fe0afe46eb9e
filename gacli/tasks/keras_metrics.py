"""Gives each of Keras's classification metrics the form of labels and outputs that it expects.

The task's labels are class numbers of any rank, and the model may return logits or probabilities.
Given those as they are, most of these metrics would fail, or be silently wrong.
"""

from typing import Literal

import keras
import tensorflow as tf
from keras import metrics

from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.errors import UserError
from gacli.tasks.head import Head
from gacli.tasks.metrics import are_soft, distributions_for, labels_for, weights_of

Predictions = Literal["classes", "logits", "probabilities"]

_BINARY = (
    *(metrics.AUC, metrics.BinaryAccuracy, metrics.BinaryCrossentropy, metrics.BinaryIoU),
    *(metrics.Precision, metrics.PrecisionAtRecall, metrics.Recall, metrics.RecallAtPrecision),
    *(metrics.SensitivityAtSpecificity, metrics.SpecificityAtSensitivity),
    *(metrics.TruePositives, metrics.TrueNegatives, metrics.FalsePositives, metrics.FalseNegatives),
)
# Whether each takes one-hot labels, and what it takes as predictions.
_MULTICLASS: dict[type[keras.Metric], tuple[bool, Predictions]] = {
    metrics.Accuracy: (False, "classes"),
    metrics.SparseCategoricalAccuracy: (False, "logits"),
    metrics.SparseTopKCategoricalAccuracy: (False, "logits"),
    metrics.SparseCategoricalCrossentropy: (False, "probabilities"),
    metrics.CategoricalAccuracy: (True, "logits"),
    metrics.TopKCategoricalAccuracy: (True, "logits"),
    metrics.CategoricalHinge: (True, "logits"),
    metrics.CategoricalCrossentropy: (True, "probabilities"),
    metrics.KLDivergence: (True, "probabilities"),
    metrics.F1Score: (True, "probabilities"),
    metrics.FBetaScore: (True, "probabilities"),
}


def adapted(metric: keras.Metric, head: Head, classes: int, labels: int, key: str) -> keras.Metric:
    """Wrap one of Keras's own metrics, and return any other. An example has `labels` labels."""
    if not isinstance(metric, (*_BINARY, metrics.IoU)) and type(metric) not in _MULTICLASS:
        return metric
    config, name = metric.get_config(), type(metric).__name__
    from_logits = config.get("from_logits")
    if isinstance(metric, _BINARY):
        if from_logits or 0 in map(config.get, ("threshold", "thresholds")):
            return metric  # Its arguments say that it is meant to read the outputs themselves.
        if classes != 2:
            raise UserError(
                f"{key}: {name} tells two classes apart, and the data has {classes}. Use F1Score, "
                "or `gacli evaluate`, which gives each class's precision, recall and F1."
            )
        per_label = config.get("multi_label") or any(
            config.get(option) is not None for option in ("class_id", "top_k", "label_weights")
        )
        return BinaryInputs(metric, head, per_label)
    if isinstance(metric, metrics.FBetaScore) and head.is_binary:
        if metric.threshold is not None:
            return BinaryInputs(metric, head, per_label=True)
        if labels > 1:
            raise UserError(f"{key}: an example has several labels, so give {name} a threshold.")
    if isinstance(metric, metrics.IoU):
        if metric.num_classes < classes and metric.ignore_class is None:
            raise UserError(
                f"{key}: num_classes={metric.num_classes} would leave out labels, since the data "
                f"has {classes} classes. Raise it."
            )
        form: Predictions = "classes" if metric.sparse_y_pred else "logits"
        return MulticlassInputs(metric, head, not metric.sparse_y_true, form)
    one_hot, form = _MULTICLASS[type(metric)]
    return MulticlassInputs(metric, head, one_hot, "logits" if from_logits else form)


class _Adapter(keras.Metric):
    def __init__(self, metric: keras.Metric, head: Head) -> None:
        super().__init__(name=metric.name)
        self.metric, self.head = metric, head

    def result(self) -> tf.Tensor:
        return self.metric.result()

    def counted(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Labels, logits and weights. Where a label does not count, all three are 0."""
        outputs = tf.convert_to_tensor(y_pred)
        logits = self.head.logits(outputs)
        labels = tf.cast(labels_for(tf.convert_to_tensor(y_true), logits), tf.int32)
        weights = weights_of(labels != IGNORED_LABEL, outputs, sample_weight)
        counts = weights != 0
        return tf.where(counts, labels, 0), tf.where(counts[..., None], logits, 0), weights


class BinaryInputs(_Adapter):
    """Gives `metric` the probability of class 1: in one column, or in a column per label."""

    def __init__(self, metric: keras.Metric, head: Head, per_label: bool) -> None:
        super().__init__(metric, head)
        self._per_label = per_label

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        labels, logits, weights = self.counted(y_true, y_pred, sample_weight)
        chances = tf.where(weights != 0, tf.nn.softmax(logits)[..., 1], 0)
        shape = (-1, labels.shape[-1] if self._per_label and labels.shape.rank > 1 else 1)
        labels, chances, weights = (tf.reshape(one, shape) for one in (labels, chances, weights))
        self.metric.update_state(labels, chances, _typed_for(self.metric, weights))


class MulticlassInputs(_Adapter):
    """Gives `metric` a row for each label."""

    def __init__(self, metric: keras.Metric, head: Head, one_hot: bool, form: Predictions) -> None:
        super().__init__(metric, head)
        self._one_hot, self._form = one_hot, form

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        labels, logits, weights = self.counted(y_true, y_pred, sample_weight)
        classes = logits.shape[-1]
        labels, predictions = tf.reshape(labels, [-1]), tf.reshape(logits, [-1, classes])
        if self._form == "classes":
            predictions = tf.argmax(predictions, axis=-1, output_type=tf.int32)
        elif self._form == "probabilities":
            predictions = tf.nn.softmax(predictions)
        if self._one_hot and are_soft(y_true := tf.convert_to_tensor(y_true), logits):
            labels = tf.reshape(distributions_for(y_true, logits), [-1, classes])
        elif self._one_hot:
            labels = tf.one_hot(labels, classes)
        weights = _typed_for(self.metric, tf.reshape(weights, [-1]))
        self.metric.update_state(labels, predictions, weights)


def _typed_for(metric: keras.Metric, weights: tf.Tensor) -> tf.Tensor:
    """The IoU metrics count in integers, and warn of float weights."""
    return tf.cast(weights, metric.dtype)

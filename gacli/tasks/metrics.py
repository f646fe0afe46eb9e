"""The metrics that tasks share, and which targets count in them, for labels of any rank."""

import abc
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.compat.layers import mask_of
from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.tasks.head import Head


def shaped_like(targets: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`targets` with a last axis of one added or dropped, to pair up with `values`."""
    if targets.shape.rank < values.shape.rank:
        return targets[..., None]
    return targets[..., 0] if targets.shape.rank > values.shape.rank else targets


def broadcastable(factor: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`factor` with trailing axes added, so that it broadcasts over `values` row by row."""
    return factor[(..., *[None] * (values.shape.rank - factor.shape.rank))]


def labels_for(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The class numbers, from a column of them or from a distribution over the classes."""
    if are_soft(targets, logits):
        return tf.argmax(targets, axis=-1, output_type=tf.int32)
    return targets[..., 0] if targets.shape.rank == logits.shape.rank else targets


def are_soft(targets: tf.Tensor, logits: tf.Tensor) -> bool:
    """Whether each target is a distribution over the classes, as a one-hot label is too."""
    return targets.shape.rank == logits.shape.rank and (targets.shape[-1] or 1) > 1


def distributions_for(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The targets with a column for each logit. An ignored label gets a row of zeros."""
    if not are_soft(targets, logits):
        return tf.one_hot(tf.cast(labels_for(targets, logits), tf.int32), logits.shape[-1])
    unused = [[0, 0]] * (logits.shape.rank - 1) + [[0, logits.shape[-1] - targets.shape[-1]]]
    return tf.pad(tf.cast(targets, tf.float32), unused)


def weights_of(counted: tf.Tensor, outputs: tf.Tensor, by_row: tf.Tensor | None) -> tf.Tensor:
    """Each target's weight: 0 unless it is `counted` and lies outside the outputs' mask."""
    weights = tf.cast(counted, tf.float32)
    for factor in (mask_of(outputs), by_row):
        if factor is not None:
            weights *= broadcastable(tf.cast(factor, tf.float32), weights)
    return weights


def metric_results(metrics: Sequence[keras.Metric]) -> dict[str, float]:
    results: dict[str, Any] = {}
    for metric in metrics:
        result = metric.result()
        results |= result if isinstance(result, dict) else {metric.name: result}
    return {name: float(np.mean(value)) for name, value in results.items()}


class TargetMean(keras.metrics.Mean):
    """A mean over every target that is not ignored, masked, or in a row of weight 0."""

    @abc.abstractmethod
    def score(self, targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return a value for each target, and whether each counts."""

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        values, counted = self.score(tf.convert_to_tensor(y_true), tf.convert_to_tensor(y_pred))
        weights = weights_of(counted, y_pred, sample_weight)
        # What does not count may be NaN, which a product would keep.
        self.total.assign_add(tf.reduce_sum(tf.where(weights != 0, values * weights, 0)))
        self.count.assign_add(tf.reduce_sum(weights))


class F1(keras.metrics.Metric):
    """Reports `figures`, from the counts of the whole set. `macro_f1` is the mean over the classes
    that occur or are predicted, and `micro_f1` pools the counts.
    """

    def __init__(self, head: Head, classes: int, figures: Sequence[str] = ("macro_f1",)) -> None:
        super().__init__(name=figures[0])
        self.head, self.figures = head, tuple(figures)
        # Mixed examples count in fractions, and a float32 count would stop growing at 16 million.
        self.counts = self.add_variable((2, classes), "zeros", "float64", name="counts")

    def hits(self, targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Whether each class is true, whether it is predicted, and whether that counts."""
        logits, classes = self.head.logits(outputs), self.counts.shape[1]
        labels = tf.cast(labels_for(targets, logits), tf.int32)
        predicted = tf.one_hot(tf.argmax(logits, axis=-1), classes)
        return tf.one_hot(labels, classes), predicted, (labels != IGNORED_LABEL)[..., None]

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        true, predicted, counted = self.hits(y_true, y_pred)
        weighted = weights_of(counted, y_pred, sample_weight)
        parts = tf.stack([2 * true * predicted * weighted, (true + predicted) * weighted])
        sums = tf.reduce_sum(parts, axis=list(range(1, parts.shape.rank - 1)))
        self.counts.assign_add(tf.cast(sums, tf.float64))

    def result(self) -> dict[str, float]:
        both, either = self.counts.numpy()
        with np.errstate(invalid="ignore"):
            scores = {
                "macro_f1": mean_of_known(both / either),
                "micro_f1": both.sum() / either.sum(),
            }
        return {figure: scores[figure] for figure in self.figures}


def area_under_roc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties as half. NaN without both."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not (len(positives) and len(negatives)) or np.isnan(scores).any():
        return float("nan")
    wins = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(wins / (2 * len(positives) * len(negatives)))


def one_against_rest_auc(head: Head, targets: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
    """The mean area over the classes that occur, each ranked by its probability."""
    labels, logits = labels_and_logits(head, targets, outputs)
    labels, logits = labels[labels != IGNORED_LABEL], logits[labels != IGNORED_LABEL]
    scores = log_softmax(logits)
    areas = [area_under_roc(labels == one, scores[:, one]) for one in np.unique(labels)]
    return {"auc": mean_of_known(np.array(areas))}


def logits_of(head: Head, outputs: np.ndarray) -> np.ndarray:
    with tf.device("CPU:0"):  # A whole set's outputs may not fit on a GPU.
        return np.asarray(head.logits(tf.constant(outputs)))


def labels_and_logits(
    head: Head, targets: np.ndarray, outputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A class number and a row of logits for each example that has one label."""
    logits = logits_of(head, outputs).reshape(len(outputs), -1)
    rows = targets.reshape(len(targets), -1)
    return rows.argmax(axis=1) if rows.shape[1] > 1 else rows[:, 0], logits


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities in float64, so that confident predictions do not round to ties."""
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_of_known(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else float("nan")


class ConfusionMatrix(keras.metrics.Metric):
    """Counts with a row for each true class and a column for each predicted one.

    It counts every label that is not ignored, masked, or in a row of weight 0.
    """

    def __init__(self, head: Head, classes: int) -> None:
        super().__init__(name="gacli_confusion_matrix")
        self.head = head
        self.counts = self.add_variable((classes, classes), "zeros", "int64", name="counts")

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        logits = self.head.logits(y_pred)
        labels = tf.cast(labels_for(y_true, logits), tf.int64)
        counted = weights_of(labels != IGNORED_LABEL, y_pred, sample_weight) != 0
        cells = tf.stack([tf.maximum(labels, 0), tf.argmax(logits, axis=-1)], axis=-1)
        # In place: a new matrix for each micro-batch would be slow with thousands of classes.
        self.counts.value.scatter_nd_add(cells, tf.cast(counted, tf.int64))

    def result(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.counts)

    @classmethod
    def of(cls, head: Head, outputs: tuple[int, ...]) -> "ConfusionMatrix":
        """An empty matrix for a model whose outputs for one example have this shape."""
        return cls(head, head.classes(outputs))

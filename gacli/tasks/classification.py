"""`task=classification`: a class for each example, or for each of its tokens or pixels."""

from dataclasses import replace
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from gacli.config.schema.tasks import IGNORED_LABEL, ClassificationConfig
from gacli.data.base import DataInfo
from gacli.data.codec import Notify
from gacli.data.targets import ClassLabels
from gacli.errors import UserError
from gacli.models.outputs import OutputSpec, without_last_one
from gacli.models.spec import Problem
from gacli.runs.evaluation import CLASS_FIGURES, ClassFigures
from gacli.runs.predictions import Columns, PredictRequest
from gacli.tasks.base import (
    Decoded,
    Guess,
    Objective,
    Output,
    ReadTargets,
    Report,
    Task,
    TrainedModel,
    as_numbers,
)
from gacli.tasks.class_weights import WeightedCrossEntropy, Weighting, class_counts, resolve_weights
from gacli.tasks.head import Head, classifier_head, find_head
from gacli.tasks.metrics import (
    F1,
    ConfusionMatrix,
    TargetMean,
    are_soft,
    labels_for,
    one_against_rest_auc,
)

# A confusion matrix grows with the square: at this size it takes 800 MB.
MOST_REPORTED_CLASSES = 10_000


class Classification(Task):
    config: ClassificationConfig
    target_codec = ClassLabels
    lists_mistakes = True

    def problem(self, info: DataInfo) -> Problem:
        problem = replace(super().problem(info), classes=max(info.classes or 0, 2))
        # Soft labels have an axis of classes, which is no part of the labels' own shape.
        return replace(
            problem, target_shape=problem.target_shape[: -1 if info.soft_labels else None]
        )

    def class_weights(self, info: DataInfo, read: ReadTargets) -> tuple[float, ...] | None:
        return resolve_weights(self.config.class_weights, self.problem(info), read)

    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        head, named = classifier_head(outputs, problem), self.config.metrics
        weighting = Weighting(problem.class_weights, self.config.label_smoothing)
        metrics: list[keras.Metric] = [Accuracy(head)]
        if "macro_f1" in named:
            metrics.append(F1(head, head.classes(outputs.shape)))
        if (has_auc := "auc" in named) and without_last_one(problem.target_shape):
            raise UserError(
                f"task.metrics: auc needs one label for each example, and these have shape "
                f"{problem.target_shape}. Use task=multi_label, or keras.metrics.AUC."
            )
        return Objective(
            loss=WeightedCrossEntropy(head, weighting) if weighting else CrossEntropy(head),
            metrics=metrics,
            score_whole_set=partial(one_against_rest_auc, head) if has_auc else None,
            whole_set_metrics=("auc",) * has_auc,
            head=head,
            ignores_padding=True,
        )

    def guess(self, output: Output, targets: np.ndarray) -> Guess | None:
        return commonest_class(output, targets)

    def report(self, output: Output, notify: Notify) -> Report | None:
        return confusion_report(output, CLASS_FIGURES, notify)

    def decode(self, outputs: tf.Tensor, trained: TrainedModel) -> dict[str, tf.Tensor]:
        if not (head := find_head(trained.outputs, trained.problem)):
            return super().decode(outputs, trained)
        logits = head.logits(outputs)
        return {"probabilities": tf.nn.softmax(logits), "logits": logits}

    def columns(self, decoded: Decoded, trained: TrainedModel, request: PredictRequest) -> Columns:
        if (probabilities := decoded.get("probabilities")) is None:
            return super().columns(decoded, trained, request)
        classes = np.array(trained.class_names(probabilities.shape[-1]), object)
        return _likeliest(probabilities, classes, request.options.get("top"))


TASK = Classification


def commonest_class(output: Output, targets: np.ndarray) -> Guess | None:
    """The predictor that gives each class its share of the training labels."""
    if not (head := find_head(output.spec, output.problem)):
        return None
    counts = class_counts(targets, head.classes(output.spec.shape))
    return Guess("the commonest class", head.outputs_for(counts))


def confusion_report(output: Output, figures: tuple[str, ...], notify: Notify) -> Report | None:
    """A confusion matrix, and the `figures` that follow from it for each class."""
    if not (head := find_head(output.spec, output.problem)):
        return None
    if (output.problem.classes or 0) > MOST_REPORTED_CLASSES:
        notify(
            f"Figures per class are left out, as there are over {MOST_REPORTED_CLASSES:,} classes."
        )
        return None

    def counted(matrix: tf.Tensor) -> ClassFigures:
        confusion = matrix.numpy().tolist()
        names = output.problem.names_of(len(confusion))
        return ClassFigures(class_names=names, confusion=confusion, class_figures=figures)

    return Report(counted, ConfusionMatrix.of(head, output.spec.shape))


class CrossEntropy(keras.losses.SparseCategoricalCrossentropy):
    loss_scope = "example"

    def __init__(self, head: Head) -> None:
        # Always from logits: with `ignore_class`, Keras would clip a softmax's probabilities,
        # and a confident mistake would get no gradient.
        super().__init__(from_logits=True, ignore_class=IGNORED_LABEL, name="cross_entropy")
        self.head = head

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        logits = self.head.logits(y_pred)
        if are_soft(y_true, logits):
            return WeightedCrossEntropy(self.head, Weighting()).call(y_true, y_pred)
        return super().call(labels_for(y_true, logits), logits)


class Accuracy(TargetMean):
    def __init__(self, head: Head) -> None:
        super().__init__(name="accuracy")
        self.head = head

    def score(self, targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = self.head.logits(outputs)
        labels = tf.cast(labels_for(targets, logits), tf.int32)
        predicted = tf.argmax(logits, axis=-1, output_type=tf.int32)
        return tf.cast(predicted == labels, tf.float32), labels != IGNORED_LABEL


def _likeliest(probabilities: np.ndarray, classes: np.ndarray, top: int | None) -> Columns:
    best = {
        "class": classes[probabilities.argmax(axis=-1)].tolist(),
        "probability": as_numbers(probabilities.max(axis=-1)),
    }
    if probabilities.ndim > 2:  # several labels, or one per token or pixel
        second = {"probabilities": {str(classes[1]): as_numbers(probabilities[..., 1])}}
        return best | second if len(classes) == 2 else best
    if top is None:
        by_class = zip(classes.tolist(), as_numbers(probabilities.T), strict=True)
        return best | {"probabilities": dict(by_class)}
    for rank, indices in enumerate(np.argsort(-probabilities, kind="stable").T[1:top], start=2):
        best[f"class_{rank}"] = classes[indices].tolist()
        best[f"probability_{rank}"] = as_numbers(probabilities[np.arange(len(indices)), indices])
    return best

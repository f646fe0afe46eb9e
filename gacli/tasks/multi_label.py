"""`task=multi_label`: any number of labels for each example, each a yes or a no of its own."""

import math
from functools import partial
from itertools import compress

import numpy as np
import tensorflow as tf

from gacli.config.schema.tasks import IGNORED_LABEL, MultiLabelConfig
from gacli.data.base import DataInfo
from gacli.data.codec import Notify
from gacli.data.label_sets import LabelSets
from gacli.models.outputs import OutputMismatch, OutputSpec
from gacli.models.spec import Problem
from gacli.runs.evaluation import ClassFigures, ratio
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
from gacli.tasks.class_weights import WeightedCrossEntropy, Weighting, by_name
from gacli.tasks.head import Head
from gacli.tasks.metrics import F1, TargetMean, area_under_roc, logits_of, mean_of_known


class MultiLabel(Task):
    config: MultiLabelConfig

    @property
    def targets(self) -> LabelSets:
        return LabelSets(self.config.name, self.config.separator)

    def class_weights(self, info: DataInfo, read: ReadTargets) -> tuple[float, ...] | None:
        """A label's weight multiplies the loss of the examples to which its label applies."""
        if (given := self.config.class_weights) != "balanced":
            names = self.problem(info).names_of(info.target_shape[0])
            return by_name(given, names) if given else None
        labels = np.concatenate(list(read()))
        pairs = zip((labels == 1).sum(axis=0), (labels == 0).sum(axis=0), strict=True)
        return tuple(float(no / yes) if yes and no else 1.0 for yes, no in pairs)

    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        head, config, [labels] = _head(outputs, problem), self.config, problem.target_shape
        weights = [(1, weight) for weight in problem.class_weights or ()] or None
        has_auc = "auc" in config.metrics
        return Objective(
            loss=WeightedCrossEntropy(head, Weighting(weights, config.label_smoothing)),
            metrics=[LabelAccuracy(head, self._margin), LabelF1(head, labels, self._margin)],
            score_whole_set=partial(_mean_auc, head) if has_auc else None,
            whole_set_metrics=("auc",) * has_auc,
            head=head,
            ignores_padding=True,
        )

    def guess(self, output: Output, targets: np.ndarray) -> Guess | None:
        if not (head := _find_head(output.spec, output.problem)):
            return None
        counts = np.stack([(targets == answer).sum(axis=0) for answer in (0, 1)], axis=-1)
        return Guess("each label's frequency", head.outputs_for(counts))

    def report(self, output: Output, notify: Notify) -> Report | None:
        head = _find_head(output.spec, output.problem)
        return head and Report(partial(self._per_label, head, output.problem))

    def _per_label(
        self, head: Head, problem: Problem, targets: np.ndarray, predictions: np.ndarray
    ) -> ClassFigures:
        scores = logits_of(head, predictions)[..., 1]
        rows = []
        for name, true, score in zip(
            problem.names_of(len(scores.T)), targets.T, scores.T, strict=True
        ):
            chosen = (score >= self._margin) & (true != IGNORED_LABEL)
            right, support = int((chosen & (true == 1)).sum()), int((true == 1).sum())
            predicted, area = int(chosen.sum()), _auc(true, score)
            rows.append(
                {
                    "label": name,
                    "precision": ratio(right, predicted),
                    "recall": ratio(right, support),
                    "f1": ratio(2 * right, support + predicted),
                    "auc": None if math.isnan(area) else area,
                    "support": support,
                }
            )
        return ClassFigures(per_label=rows)

    def decode(self, outputs: tf.Tensor, trained: TrainedModel) -> dict[str, tf.Tensor]:
        if not (head := _find_head(trained.outputs, trained.problem)):
            return super().decode(outputs, trained)
        logits = head.logits(outputs)[..., 1]
        labels = tf.cast(logits >= self._margin, tf.int32)
        return {"probabilities": tf.sigmoid(logits), "logits": logits, "labels": labels}

    def columns(self, decoded: Decoded, trained: TrainedModel, request: PredictRequest) -> Columns:
        if (probabilities := decoded.get("probabilities")) is None:
            return super().columns(decoded, trained, request)
        names = trained.class_names(probabilities.shape[1])
        return {
            "labels": [list(compress(names, row)) for row in decoded["labels"].tolist()],
            "probabilities": dict(zip(names, as_numbers(probabilities.T), strict=True)),
        }

    @property
    def _margin(self) -> float:
        """The logit from which a label is predicted."""
        return math.log(self.config.threshold / (1 - self.config.threshold))


TASK = MultiLabel


class LabelAccuracy(TargetMean):
    def __init__(self, head: Head, margin: float) -> None:
        super().__init__(name="accuracy")
        self.head, self.margin = head, margin

    def score(self, targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        predicted = self.head.logits(outputs)[..., 1] >= self.margin
        return tf.cast(predicted == (targets == 1), tf.float32), targets != IGNORED_LABEL


class LabelF1(F1):
    def __init__(self, head: Head, labels: int, margin: float) -> None:
        super().__init__(head, labels, ("macro_f1", "micro_f1"))
        self.margin = margin

    def hits(self, targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        predicted = tf.cast(self.head.logits(outputs)[..., 1] >= self.margin, tf.float32)
        return tf.cast(targets == 1, tf.float32), predicted, targets != IGNORED_LABEL


def _find_head(outputs: OutputSpec, problem: Problem) -> Head | None:
    """The head, or None if the outputs score no labels, which a user's own loss may allow."""
    try:
        return _head(outputs, problem)
    except OutputMismatch:
        return None


def _head(outputs: OutputSpec, problem: Problem) -> Head:
    if outputs.shape != problem.target_shape:
        raise OutputMismatch(
            f"The model returns shape {outputs.shape} for an example, but there are "
            f"{problem.target_shape[0]} labels. Give its last layer one output for each."
        )
    if outputs.activation == "softmax":
        raise OutputMismatch(
            "The model ends in a softmax, which lets only one label apply. End it in a sigmoid, or "
            "in no activation."
        )
    return Head.SIGMOID if outputs.activation else Head.BINARY_LOGIT


def _auc(labels: np.ndarray, scores: np.ndarray) -> float:
    known = labels != IGNORED_LABEL
    return area_under_roc(labels[known] == 1, scores[known])


def _mean_auc(head: Head, targets: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
    scores = logits_of(head, outputs)[..., 1]
    return {"auc": mean_of_known(np.array(list(map(_auc, targets.T, scores.T))))}

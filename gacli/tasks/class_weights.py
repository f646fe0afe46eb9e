"""`task.class_weights` and `task.label_smoothing`, which both reshape a cross-entropy's targets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from gacli.compat.layers import with_metadata
from gacli.config.schema.tasks import IGNORED_LABEL, ClassWeights
from gacli.data.labels import listed
from gacli.errors import UserError
from gacli.messages import did_you_mean
from gacli.models.spec import Problem
from gacli.tasks.base import ReadTargets
from gacli.tasks.head import Head
from gacli.tasks.metrics import distributions_for, labels_for


@dataclass(frozen=True)
class Weighting:
    weights: Sequence[float] | Sequence[Sequence[float]] | None = None
    """One for each class, or a row of them for each of an example's labels."""
    smoothing: float = 0

    def __bool__(self) -> bool:
        return self.weights is not None or self.smoothing > 0

    def targets(self, one_hot: tf.Tensor) -> tf.Tensor:
        """Smooth the targets, and multiply them by their class's weight. Zeros stay zeros."""
        if not self:
            return one_hot
        # A model may have more outputs than the data has classes.
        classes, given = one_hot.shape[-1], np.array(self.weights or [], np.float32)
        weights = np.ones((*given.shape[:-1], classes), np.float32)
        weights[..., : given.shape[-1]] = given
        weight = tf.reduce_sum(one_hot * weights, axis=-1, keepdims=True)
        return weight * ((1 - self.smoothing) * one_hot + self.smoothing / classes)


class WeightedCrossEntropy(keras.losses.Loss):
    """As with Keras's `class_weight`, the mean is over the labels and not over their weights."""

    loss_scope = "example"

    def __init__(self, head: Head, weighting: Weighting) -> None:
        super().__init__(name="cross_entropy")
        self.head, self.weighting = head, weighting

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        logits = self.head.logits(y_pred)
        labels = tf.cast(labels_for(y_true, logits), tf.int32)
        targets = self.weighting.targets(distributions_for(y_true, logits))
        products = tf.math.multiply_no_nan(tf.nn.log_softmax(logits), targets)
        return with_metadata(-tf.reduce_sum(products, axis=-1), mask=labels != IGNORED_LABEL)


def resolve_weights(
    given: ClassWeights, problem: Problem, read: ReadTargets
) -> tuple[float, ...] | None:
    names = problem.names_of(problem.classes or 0)
    if given == "balanced":
        return _balanced(read(), len(names))
    return by_name(given, names) if given else None


def _balanced(pieces: Iterable[np.ndarray], classes: int) -> tuple[float, ...]:
    """Each class that occurs gets the same total weight, and a label's mean weight is 1."""
    counts = sum((class_counts(labels, classes) for labels in pieces), np.zeros(classes))
    share = counts.sum() / max(np.count_nonzero(counts), 1)
    return tuple(float(share / count) if count else 1.0 for count in counts)


def class_counts(targets: np.ndarray, classes: int) -> np.ndarray:
    """How often each class occurs among class numbers, or among distributions over the classes."""
    if targets.dtype.kind != "f":
        return np.bincount(targets[targets != IGNORED_LABEL], minlength=classes)
    counts = targets.reshape(-1, targets.shape[-1]).sum(axis=0, dtype=np.float64)
    return np.pad(counts, (0, classes - len(counts)))


def by_name(given: Mapping[str, float], names: Sequence[str]) -> tuple[float, ...]:
    """The weights in the order of `names`. A class that is not given has weight 1."""
    weights = dict.fromkeys(names, 1.0)
    for name, weight in given.items():
        # YAML turns a bare True or TRUE into true.
        alike = [one for one in names if one.casefold() == name.casefold()]
        if name not in weights and len(alike) != 1:
            raise UserError(
                f"task.class_weights names '{name}', which is not one of the data's classes: "
                f"{listed(names)}.{did_you_mean(name, names)}"
                + " In YAML, put yes and no in quotes."
                * (name in ("true", "false"))
            )
        weights[name if name in weights else alike[0]] = weight
    if not any(weights.values()):
        raise UserError("task.class_weights are all 0, so there is nothing to learn. Raise one.")
    return tuple(weights.values())

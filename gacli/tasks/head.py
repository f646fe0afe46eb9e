"""Whether a classifier returns logits or probabilities, and how to get logits from either."""

import enum

import numpy as np
import tensorflow as tf

from gacli.compat.layers import logits_behind
from gacli.models.outputs import OutputMismatch, OutputSpec, without_last_one
from gacli.models.spec import Problem

# Keeps the logarithm of a probability, and its gradient, finite.
TINY = 1e-30


class Head(enum.Enum):
    LOGITS = "logits"
    SOFTMAX = "softmax"
    BINARY_LOGIT = "one logit"
    SIGMOID = "sigmoid"

    @property
    def gives_probabilities(self) -> bool:
        return self in (Head.SOFTMAX, Head.SIGMOID)

    @property
    def is_binary(self) -> bool:
        return self in (Head.BINARY_LOGIT, Head.SIGMOID)

    def classes(self, outputs: tuple[int, ...]) -> int:
        """How many classes it scores, given the shape of one example's outputs."""
        return 2 if self.is_binary else outputs[-1]

    def outputs_for(self, counts: np.ndarray) -> np.ndarray:
        """The outputs that give each class, along the last axis, its share of `counts`."""
        # A class that training lacks counts as half an example, so that its loss is finite.
        counts = np.where(counts > 0, counts, 0.5)
        shares = counts / counts.sum(axis=-1, keepdims=True)
        if self.gives_probabilities:
            return shares[..., 1] if self.is_binary else shares
        return np.log(shares[..., 1] / shares[..., 0] if self.is_binary else shares)

    def logits(self, outputs: tf.Tensor) -> tf.Tensor:
        """Float32 logits with the classes on the last axis. A binary head has two classes."""
        behind = logits_behind(outputs) if self.gives_probabilities else outputs
        values = tf.cast(outputs if behind is None else behind, tf.float32)
        if behind is None:
            against = tf.math.log(tf.maximum(1 - values, TINY)) if self is Head.SIGMOID else 0
            values = tf.math.log(tf.maximum(values, TINY)) - against
        if not self.is_binary:
            return values
        if values.shape.rank > 1 and values.shape[-1] == 1:
            values = values[..., 0]
        # The softmax of (0, z) is (1 − sigmoid(z), sigmoid(z)).
        return tf.stack([tf.zeros_like(values), values], axis=-1)


def find_head(outputs: OutputSpec, problem: Problem) -> Head | None:
    """The head, or None if the outputs score no classes, which a user's own loss may allow."""
    try:
        return classifier_head(outputs, problem)
    except OutputMismatch:
        return None


def classifier_head(outputs: OutputSpec, problem: Problem) -> Head:
    classes, labels = problem.classes or 0, without_last_one(problem.target_shape)
    width = outputs.shape[-1] if outputs.shape else 1
    if width > 1 and outputs.shape[:-1] in (labels, problem.target_shape):
        if outputs.activation == "sigmoid":
            raise OutputMismatch(
                f"The model ends in a sigmoid over {width} outputs, which scores each on its own, "
                "but a label names one class. End it in a softmax, or in no activation."
            )
        if width < classes:
            raise OutputMismatch(
                f"The labels go up to {classes - 1}, but the model has only {width} outputs. "
                f"Give its last layer {classes}, or number the classes from 0."
            )
        return Head.SOFTMAX if outputs.activation else Head.LOGITS
    if without_last_one(outputs.shape) != labels:
        raise OutputMismatch(
            f"The model returns shape {outputs.shape} for an example, but labels of shape "
            f"{labels} in {classes} classes need {(*labels, classes)}. Change the model's last "
            "layers, or the labels."
        )
    if classes > 2:
        raise OutputMismatch(
            f"The labels go up to {classes - 1}, but the model has one output per label, which "
            f"tells only 0 from 1. Give its last layer {classes} outputs, or set task=regression."
        )
    if outputs.activation == "softmax":
        raise OutputMismatch(
            "The model ends in a softmax with one output per label. For labels that are each 0 or "
            "1, end it in a sigmoid."
        )
    return Head.SIGMOID if outputs.activation else Head.BINARY_LOGIT

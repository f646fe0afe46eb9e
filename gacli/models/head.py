"""Whether a classifier returns logits or probabilities, and how to get logits from either."""

import enum

import numpy as np
import tensorflow as tf

from gacli.compat.layers import logits_behind

# Operations that hand on their first input's values.
TRANSPARENT = {"Identity", "IdentityN", "Cast", "Reshape", "Squeeze", "ExpandDims", "StridedSlice"}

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

    def logits(self, outputs: tf.Tensor) -> tf.Tensor:
        """Float32 logits with the classes on the last axis. A binary head has two classes."""
        behind = logits_behind(outputs) if self.gives_probabilities else outputs
        values = tf.cast(outputs if behind is None else behind, tf.float32)
        if behind is None:
            against = tf.math.log(tf.maximum(1 - values, TINY)) if self is Head.SIGMOID else 0
            values = tf.math.log(tf.maximum(values, TINY)) - against
        if self in (Head.LOGITS, Head.SOFTMAX):
            return values
        if values.shape.rank > 1 and values.shape[-1] == 1:
            values = values[..., 0]
        # The softmax of (0, z) is (1 − sigmoid(z), sigmoid(z)).
        return tf.stack([tf.zeros_like(values), values], axis=-1)


def last_operation(outputs: tf.Tensor) -> str:
    """The type of the operation that computed a tensor of a traced graph."""
    while outputs.op.type in TRANSPARENT:
        outputs = outputs.op.inputs[outputs.value_index]
    return outputs.op.type


def sums_to_one(outputs: np.ndarray) -> bool:
    """True of a softmax that is masked, averaged or written out by hand, too."""
    values = outputs.astype("float32")
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=-1), 1, atol=1e-2))

"""What Keras attaches to the tensor that a model returns."""

import tensorflow as tf


def logits_behind(probabilities: tf.Tensor) -> tf.Tensor | None:
    """The input of the softmax or sigmoid that made this tensor, if Keras kept it."""
    return getattr(probabilities, "_keras_logits", None)

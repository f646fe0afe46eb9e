"""The loss of a language model, from chunks of logits where it can be and whole ones otherwise."""

from typing import Literal

import keras
import tensorflow as tf

from gacli.accumulation.objective import TokenLoss
from gacli.compat.runtime import runs_on_cpu
from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.tasks.classification import CrossEntropy
from gacli.tasks.head import Head
from gacli.tasks.logits.chunks import Chunks
from gacli.tasks.logits.parts import ChunksInParts
from gacli.tasks.logits.projection import DeclaredHead, Projection
from gacli.tasks.metrics import labels_for

# Below this, logits are no larger than a block's activations, and a loop would only cost time.
SMALLEST_CHUNKED_VOCABULARY = 2048
# Each chunk reads the whole head, so too small a chunk is slow.
LOGITS_PER_CHUNK = {"cpu": 2**24, "accelerator": 2**26}
FEWEST_TOKENS, MOST_TOKENS = 64, 2048


def auto_chunk_tokens(vocabulary: int, on_cpu: bool) -> int | None:
    if vocabulary < SMALLEST_CHUNKED_VOCABULARY:
        return None
    fitting = max(LOGITS_PER_CHUNK["cpu" if on_cpu else "accelerator"] // vocabulary, FEWEST_TOKENS)
    return min(2 ** (fitting.bit_length() - 1), MOST_TOKENS)


class TokenCrossEntropy(CrossEntropy, TokenLoss):
    """A cross-entropy whose `total` and `by_token` use chunks. Its `call` takes whole logits."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self.chunk_tokens: int | Literal["auto"] | None = "auto"
        self.chunk_shape: tuple[int, int] | None = None
        """The tokens and the vocabulary of a chunk, once a traced pass has used chunks."""
        self._last: tuple[tf.Tensor, tf.Tensor] | None = None
        self._declared: DeclaredHead | None = None

    def watch_head_of(self, model: keras.Model) -> None:
        """Take the logits' formula from the head that the model declares, if it declares one."""
        self._declared = self._declared or DeclaredHead.of(model)

    def counted(self, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        return self._labels(targets, predictions) != IGNORED_LABEL

    def total(
        self, targets: tf.Tensor, predictions: tf.Tensor, kept: tf.Tensor, weights: tf.Tensor
    ) -> tf.Tensor:
        labels = tf.where(kept, self._labels(targets, predictions), IGNORED_LABEL)
        if chunks := self._chunks(labels, predictions):
            total, values = chunks.total(tf.reshape(weights, [-1]))
            values = tf.reshape(values, tf.shape(labels))
        else:
            values = self.call(labels, predictions)
            total = tf.reduce_sum(tf.math.multiply_no_nan(values, weights))
        self._last = predictions, values
        return total

    def by_token(self, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        """Each token's cross-entropy, or 0 where it has no target."""
        labels = self._labels(targets, predictions)
        if chunks := self._chunks(labels, predictions):
            return tf.reshape(chunks.each(), tf.shape(labels))
        return self.call(labels, predictions)

    def already_scored(self, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        """Each token's cross-entropy, taken from the last `total` if that had these predictions."""
        if self._last and self._last[0] is predictions:
            return self._last[1]
        return self.call(targets, predictions)

    def _labels(self, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        return tf.cast(labels_for(targets, self.head.logits(predictions)), tf.int32)

    def _chunks(self, labels: tf.Tensor, predictions: tf.Tensor) -> Chunks | None:
        logits, size = self.head.logits(predictions), self.chunk_tokens
        if (vocabulary := logits.shape[-1]) is None:
            return None
        if size == "auto":
            size = auto_chunk_tokens(vocabulary, runs_on_cpu())
        if size is None:
            return None
        declared = self._declared and self._declared.projection(logits)
        if not (projection := declared or Projection.behind(logits)):
            return None
        self.chunk_shape = size, vocabulary
        kind = ChunksInParts if projection.stored else Chunks
        return kind(projection, tf.reshape(labels, [-1]), size)

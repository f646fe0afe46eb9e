"""Micro-batches of text that end where their longest text does."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf


class Trim(NamedTuple):
    """What a trimmed micro-batch needs to draw the random numbers that a padded one would."""

    length: tf.Tensor
    full_length: int
    texts: int = 1
    columns: tf.Tensor | None = None
    """Set when each row is one of an example's `texts`, and says which."""
    longest: int | None = None
    """No micro-batch is expected to be longer."""

    def for_all_rows(self) -> "Trim":
        """For a draw that has no batch axis."""
        return Trim(self.length, self.full_length)


class Cuts(NamedTuple):
    """A share's micro-batches, as the host planned them. Each vector has spare room at its end."""

    positions: tf.Tensor
    """Each example's place in the step's global batch."""
    order: tf.Tensor
    """The share's rows, as the micro-batches take them."""
    bounds: tf.Tensor
    """Where in `order` each micro-batch starts, and where the last one stops."""
    lengths: tf.Tensor
    micro_batches: tf.Tensor


@dataclass(frozen=True, kw_only=True)
class Trimming:
    """Tokens lie along the last axis of every input that has more than the batch axis."""

    full_length: int
    in_targets: bool
    """Whether the targets have that axis too."""
    sorts: bool
    """Otherwise each micro-batch holds the examples that it would hold untrimmed."""
    texts: int = 1
    """Above 1, each of an example's texts is a row of its own, and is sorted by its own length."""
    longest: int | None = None
    """The tokens of the data's longest text."""

    def take(self, data: tuple, rows: tf.Tensor, length: tf.Tensor) -> tuple[tuple, Trim]:
        """These rows of `(x, y)` or `(x, y, sample_weight)`, with `length` tokens each."""

        def cut(part: tf.Tensor) -> tf.Tensor:
            return part[..., :length] if part.shape.rank > 1 else part

        columns = rows % self.texts if self.texts > 1 else None
        trim = Trim(length, self.full_length, self.texts, columns, self.longest)
        x, y, *weight = tf.nest.map_structure(
            lambda part: rows_at(part, rows // self.texts, trim), data
        )
        y = tf.nest.map_structure(cut, y) if self.in_targets else y
        return (tf.nest.map_structure(cut, x), y, *weight), trim

    def as_rows(self, part: tf.Tensor) -> tf.Tensor:
        """A tensor of no examples, in the shape that a micro-batch gives it."""
        return part[:, :1] if self.texts > 1 and part.shape.rank > 1 else part

    def by_example(self, parts: Any, cuts: Cuts) -> Any:
        """From all the micro-batches' rows, end to end, to the share's examples in their order."""
        places = tf.math.invert_permutation(cuts.order[: cuts.bounds[cuts.micro_batches]])

        def restore(part: tf.Tensor) -> tf.Tensor:
            part = tf.gather(part, places)
            if self.texts == 1 or part.shape.rank == 1:
                return part[:: self.texts]
            return tf.reshape(part, [-1, self.texts, *part.shape[2:]])

        return tf.nest.map_structure(restore, parts)


def rows_at(part: tf.Tensor, examples: tf.Tensor, trim: Trim | None) -> tf.Tensor:
    """The rows of a micro-batch, from a tensor that has one for each example."""
    if trim is None or trim.columns is None:
        return tf.gather(part, examples)
    by_text = tf.reshape(part, [-1, 1, *part.shape[2:]])
    return tf.gather(by_text, examples * trim.texts + trim.columns)

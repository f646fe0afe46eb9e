"""Scores the trivial predictor, such as the commonest class, with a run's own metrics."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.objective import Losses, overall_loss
from gacli.assembly.build import Assembly
from gacli.config.metric_names import overall
from gacli.data.base import Split
from gacli.data.splits import chunks
from gacli.runs.evaluation import Baseline
from gacli.tasks.base import Guess, Output
from gacli.tasks.metrics import metric_results

# Targets that come only with their inputs are sampled, since the inputs may need decoding.
MOST_FETCHED, MOST_FETCHED_BYTES, FEWEST_EXAMPLES = 10_000, 2**26, 16
# The predictor's outputs are formed in chunks, and for a sample of a large split.
VALUES_PER_CHUNK, MOST_VALUES = 2**20, 2**25


class _Sample(NamedTuple):
    targets: Any
    weights: Any
    size: int


def score_baseline(
    assembly: Assembly, losses: Losses, splits: Mapping[str, Split]
) -> Baseline | None:
    """Fit the task's trivial predictor to the training targets, and score it on `splits`.

    Each key of `splits` is the prefix of its figures. No variable changes, and no collective runs.
    """
    outputs = assembly.outputs
    with tf.device("CPU:0"):
        training = _sample(assembly.data.train)
        found = [one.task.guess(one, one.targets_in(training.targets)) for one in outputs]
        if len(guesses := [guess for guess in found if guess]) < len(outputs):
            return None
        metrics: dict[str, float | None] = {}
        is_sampled = False
        for prefix, split in splits.items():
            # Figures of a whole set depend on its size. Only held-out splits have them.
            is_whole = bool(prefix and assembly.score_whole_set)
            values = 0 if guesses[0].score else _values(outputs)
            is_read = split is assembly.data.train and training.size * values <= MOST_VALUES
            sample = training if is_read and not is_whole else _sample(split, is_whole, values)
            if guesses[0].score:
                scores = _own_scores(assembly, guesses[0], sample, is_whole)
            else:
                scores = _score_constant(assembly, losses, guesses, sample, is_whole)
            metrics |= {prefix + name: scores[name] for name in overall(scores)}
            is_sampled |= sample.size < split.size
    predictor = " and ".join(dict.fromkeys(guess.description for guess in guesses))
    return Baseline(predictor=predictor, metrics=metrics, sampled=is_sampled) if metrics else None


def _values(outputs: Sequence[Output]) -> int:
    return sum(math.prod(output.spec.shape) for output in outputs)


def _sample(split: Split, is_whole: bool = False, values: int = 0) -> _Sample:
    """The targets and weights of a random sample. Each example will get `values` outputs."""
    first = split.fetch(tf.zeros(1, tf.int64))
    leaves = [leaf for leaf in tf.nest.flatten(first) if leaf is not None]
    size = sum(leaf.shape.num_elements() * leaf.dtype.size for leaf in leaves)
    read_all = split.targets if first[2] is None else None
    most = split.size if read_all else min(MOST_FETCHED, MOST_FETCHED_BYTES // size)
    if values:
        most = min(most, MOST_VALUES // values)
    count = split.size if is_whole else min(split.size, max(most, FEWEST_EXAMPLES))
    indices = np.arange(count)
    if count < split.size:
        indices = np.sort(np.random.default_rng(0).choice(split.size, count, replace=False))
    if read_all:
        return _Sample(_rows(read_all(), indices), None, count)
    rows_per_fetch = max(4 * VALUES_PER_CHUNK // size, 1)
    pieces = [split.fetch(tf.constant(rows))[1:] for rows in chunks(indices, rows_per_fetch)]
    targets, weights = tf.nest.map_structure(
        lambda *arrays: None if arrays[0] is None else np.concatenate(arrays), *pieces
    )
    return _Sample(targets, weights, count)


def _rows(arrays: Any, indices: np.ndarray) -> Any:
    return tf.nest.map_structure(lambda one: None if one is None else one[indices], arrays)


def _own_scores(
    assembly: Assembly, guess: Guess, sample: _Sample, is_whole: bool
) -> dict[str, float]:
    assert guess.score
    if assembly.score_whole_set and not is_whole:
        return {}
    scores = guess.score(sample.targets)
    if assembly.task.config.loss or sample.weights is not None:  # The run's loss is then another.
        scores.pop("loss", None)
    return scores


def _score_constant(
    assembly: Assembly, losses: Losses, guesses: Sequence[Guess], sample: _Sample, is_whole: bool
) -> dict[str, float]:
    outputs = assembly.outputs

    def predictions(rows: int) -> Any:
        arrays = [
            np.broadcast_to(np.asarray(guess.outputs, np.float32), (rows, *output.spec.shape))
            for output, guess in zip(outputs, guesses, strict=True)
        ]
        if isinstance(outputs[0].index, str):
            return {output.index: array for output, array in zip(outputs, arrays, strict=True)}
        return arrays[0] if outputs[0].index is None else arrays

    sums, averaged = [], []
    with keras.StatelessScope():
        for metric in assembly.metrics:
            metric.reset_state()
        for rows in chunks(np.arange(sample.size), max(VALUES_PER_CHUNK // _values(outputs), 1)):
            y, weights, predicted = tf.nest.map_structure(
                lambda one: None if one is None else tf.constant(one),
                (*_rows(sample[:2], rows), predictions(len(rows))),
            )
            for metric in assembly.metrics:
                metric.update_state(y, predicted, sample_weight=None)
            if not losses.couples_examples:
                batch = MicroBatch(None, y, weights, tf.zeros((), tf.int64), tf.range(len(rows)))
                terms = losses.terms(batch, predicted, [])
                sums.append([(float(t.total) * t.factor, float(t.count)) for t in terms])
                averaged = [term.averaged for term in terms]
        scores = metric_results(assembly.metrics)
    # A loss over the whole batch, or a sum, depends on the batches, so it has no trivial value.
    if sums and all(averaged):
        totals, counts = np.sum(sums, axis=0).T
        scores = {"loss": overall_loss(totals, counts, averaged, 1, [])} | scores
    if is_whole and assembly.score_whole_set:
        scores |= assembly.score_whole_set(sample.targets, predictions(sample.size))
    return scores

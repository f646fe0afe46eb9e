"""`task=tagging`: a class for each word, and the entities that those tags mark."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.config.schema.tasks.tagging import TaggingConfig
from gacli.data.base import Split
from gacli.data.codec import Notify
from gacli.data.tagged_text import TaggedTextCodec
from gacli.data.tagged_text.schemes import Scheme
from gacli.data.tagged_text.source import Windows
from gacli.data.tagged_text.texts import Text
from gacli.data.targets.tags import Tags
from gacli.errors import UserError
from gacli.models.outputs import OutputSpec
from gacli.models.spec import Problem
from gacli.runs.evaluation import ClassFigures
from gacli.runs.predictions import Record, one_by_one, with_ids, write_records
from gacli.tasks.base import Guess, Objective, Output, Report, as_numbers
from gacli.tasks.class_weights import class_counts
from gacli.tasks.classification import Classification
from gacli.tasks.head import classifier_head, find_head
from gacli.tasks.predictor import Predictor


class Tagging(Classification):
    target_codec = Tags
    lists_mistakes = predicts_folds = False

    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        if len(problem.target_shape) != 1:
            raise UserError(
                "task=tagging needs a row of tags for each text, as dataset=tagged_text gives. For "
                "one label each, set task=classification."
            )
        objective = super().objective(outputs, problem)
        if not (scheme := Scheme.of(problem.class_names)):
            return objective
        names = TaggingConfig.whole_set_metrics
        return replace(
            objective, score_whole_set=partial(entity_scores, scheme), whole_set_metrics=names
        )

    def keep(self, outputs: Sequence[Output], targets: Any, predictions: Any) -> tuple:
        """The true and the likeliest tags, at their full length however the texts were trimmed."""
        (output,) = outputs
        logits = classifier_head(output.spec, output.problem).logits(predictions)
        likeliest = tf.argmax(logits[..., : output.problem.classes], -1, output_type=tf.int32)
        (length,) = output.problem.target_shape
        padding = [[0, 0], [0, length - tf.shape(targets)[1]]]
        return tuple(
            tf.ensure_shape(tf.pad(tags, padding, constant_values=IGNORED_LABEL), (None, length))
            for tags in (tf.cast(targets, tf.int32), likeliest)
        )

    def whole_set(
        self, split: Split, kept: Sequence[Any], run: Callable[[Split], Sequence[Any]]
    ) -> Sequence[Any]:
        """All the labelled words' tags in a row, with -1 between one text and the next."""
        if not kept:
            return kept
        is_word = kept[0] != IGNORED_LABEL
        texts = split.texts if isinstance(split, Windows) else np.arange(split.size)
        edges = np.flatnonzero(np.diff(np.repeat(texts, is_word.sum(axis=1)))) + 1
        return [np.insert(tags[is_word], edges, IGNORED_LABEL) for tags in kept]

    def guess(self, output: Output, targets: np.ndarray) -> Guess | None:
        if not Scheme.of(output.problem.class_names):
            return super().guess(output, targets)
        counts = class_counts(targets, output.problem.classes or 0)
        shares = np.maximum(counts, 0.5) / np.maximum(counts, 0.5).sum()

        def score(tags: np.ndarray) -> dict[str, float]:
            tags = tags[tags != IGNORED_LABEL]
            scores = {"accuracy": float(np.mean(tags == shares.argmax()))}
            config = self.config
            is_plain = not (config.class_weights or config.label_smoothing)
            return {"loss": float(-np.log(shares[tags]).mean())} | scores if is_plain else scores

        return Guess("the commonest tag", score=score)

    def report(self, output: Output, notify: Notify) -> Report | None:
        scheme = Scheme.of(output.problem.class_names)
        if not (scheme and find_head(output.spec, output.problem)):
            return super().report(output, notify)
        return Report(partial(_by_type, scheme))


def entity_scores(scheme: Scheme, true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """An entity is right only if its type and both its ends are. All types are pooled."""
    return _scores(*_count_entities(scheme, true, predicted).sum(axis=1).tolist())


def _by_type(scheme: Scheme, true: np.ndarray, predicted: np.ndarray) -> ClassFigures:
    counts = _count_entities(scheme, true, predicted).T.tolist()
    return ClassFigures(
        per_label=[
            {"label": name, **_scores(*own), "support": own[1]}
            for name, own in zip(scheme.types, counts, strict=True)
        ]
    )


def _count_entities(scheme: Scheme, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Rows of the right, the true and the predicted entities, with a column for each type."""
    found = [scheme.entities(tags) for tags in (true, predicted)]
    distinct, copies = np.unique(np.concatenate(found), axis=0, return_counts=True)
    groups = [distinct[copies == 2], *found]
    return np.stack([np.bincount(one[:, 2], minlength=len(scheme.types)) for one in groups])


def _scores(right: int, true: int, predicted: int) -> dict[str, float]:
    """A ratio with nothing to count is 0, as in seqeval."""
    return {
        "f1": 2 * right / max(true + predicted, 1),
        "precision": right / max(predicted, 1),
        "recall": right / max(true, 1),
    }


class SpanWriter(Predictor):
    """Writes a record for each text, with its spans."""

    def write(self) -> int:
        codec, request = self.trained.codec, self.request
        if not isinstance(codec, TaggedTextCodec):
            if request.options:
                raise UserError("--column names the texts to tag, and this run read no texts.")
            return super().write()
        records = one_by_one(self._records(codec))
        if ids := codec.ids(Path(request.source), request.id_column):
            records = with_ids(records, *ids)
        return write_records(records, request.destination)

    def _records(self, codec: TaggedTextCodec) -> Iterator[Record]:
        texts = codec.read_texts(Path(self.request.source), self.request.options.get("column"))
        tokenized = list(map(codec.find_words, texts))
        windows, names = codec.windows(tokenized), codec.info.class_names or ()
        results = zip(windows, self.results(codec.inputs(texts, windows)), strict=True)
        counts = np.bincount([window.text for window in windows], minlength=len(texts))
        scheme = Scheme.of(names)
        for text, (_, words, _), count in zip(texts, tokenized, counts, strict=True):
            rows = [np.empty((0, len(names)), np.float32)]
            for _ in range(count):
                window, (_, decoded) = next(results)
                rows.append(decoded["probabilities"][window.anchors, : len(names)])
            yield as_record(text, words, np.concatenate(rows), names, scheme)


def as_record(
    text: Text,
    words: np.ndarray,
    probabilities: np.ndarray,
    names: Sequence[str],
    scheme: Scheme | None,
) -> Record:
    """Without a scheme, each word is a span."""
    tags, chances = probabilities.argmax(axis=1), probabilities.max(axis=1)
    if scheme:
        found = [(first, end, scheme.types[one]) for first, end, one in scheme.entities(tags)]
    else:
        found = [(index, index + 1, names[tag]) for index, tag in enumerate(tags)]
    spans = []
    for first, after, label in found:
        start, end = int(words[first, 0]), int(words[after - 1, 1])
        probability = as_numbers(chances[first:after].mean())
        span = {"start": start, "end": end, "label": label, "text": text.text[start:end]}
        spans.append(span | {"probability": probability})
    record: Record = {"input": text.name, "text": text.text, "spans": spans}
    if text.words is not None:
        record |= {"words": text.strings(words), "tags": [names[tag] for tag in tags]}
    return record


TASK, PREDICTOR = Tagging, SpanWriter

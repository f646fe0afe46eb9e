"""`dataset=text`: lines, JSON Lines or a table of texts, to model or to classify."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gacli.config.schema.datasets.records import TextConfig
from gacli.data.base import Data, Request
from gacli.data.holdout import Part, hold_out, whole
from gacli.data.labels import SKIP_UNLABELLED, Labels, look_unique, note_near_twins, note_unlabelled
from gacli.data.splits import digest
from gacli.data.text.codec import TextCodec
from gacli.data.text.examples import ReadTexts, as_data
from gacli.data.text.files import TextFormat, read_training_texts
from gacli.errors import UserError


@dataclass(frozen=True)
class Corpus:
    texts: list[str]
    labels: Labels
    notices: list[str]


def open_text(config: TextConfig, request: Request) -> Data:
    targets = request.targets
    if not targets.has_labels and config.label != TextConfig.model_fields["label"].default:
        raise UserError(
            f"dataset.label is set, but task={targets.task} predicts the text itself. "
            "Add task=classification."
        )
    if config.skip_unlabelled and not targets.has_labels:
        raise UserError(f"task={targets.task} reads no labels. Remove dataset.skip_unlabelled.")
    label = config.label if targets.has_labels else None
    train = _read(config.path, config, label, request)
    validation, test = (
        _read(path, config, label, request) if path else None
        for path in (config.validation_path, config.test_path)
    )
    labels = train.store.labels
    parts = hold_out(train, validation, config, request, lambda: labels.values, test=test)

    file_options = config.model_dump(include={"format", "encoding", "input"})
    file_options |= config.model_dump(
        mode="json", include={"delimiter", "header", "columns"}, exclude_defaults=True
    )
    codec = TextCodec.fit(config.sequence_length, request, **file_options)
    info = replace(codec.info, label_name=label, fingerprint=train.fingerprint)
    has_one_class = targets.has_classes and not targets.allows_empty
    if has_one_class and not request.saved and look_unique(labels.values):
        raise UserError(
            f"{labels.place(0)}: '{labels.values[0][:80]}' is one of too many "
            "different labels to be a class. In plain lines the label comes last, unless a "
            "header or dataset.columns names the columns. To predict a number, set "
            "task=regression."
        )
    if label:
        info = targets.fit_labels(info, labels, request.saved)

    def as_texts(part: Part[Corpus]) -> Part[ReadTexts]:
        corpus = part.store
        y = targets.encode_labels(corpus.labels, info) if label else None

        def read(indices: np.ndarray) -> tuple[list[str], np.ndarray | None]:
            return [corpus.texts[i] for i in indices], None if y is None else y[indices]

        return Part(read, part.indices, part.fingerprint)

    files = [part.store for part in (train, validation, test) if part]
    left_out = [notice for file in files for notice in file.notices]
    notices = (*left_out, *note_near_twins(info.class_names or ()), *parts.notices)
    return as_data(
        replace(parts.map(as_texts), notices=notices), codec, info, request, config.cache
    )


def _read(path: Path, config: TextConfig, label: str | None, request: Request) -> Part[Corpus]:
    has_sets = request.targets.allows_empty
    format = replace(TextFormat.from_keys(dict(config), label), lists_labels=has_sets)
    file = read_training_texts(path, format)
    for warning in file.warnings:
        request.warn(warning)
    entries, notices = file.entries, []
    if not entries:
        raise UserError(f"'{path}' has a header, but no lines below it.")
    if not any(entry.text for entry in entries):
        raise UserError(f"Every text in '{path}' is empty. Check dataset.input.")
    if has_sets and not config.skip_unlabelled and any(entry.label for entry in entries):
        entries = [entry._replace(label=entry.label or "") for entry in entries]
    if label and (bare := [entry for entry in entries if entry.label is None]):
        if not config.skip_unlabelled:
            raise UserError(
                f"{file.place(bare[0])}: there is no label. Give it in the column or JSON field "
                f"'{label}' (see dataset.label), or after a tab at the end of a plain line; "
                f"{SKIP_UNLABELLED}."
            )
        notices.append(note_unlabelled(path, len(bare), len(entries)))
        entries = [entry for entry in entries if entry.label is not None]
    fingerprint = digest(*(part for entry in entries for part in (entry.text, entry.label)))
    values = np.array([entry.label for entry in entries], object)
    labels = Labels(values, f"'{path}'", lambda i: file.place(entries[i]))
    corpus = Corpus([entry.text for entry in entries], labels, notices)
    return whole(corpus, len(entries), fingerprint)

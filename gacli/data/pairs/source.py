"""`dataset=pairs`. An example's inputs are its texts' tokens, and its targets are their ids."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gacli.config.schema.datasets.records import PairsConfig
from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.data.base import Data, EncoderTokenizer, Examples, Padding, Request, Split
from gacli.data.holdout import Part, hold_out, whole
from gacli.data.identities import Identities
from gacli.data.labels import listed
from gacli.data.pairs.codec import PairsCodec
from gacli.data.pairs.columns import ANCHORS, POSITIVES, Columns, choose_columns
from gacli.data.pairs.records import Records, read_records
from gacli.data.sheet_header import SheetFormat
from gacli.data.splits import digest, from_reader
from gacli.errors import UserError

DEFAULT_LENGTH = 128


class PairsFile(NamedTuple):
    examples: list[list[str]]
    """Each one's anchor, positive and negatives."""
    columns: Columns
    notices: list[str]


class DistinctTexts:
    """Numbers texts by their tokens, since the model cannot tell apart those that share them."""

    def __init__(self, codec: PairsCodec) -> None:
        self._codec = codec
        self._ids: dict[bytes, int] = {}
        self.tokens: list[np.ndarray] = []
        self.uncut_lengths: list[int] = []

    def id_of(self, text: str) -> int:
        tokens = self._codec.tokenize(text)
        self.uncut_lengths.append(len(tokens))
        key = self._codec.cut(tokens).tobytes()
        if key not in self._ids:
            self._ids[key] = len(self.tokens)
            self.tokens.append(np.frombuffer(key, np.int32))
        return self._ids[key]


def open_pairs(config: PairsConfig, request: Request) -> Data:
    if not isinstance(request.targets, Identities):
        raise request.targets.cannot_use("dataset=pairs has no labels, so it")
    train = _read(config.path, config)
    validation = _read(config.validation_path, config) if config.validation_path else None
    test = _read(config.test_path, config) if config.test_path else None
    files = [part.store for part in (train, validation, test) if part]
    parts = hold_out(
        train, validation, config, request, lambda: np.zeros(len(train.indices)), test=test
    )
    if len(train.indices) == 1 and len(train.store.examples[0]) == 2 and not request.saved:
        raise UserError(f"'{config.path}' has one pair, and so no negative to learn from.")

    anchor = train.store.columns.anchor
    codec = PairsCodec.fit(
        _length(config, request), request, encoding=config.encoding, anchor=anchor
    )
    texts = DistinctTexts(codec)
    width = max(len(example) for file in files for example in file.examples)

    def as_split(part: Part[PairsFile]) -> Split:
        ids = np.full((len(part.indices), width), IGNORED_LABEL, np.int32)
        for row, index in zip(ids, part.indices, strict=True):
            example = part.store.examples[index]
            row[: len(example)] = list(map(texts.id_of, example))

        # The positive stands in for a negative that an example lacks, and counts for nothing.
        filled = np.where(ids == IGNORED_LABEL, ids[:, 1:2], ids)

        def read(rows: np.ndarray) -> Examples:
            tokens = codec.pad([texts.tokens[id] for id in filled[rows].ravel()])
            return tokens.reshape(len(rows), width, -1), ids[rows], None

        lengths = np.array(list(map(len, texts.tokens)))[filled]
        split = from_reader(read, np.arange(len(ids)), part.fingerprint, config.cache)
        return replace(split, padding=Padding(length=codec.length, lengths=lengths))

    splits = parts.splits(as_split)
    notices = [*dict.fromkeys(notice for file in files for notice in file.notices), *parts.notices]
    notices += _note_lengths(np.array(texts.uncut_lengths), codec.length)
    info = replace(codec.info, fingerprint=train.fingerprint)
    return Data(
        **splits,
        info=request.saved or info,
        inputs_per_example=width,
        notices=tuple(notices),
    )


def _length(config: PairsConfig, request: Request) -> int:
    if request.saved:
        (length,) = request.saved.input_shape
        if config.sequence_length not in (None, length):
            raise UserError(f"The run read {length} tokens. Leave dataset.sequence_length as is.")
        return length
    own = request.tokenizer.max_length if isinstance(request.tokenizer, EncoderTokenizer) else None
    return config.sequence_length or own or DEFAULT_LENGTH


def _read(path: Path, config: PairsConfig) -> Part[PairsFile]:
    asked = [name for name in (config.anchor, config.positive, *(config.negatives or ())) if name]
    records = read_records(path, SheetFormat.from_keys(dict(config)), asked, ANCHORS + POSITIVES)
    columns = choose_columns(records, config)
    examples = []
    for index in range(len(records.numbers)):
        anchor = records.text(records.columns[columns.anchor][index], index, columns.anchor)
        negatives = [text for name in columns.negatives for text in _texts(records, index, name)]
        positives = _texts(records, index, columns.positive)
        for positive in positives or [records.text([], index, columns.positive)]:
            examples.append([anchor, positive, *negatives])

    notice = f"Anchors are in '{columns.anchor}' and positives in '{columns.positive}'"
    if any(len(example) > 2 for example in examples):
        notice += f", with negatives in {listed(columns.negatives)}"
    used = {columns.anchor, columns.positive, *columns.negatives}
    if unused := [name for name in records.columns if name not in used]:
        notice += f". Not used: {listed(unused)}"
    fingerprint = digest(*(digest(*example) for example in examples))
    file = PairsFile(examples, columns, [*records.notices, f"{notice}."])
    return whole(file, len(examples), fingerprint)


def _texts(records: Records, index: int, column: str) -> list[str]:
    """A cell holds a text, or a list of them."""
    cell: Any = records.columns[column][index]
    values = cell if isinstance(cell, list) else [cell]
    return [records.text(value, index, column) for value in values]


def _note_lengths(lengths: np.ndarray, limit: int) -> list[str]:
    longest = lengths.max()
    if longest > limit:
        return [
            f"{(lengths > limit).sum():,} of {len(lengths):,} texts are cut to "
            f"dataset.sequence_length={limit} tokens; the longest has {longest:,}."
        ]
    return []

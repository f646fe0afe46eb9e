"""Which columns hold the anchors, the positives and the negatives."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gacli.config.schema.datasets.records import PairsConfig
from gacli.data.labels import listed
from gacli.data.pairs.records import Records
from gacli.data.sheet_header import match_name, no_such_column
from gacli.errors import UserError

ANCHORS = (
    *("anchor", "query", "question", "sentence1", "sentence_1", "sent0", "text1", "text_1"),
    *("question1", "premise"),
)
POSITIVES = (
    *("positive", "pos", "positives", "answer", "passage", "document", "context", "sentence2"),
    *("sentence_2", "sent1", "text2", "text_2", "question2", "hypothesis"),
)
_NEGATIVE = re.compile(r"(hard[ _-]?)?neg(ative)?s?[ _.-]?\d*", re.IGNORECASE)
_GRADES = ("label", "score", "similarity", "is_duplicate")


class Columns(NamedTuple):
    anchor: str
    positive: str
    negatives: list[str]


def choose_columns(records: Records, config: PairsConfig) -> Columns:
    names = list(records.columns)
    taken = [
        named(records, name)
        for name in (config.anchor, config.positive, *(config.negatives or ()))
        if name is not None
    ]
    if len(set(taken)) < len(taken):
        raise UserError(
            "dataset.anchor, dataset.positive and dataset.negatives name one column twice: "
            f"{listed(taken)}. Give each its own."
        )
    free = [name for name in names if name not in taken]
    anchor = named(records, config.anchor) if config.anchor else _usual(records, free, ANCHORS)
    if config.positive:
        positive = named(records, config.positive)
    else:
        positive = _usual(records, free, POSITIVES)
        _refuse_graded_pairs(records, positive)
    if config.negatives is None:
        return Columns(anchor, positive, [name for name in free if _NEGATIVE.fullmatch(name)])
    return Columns(anchor, positive, [named(records, name) for name in config.negatives])


def named(records: Records, name: str) -> str:
    """The file's own spelling of a column's name."""
    if found := match_name(name, list(records.columns)):
        return found
    raise no_such_column(records.path, name, list(records.columns))


def _usual(records: Records, free: Sequence[str], usual: Sequence[str]) -> str:
    role, found = usual[0], [name for name in free if name.casefold() in usual]
    if own := match_name(role, found):
        return own
    if len(found) > 1:
        raise UserError(
            f"'{records.path}': any of {listed(found)} could be the {role}. Choose one with "
            f"dataset.{role}."
        )
    if not found:
        remedy = f"Name the {role}s' column with dataset.{role}."
        if records.unit == "row":
            remedy += " For a table with no header, set 'dataset.columns=[anchor,positive]'."
        raise no_such_column(records.path, role, list(records.columns), remedy)
    return found[0]


def _refuse_graded_pairs(records: Records, positive: str) -> None:
    """Sets of similarity or entailment have the same columns, but many pairs that do not match."""
    for name, values in records.columns.items():
        is_grade = name.casefold() in _GRADES and len(set(map(str, values))) > 1
        if is_grade and not positive.casefold().startswith("pos"):
            raise UserError(
                f"'{records.path}' grades its pairs in the column '{name}', but dataset=pairs "
                "takes every row for a match. Keep only the rows that match, and set "
                f"dataset.positive={positive}."
            )

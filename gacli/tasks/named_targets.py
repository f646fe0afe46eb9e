"""The target codec of `task=multi_output`: a dict of targets, each read by a codec of its own."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gacli.config.schema.tasks import IGNORED_LABEL, MultiOutputConfig
from gacli.data import checks
from gacli.data.base import Data, DataInfo
from gacli.data.label_sets import LabelSets
from gacli.data.labels import Labels, as_names, listed, look_unique
from gacli.data.splits import target_chunks
from gacli.data.targets import ClassLabels, LabelCodec, Numbers, Request
from gacli.errors import UserError
from gacli.messages import did_you_mean

# What `gacli predict` writes beside the outputs.
RESERVED = ("input", "probabilities")
# Fewer, as in 1, 2, 3 and 4+, are likely to be classes.
NUMBERS_PER_STRAY_TEXT = 10
_BLANK = DataInfo(input_shape=(), input_dtype="")
_LEARNED = ("target_shape", "classes", "class_names", "target_mean", "target_deviation")


def short_name(name: str) -> str:
    """An output's name as its metrics and exported tensors have it."""
    return re.sub(r"\W+", "_", name).strip("_")


class NamedTargets(LabelCodec):
    """Reads a dict of targets. A missing one is -1 among classes, and NaN among numbers."""

    def __init__(self, config: MultiOutputConfig) -> None:
        super().__init__(config.name)
        self._config = config

    def encode_array(self, values: np.ndarray, name: str) -> np.ndarray:
        raise self._needs_names(name)

    def encode_arrays(self, values: Any, name: str) -> dict[str, np.ndarray]:
        if not isinstance(values, Mapping) or not all(map(_is_named_array, values.items())):
            raise self._needs_names(name)
        return {key: self._encode_array(key, one, f"{name}.{key}") for key, one in values.items()}

    def _encode_array(self, output: str, values: np.ndarray, name: str) -> np.ndarray:
        checks.require_numbers(values, name)
        task, missing = self._task_of_array(output, values), np.isnan(values)
        if task != "regression":
            filled = np.where(missing, IGNORED_LABEL, values) if missing.any() else values
            return self._codec(task, output).encode_array(filled, name)
        numbers = Numbers(task).encode_array(np.where(missing, 0, values), name)
        return np.where(missing.reshape(numbers.shape), np.float32("nan"), numbers)

    def complete(self, data: Data, request: Request) -> Data:
        """Describe the arrays of a user's own dataset. A table's columns are described already."""
        if data.info.kind == "table":
            return data
        saved = request.saved
        pieces = [piece for split in data.splits for piece in target_chunks(split)]
        if not isinstance(pieces[0], Mapping):
            raise self._needs_names("The dataset's target")
        self._check_names(pieces[0], saved)
        outputs = {}
        for name, first in pieces[0].items():
            task, known = self._task_of_array(name, first), saved and saved.of_output(name)
            labels = [np.unique(piece[name]) for piece in pieces if task != "regression"]
            seen, info = (
                np.unique(np.hstack([[], *labels])),
                replace(_BLANK, target_shape=first.shape[1:]),
            )
            codec = self._codec(task, name)
            request.refuse_void_label(codec, seen)
            info = codec.fit_arrays(info, seen, known)
            if known and known.target_shape != info.target_shape:
                raise UserError(
                    f"The target '{name}' has shape {info.target_shape}, but the run was trained "
                    f"on shape {known.target_shape}."
                )
            outputs[name] = _entry(task, info)
        return replace(data, info=saved or replace(data.info, target_shape=(), outputs=outputs))

    def fit_labels(self, info: DataInfo, labels: Labels, saved: DataInfo | None) -> DataInfo:
        raise self._needs_names(labels.source)

    def encode_labels(self, labels: Labels, info: DataInfo) -> np.ndarray:
        raise self._needs_names(labels.source)

    def column_has_classes(self, name: str, is_numeric: bool) -> bool:
        task = self._config.output(name).task
        return not is_numeric if task == "auto" else task != "regression"

    def fit_columns(
        self,
        info: DataInfo,
        columns: Mapping[str, Labels],
        rows: np.ndarray,
        saved: DataInfo | None,
    ) -> DataInfo:
        self._check_names(columns, saved)
        if saved:
            return replace(info, outputs=saved.outputs)
        outputs = {name: self._fit_column(name, labels, rows) for name, labels in columns.items()}
        return replace(info, outputs=outputs)

    def _fit_column(self, name: str, labels: Labels, rows: np.ndarray) -> dict[str, Any]:
        present = labels.present
        if not present[rows].any():
            raise UserError(f"{labels.source} is empty in every training row. Check dataset.label.")
        if (task := self._config.output(name).task) == "auto":
            values = labels.values[present]
            are_classes = values.dtype == object or set(np.unique(values)) == {0, 1}
            task = "classification" if are_classes else "regression"
            _refuse_stray_text(name, labels)
        codec, known = self._codec(task, name), _select(labels, present, task)
        if task == "classification" and look_unique(known.values):
            raise UserError(
                f"{labels.source}: {len(set(known.values)):,} different labels in "
                f"{len(known.values):,} rows are too many to be classes. To predict a number, set "
                f"task.outputs.{name}.task=regression."
            )
        info = codec.fit_labels(_BLANK, known, None)
        if task == "regression":
            trains = np.isin(np.flatnonzero(present), rows)
            numbers = codec.encode_labels(known, info)[trains].astype(np.float64)
            mean, deviation = float(numbers.mean()), float(numbers.std()) or 1.0
            info = replace(info, target_mean=mean, target_deviation=deviation)
        return _entry(task, info)

    def encode_columns(self, columns: Mapping[str, Labels], info: DataInfo) -> dict[str, Any]:
        self._check_names(columns, info)
        encoded = {}
        for name, task in info.output_tasks.items():
            labels, codec = columns[name], self._codec(task, name)
            # In a list of labels, an empty cell says that none applies.
            present = labels.present | (task == "multi_label")
            known = codec.encode_labels(_select(labels, present, task), info.of_output(name))
            blank = np.nan if task == "regression" else IGNORED_LABEL
            encoded[name] = np.full((len(present), *known.shape[1:]), blank, known.dtype)
            encoded[name][present] = known
        return encoded

    def strata(self, read_labels: Callable[[], np.ndarray], size: int) -> np.ndarray:
        """Group the examples by the labels that the source offers, if those are classes."""
        labels = read_labels()
        if labels.ndim == 1 and labels.dtype.kind != "f":
            return labels
        answers = np.nan_to_num(labels, nan=IGNORED_LABEL)
        is_yes_or_no = labels.ndim == 1 and np.isin(answers, (IGNORED_LABEL, 0, 1)).all()
        return answers if is_yes_or_no else np.zeros(size)

    def describe(self, info: DataInfo) -> str:
        described = [
            f"'{name}' ({self._codec(task, name).describe(info.of_output(name))})"
            for name, task in info.output_tasks.items()
        ]
        return "; ".join(described).replace("(numbers of shape (1,))", "(a number)")

    def preview(self, target: Any, info: DataInfo) -> str:
        return "; ".join(
            f"{name}: {self._codec(task, name).preview(target[name], info.of_output(name))}"
            for name, task in info.output_tasks.items()
        )

    def _codec(self, task: str, name: str) -> LabelCodec:
        if task == "multi_label":
            return LabelSets(task, self._config.output(name).separator)
        return Numbers(task) if task == "regression" else ClassLabels(task)

    def _task_of_array(self, name: str, values: np.ndarray) -> str:
        if (task := self._config.output(name).task) != "auto":
            return task
        return "regression" if values.dtype.kind == "f" else "classification"

    def _check_names(self, names: Collection[str], saved: DataInfo | None) -> None:
        if saved and set(names) != set(saved.output_tasks):
            raise UserError(
                f"The data's targets are {listed(list(names))}, but the run was trained on "
                f"{listed(list(saved.output_tasks))}."
            )
        for name in self._config.outputs or ():
            if name not in names:
                raise UserError(
                    f"task.outputs.{name} is not one of the data's targets, which are "
                    f"{listed(list(names))}.{did_you_mean(name, names)}"
                )
        taken = {"", *RESERVED}
        for name in names:
            if short_name(name) in taken:
                raise UserError(
                    f"The target '{name}' needs another name. Names must differ in their letters "
                    f"or digits, from one another and from {' and '.join(RESERVED)}."
                )
            taken.add(short_name(name))

    def _needs_names(self, source: str) -> UserError:
        return UserError(
            f"{source} cannot serve task={self.task}, which needs named targets. Use dataset=table "
            "with several columns in dataset.label, or a dataset._target_ whose targets are a dict "
            "of arrays."
        )


def _is_named_array(item: tuple[Any, Any]) -> bool:
    return isinstance(item[0], str) and isinstance(item[1], np.ndarray)


def _entry(task: str, info: DataInfo) -> dict[str, Any]:
    """Make one output's item of `DataInfo.outputs`."""
    learned = {name: getattr(info, name) for name in _LEARNED}
    return {"task": task} | {name: value for name, value in learned.items() if value is not None}


def _refuse_stray_text(name: str, labels: Labels) -> None:
    """Refuse text among numbers. One mistyped price would make a class of every price."""
    cells = set(labels.values) - {""} if labels.values.dtype == object else set()
    texts = {cell for cell in cells if not re.fullmatch(r"[-+]?[\d.,' ]+", cell)}
    if texts and len(cells) > NUMBERS_PER_STRAY_TEXT * len(texts):
        row = next(row for row, cell in enumerate(labels.values) if cell in texts)
        raise UserError(
            f"{labels.place(row)}: '{labels.values[row][:80]}' is not a number, as most of this "
            f"column is. Mend it, or set task.outputs.{name}.task=classification."
        )


def _select(labels: Labels, chosen: np.ndarray, task: str) -> Labels:
    rows = np.flatnonzero(chosen)
    values = labels.values[rows] if task == "regression" else as_names(labels.values[rows])
    return Labels(values, labels.source, lambda index: labels.place(int(rows[index])))

"""The target codec of `task=multi_label`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.data import checks
from gacli.data.base import DataInfo
from gacli.data.labels import Labels, as_names, listed, look_unique
from gacli.data.targets import ClassCodec
from gacli.errors import UserError
from gacli.messages import counted, did_you_mean

# In order of preference, since a name is likelier to hold a comma than a semicolon.
SEPARATORS = ";|,"
# A separator that is this many times rarer than another may be a slip.
STRAY_RATIO = 5
ANSWERS = {
    **dict.fromkeys(("1", "yes", "y", "true", "t"), 1),
    **dict.fromkeys(("0", "no", "n", "false", "f"), 0),
    **dict.fromkeys(("", "-1"), IGNORED_LABEL),
}


class LabelSets(ClassCodec):
    """Gives each example a row with 1 for a label that applies, 0 if not, and -1 if unknown.

    Files give a column for each label, or one column that lists each example's labels.
    """

    def __init__(self, task: str, separator: str | None = None) -> None:
        super().__init__(task)
        self.separator = separator

    def encode_array(self, values: np.ndarray, name: str) -> np.ndarray:
        checks.require_numbers(values, name)
        if values.ndim != 2 or values.shape[1] < 2:
            raise UserError(
                f"{name} has shape {values.shape}, but task={self.task} needs a column for each of "
                "two or more labels. For one class each, use task=classification."
            )
        values = np.where(np.isnan(values), IGNORED_LABEL, values.astype(np.float32))
        remedy = "A label is 1 if it applies, 0 if not, and -1 if that is unknown."
        checks.refuse_values(~np.isin(values, (IGNORED_LABEL, 0, 1)), values, name, remedy)
        return values.astype(np.int32)

    def fit_arrays(self, info: DataInfo, seen: np.ndarray, saved: DataInfo | None) -> DataInfo:
        return replace(info, classes=info.target_shape[0])

    def fit_labels(self, info: DataInfo, labels: Labels, saved: DataInfo | None) -> DataInfo:
        if saved:
            return _with_names(info, _names_in(saved))
        cells = as_names(labels.values)
        separator = self.separator or _find_separator(cells, labels)
        tags = [tag for cell in cells for tag in _split(cell, [separator])]
        if len(names := sorted(set(tags))) < 2 or look_unique(tags):
            raise UserError(
                f"{labels.source} has {counted(len(names), 'different label')} in "
                f"{counted(len(cells), 'example')}, but task={self.task} needs two or more, which "
                "repeat. List an example's labels as in 'cat;dog', or set task.separator."
            )
        return _with_names(
            info, sorted(names, key=int) if all(map(str.isdecimal, names)) else names
        )

    def encode_labels(self, labels: Labels, info: DataInfo) -> np.ndarray:
        columns = {name: index for index, name in enumerate(_names_in(info))}
        unused = [one for one in SEPARATORS if not any(one in name for name in columns)]
        separators = [self.separator] if self.separator else unused
        encoded = np.zeros((len(labels.values), len(columns)), np.int32)
        for row, cell in enumerate(as_names(labels.values)):
            for tag in _split(cell, separators):
                if tag not in columns:
                    raise UserError(
                        f"{labels.place(row)}: the label '{tag[:80]}' is not in the training data."
                        f"{did_you_mean(tag[:80], columns)}"
                    )
                encoded[row, columns[tag]] = 1
        return encoded

    def fit_columns(
        self,
        info: DataInfo,
        columns: Mapping[str, Labels],
        rows: np.ndarray,
        saved: DataInfo | None,
    ) -> DataInfo:
        if len(columns) == 1 or saved:
            return self.fit_labels(info, next(iter(columns.values())), saved)
        if self.separator:
            raise UserError(
                "task.separator applies only when one column lists the labels. Drop it."
            )
        for labels in columns.values():
            if set(_answers(labels)) == {1, IGNORED_LABEL}:
                raise UserError(
                    f"{labels.source} has empty cells and never says no. An empty cell means "
                    "unknown, so write 0 where the label does not apply."
                )
        return _with_names(info, list(columns))

    def encode_columns(self, columns: Mapping[str, Labels], info: DataInfo) -> np.ndarray:
        if len(columns) == 1:
            return super().encode_columns(columns, info)
        if set(columns) != set(names := _names_in(info)):
            raise UserError(f"dataset.label must name the run's labels: {listed(names)}.")
        return np.stack([_answers(columns[name]) for name in names], axis=1)

    def describe(self, info: DataInfo) -> str:
        return f"any of {counted(info.classes or 0, 'label')}: {listed(_names_in(info))}"

    def preview(self, target: Any, info: DataInfo) -> str:
        pairs = zip(_names_in(info), target, strict=True)
        shown = [name + "?" * int(value == IGNORED_LABEL) for name, value in pairs if value]
        return ", ".join(shown) or "no label"


def _names_in(info: DataInfo) -> tuple[str, ...]:
    return info.class_names or tuple(map(str, range(info.classes or 0)))


def _with_names(info: DataInfo, names: Sequence[str]) -> DataInfo:
    return replace(info, classes=len(names), class_names=tuple(names), target_shape=(len(names),))


def _find_separator(cells: np.ndarray, labels: Labels) -> str:
    counts = {one: sum(one in cell for cell in cells) for one in SEPARATORS}
    first = next((one for one in SEPARATORS if counts[one]), SEPARATORS[0])
    commonest = max(SEPARATORS, key=counts.__getitem__)
    if counts[commonest] > STRAY_RATIO * counts[first]:
        row = next(row for row, cell in enumerate(cells) if first in cell)
        raise UserError(
            f"{labels.place(row)}: it has a '{first}', but far more cells have a '{commonest}'. "
            "Mend it, or say in task.separator which stands between labels."
        )
    return first


def _split(cell: str, separators: Sequence[str]) -> list[str]:
    """Find the labels in a cell, which may be a list as pandas or JSON writes one."""
    if cell[:1] + cell[-1:] == "[]":
        items = re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,'"][^,]*)""", cell[1:-1])
        parts = ["".join(groups) for groups in items]
    else:
        parts = re.split("|".join(map(re.escape, separators)), cell) if separators else [cell]
    return [tag for part in parts if (tag := part.strip())]


def _answers(labels: Labels) -> np.ndarray:
    cells = as_names(labels.values)
    answers = [ANSWERS.get(cell.casefold()) for cell in cells]
    if None in answers:
        row = answers.index(None)
        raise UserError(
            f"{labels.place(row)}: '{cells[row][:80]}' is not 1 or 0, yes or no, or true or false. "
            "For columns of other classes or of numbers, set task=multi_output."
        )
    return np.array(answers, np.int32)

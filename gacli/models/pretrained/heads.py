"""Keeps a published classifier's last layer where its labels fit the data's."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from gacli.errors import UserError
from gacli.models.pretrained.weights import StoredWeights
from gacli.models.spec import Problem

LABELS_SHOWN = 5


def check_one_label(problem: Problem) -> None:
    if len(problem.output_shape) > 1:
        raise UserError(
            "model=hub predicts one class or one row of numbers per example, but a target has "
            f"shape {problem.target_shape}. Add your own head, through model._target_."
        )


def labels_of(config: Mapping[str, Any]) -> list[str]:
    """The names of a classifier's outputs, from the config of `transformers` or timm."""
    names = config.get("id2label") or {}
    return [str(names[index]) for index in sorted(names, key=int)] or config.get("label_names", [])


def matching_outputs(labels: Sequence[str], count: int, problem: Problem) -> list[int] | None:
    """For each output that `problem` needs, the one of `count` published outputs that gives it.

    Named classes match by name, in any order and letter case. Numbered classes match by number, if
    there are as many. A regression matches a single output. None means that the head does not fit.
    """
    if problem.outputs or problem.vector_size:
        return None
    (size,) = problem.output_shape
    if problem.classes is None and not problem.class_names:
        return [0] if size == count == 1 else None
    names = problem.names_of(size)
    for spell in (str, str.casefold):
        published = list(map(spell, labels))
        if len(labels) == count and all(published.count(spell(name)) == 1 for name in names):
            return [published.index(spell(name)) for name in names]
    return list(map(int, names)) if set(names) == set(map(str, range(count))) else None


def load_head(
    head: keras.layers.Dense,
    stored: StoredWeights,
    module: str,
    labels: Sequence[str],
    problem: Problem,
) -> list[str]:
    """Give `head` the weights of the stored `module` if they fit, and return what to tell."""
    if f"{module}.weight" not in stored:
        return []
    weight, bias = (
        stored.read(f"{module}.{part}").astype(np.float32) for part in ("weight", "bias")
    )
    rows = matching_outputs(labels, len(weight), problem)
    if rows is None or weight[0].size != head.kernel.shape[0]:
        shown = ", ".join(labels[:LABELS_SHOWN]) + (", …" if len(labels) > LABELS_SHOWN else "")
        outputs = f"{len(weight):,} outputs{f' ({shown})' if labels else ''}"
        return [f"The published head's {outputs} are not the data's, so the model gets a new head."]
    kernel, bias = weight.reshape(len(weight), -1)[rows].T, bias[rows]
    if problem.target_deviation:  # The layer after the head scales to the targets' units.
        kernel = kernel / problem.target_deviation
        bias = (bias - (problem.target_mean or 0)) / problem.target_deviation
    head.kernel.assign(kernel)
    head.bias.assign(bias)
    return ["The model keeps its published head, whose outputs are the data's."]

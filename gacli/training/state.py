"""Everything that a run must remember, as plain arrays and JSON."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.update import Update
from gacli.errors import UserError

Arrays = dict[str, np.ndarray]


@dataclass
class Position:
    """How far the run has come. The step alone says where in the data that is."""

    step: int = 0
    examples: int = 0
    skipped_steps: int = 0
    epoch_loss_sum: float = 0.0
    epoch_examples: int = 0
    scored_step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest value of each."""
    best_score: float | None = None
    best_step: int | None = None
    score_to_beat: float | None = None
    """Early stopping's own best, which moves only by more than `min_delta`."""
    validations_without_gain: int = 0
    stopped_early: str | None = None
    """Why the run ended before its last step."""
    split_invariant: bool = True
    data: dict[str, str | None] = field(default_factory=dict)
    """Each split's fingerprint."""
    blueprint: dict[str, Any] = field(default_factory=dict)
    """The settings of the user's own model."""
    callbacks: list[dict[str, Any]] = field(default_factory=list)
    """The state of the user's callbacks."""

    def to_array(self) -> np.ndarray:
        return np.frombuffer(json.dumps(asdict(self)).encode(), np.uint8)

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        return cls(**json.loads(array.tobytes()))


class Variables:
    """The variables of a run, under names that no layout changes."""

    def __init__(
        self,
        model: keras.Model,
        update: Update,
        metrics: Sequence[keras.Metric],
        strategy: tf.distribute.Strategy,
    ) -> None:
        self._strategy = strategy
        self._mirrored = _numbered("model", model.variables)
        self._mirrored |= _numbered("optimizer", update.optimizer.variables)
        self._mirrored |= _numbered("loss_scale", update.scale_variables)
        self._summed = {
            name: variable
            for metric in metrics
            for name, variable in _numbered(f"metrics/{metric.name}", metric.variables).items()
        }

    def read_metrics(self) -> Arrays:
        """This sums over all replicas, so every worker must call it."""
        return {name: variable.numpy() for name, variable in self._summed.items()}

    def read_weights(self) -> dict[str, tf.Tensor]:
        """Tensors share the variables' memory, where arrays would copy it."""
        return {name: tf.convert_to_tensor(v.value) for name, v in self._mirrored.items()}

    def write(self, arrays: Arrays) -> None:
        others = ("metrics/", "callbacks/", "position")
        saved = {name: a.shape for name, a in arrays.items() if not name.startswith(others)}
        if saved != {name: tuple(variable.shape) for name, variable in self._mirrored.items()}:
            raise UserError(
                "The model or optimizer does not have the weights that the checkpoint holds. "
                "Put its file or code back as it was, or start a new run."
            )
        for name, variable in self._mirrored.items():
            variable.assign(arrays[name])
        holds_first_replica = self._strategy.extended.should_checkpoint
        for name, variable in self._summed.items():
            for place, copy in enumerate(self._strategy.experimental_local_results(variable.value)):
                keeps_total = name in arrays and holds_first_replica and place == 0
                copy.assign(arrays[name] if keeps_total else tf.zeros_like(copy))


def _numbered(prefix: str, variables: Sequence[keras.Variable]) -> dict[str, keras.Variable]:
    return {f"{prefix}/{place}": variable for place, variable in enumerate(variables)}


def weights_digest(model: keras.Model) -> str:
    hasher = hashlib.sha256()
    for weight in model.weights:
        hasher.update(weight.numpy().tobytes())
    return hasher.hexdigest()[:16]


def metric_results(metrics: Sequence[keras.Metric]) -> dict[str, float]:
    results: dict[str, Any] = {}
    for metric in metrics:
        result = metric.result()
        results |= result if isinstance(result, dict) else {metric.name: result}
    return {name: float(np.mean(value)) for name, value in results.items()}


@contextmanager
def set_aside(metrics: Sequence[keras.Metric], strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Start the metrics afresh for a while, then go on with their running sums."""
    variables = [variable.value for metric in metrics for variable in metric.variables]
    copies = [
        copy for variable in variables for copy in strategy.experimental_local_results(variable)
    ]
    running = [copy.numpy() for copy in copies]
    for metric in metrics:
        metric.reset_state()
    yield
    for copy, value in zip(copies, running, strict=True):
        copy.assign(value)

"""The distance between two runs' recorded weights or gradients."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

LIMIT = 1e-4

Recording = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Drift:
    overall: float
    by_layer: Mapping[str, float]
    """Each layer's distance over the whole model's movement, so the squares add up."""

    @property
    def is_within_limit(self) -> bool:
        return self.overall <= LIMIT

    def worst(self, count: int) -> list[tuple[str, float]]:
        return sorted(self.by_layer.items(), key=lambda item: -item[1])[:count]


def weight_drift(run: Recording, reference: Recording) -> Drift:
    """‖w − w_ref‖ / ‖w_ref − w_start‖."""
    return _drift(
        (name, run[name], reference[name], reference[name.replace("end/", "start/", 1)])
        for name in reference
        if name.startswith("end/")
    )


def gradient_drift(run: Recording, reference: Recording, worst: bool = False) -> Drift:
    """The relative distance of the gradients, at the median step or the `worst`.

    In float32, rounding may flip a ReLU or a maximum at an odd step. A fault shows at every step.
    """
    by_step = [
        _drift(
            (name, run[name], reference[name], np.zeros(()))
            for name in reference
            if name.startswith(f"gradient {step}/")
        )
        for step in range(int(reference["steps"]))
    ]
    chosen = (max if worst else statistics.median_low)([drift.overall for drift in by_step])
    return next(drift for drift in by_step if drift.overall == chosen)


def _drift(arrays: Iterable[tuple[str, np.ndarray, np.ndarray, np.ndarray]]) -> Drift:
    apart: dict[str, float] = defaultdict(float)
    moved = 0.0
    for name, value, reference, start in arrays:
        reference = reference.astype(np.float64)
        apart[name.split("/", 2)[2]] += float(np.sum(np.square(value - reference)))
        moved += float(np.sum(np.square(reference - start)))

    def ratio(squared: float) -> float:
        return math.sqrt(squared / moved) if moved else math.inf if squared else 0.0

    return Drift(ratio(sum(apart.values())), {layer: ratio(part) for layer, part in apart.items()})

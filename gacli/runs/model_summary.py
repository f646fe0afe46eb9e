"""A run's `layers.json`: each layer's name, kind, output shape and number of weights."""

import math
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError


class LayerRow(BaseModel):
    name: str
    kind: str
    output: str
    parameters: int
    trained: int


class ModelSummary(BaseModel):
    layers: list[LayerRow]
    parameters: int
    """The model's total, which is below the layers' sum where they share weights."""
    trained: int

    @classmethod
    def of(cls, model: Any) -> Self:
        """Summarise a built Keras model."""
        rows = [
            LayerRow(
                name=layer.name,
                kind=type(layer).__name__,
                output=_output_shapes(layer),
                **_counts(layer),
            )
            for layer in model.layers
        ]
        return cls(layers=rows, **_counts(model))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read the file, or return None if it is absent or damaged. A report can do without it."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return None


def _counts(layer: Any) -> dict[str, int]:
    groups = {"parameters": layer.weights, "trained": layer.trainable_weights}
    return {name: sum(math.prod(one.shape) for one in group) for name, group in groups.items()}


def _output_shapes(layer: Any) -> str:
    """A layer's output shapes without the batch axis. They are unknown in a subclassed model."""
    output = getattr(layer, "output", [])
    several = output.values() if isinstance(output, dict) else output
    tensors = [output] if hasattr(output, "shape") else several
    shapes = (tensor.shape[1:] for tensor in tensors if hasattr(tensor, "shape"))
    return ", ".join(" × ".join(str(size or "any") for size in shape) for shape in shapes)

"""The `model` and `task` groups."""

from typing import Literal

from pydantic import Field

from gacli.config.section import Section


class ModelConfig(Section):
    """The keys that every model has."""

    target: str = Field(alias="_target_")
    """The function that builds the model."""


class TaskConfig(Section):
    name: Literal["classification", "regression", "language_model"] = "classification"
    """What is predicted, which decides the default loss and metrics."""


# The schema of each built-in `_target_`.
SCHEMAS: dict[str, type[ModelConfig]] = {}

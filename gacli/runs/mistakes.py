"""A run's `mistakes.json`: a classifier's confusion matrix, and its examples of highest loss."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from gacli.runs.files import replacing

PNG_ADDRESS = "data:image/png;base64,"


class Example(BaseModel):
    name: str
    """The example's id, file or row, or else its number in the split."""
    text: str | None = None
    image: Annotated[str, Field(pattern=rf"^{PNG_ADDRESS}[A-Za-z0-9+/=]+$")] | None = None
    label: str
    predicted: str
    confidence: float
    """The probability of the predicted class."""
    loss: float
    """The plain cross-entropy of the label."""

    @property
    def is_wrong(self) -> bool:
        return self.predicted != self.label


class OutputMistakes(BaseModel):
    name: str | None = None
    """Set when the model has several outputs."""
    class_names: list[str]
    confusion: list[list[NonNegativeInt]]
    """A row per true class and a column per predicted one. Empty if there are too many."""
    worst: list[Example]
    """The highest loss comes first."""

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        sizes = {len(self.class_names), len(self.confusion), *map(len, self.confusion)}
        if self.confusion and len(sizes) > 1:
            raise ValueError("The matrix needs a row and a column for each class.")
        return self


class Mistakes(BaseModel):
    model: str
    """The name of the file that holds the model."""
    split: Literal["training", "validation"]
    examples: int
    """How many of the split's examples were scored."""
    split_size: int
    outputs: list[OutputMistakes]

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read the file. If it is absent or damaged give None, as a report is whole without it."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, path: Path) -> None:
        with replacing(path) as scratch:
            scratch.write_text(self.model_dump_json() + "\n", "utf-8")

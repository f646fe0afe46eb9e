"""The keys that every dataset has, and the types that their keys share."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from gacli.config.schema.augment import AugmentConfig
from gacli.config.schema.models import one_or_many
from gacli.config.schema.section import Rate, Section, Seed, Target, Whole
from gacli.config.schema.tags import Recipe
from gacli.errors import UserError
from gacli.messages import did_you_mean


def _refuse_urls(path: Any) -> Any:
    if isinstance(path, str) and "://" in path:
        raise ValueError("Data is read from local disks. Download or mount it first.")
    return path


def _as_text(name: Any) -> Any:
    """YAML reads a column called 2024 as a number."""
    return str(name) if type(name) is int else name


DEFAULT_FOLDS = 5
# The keys in each of these are different ways to choose one split.
_EXCLUSIVE = (
    ("validation_path", "validation_split", "validation_fraction", "fold"),
    ("test_path", "test_split", "test_fraction"),
)

Location = Annotated[Path, BeforeValidator(_refuse_urls)]
Name = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(one_or_many)]
Cache = bool | Literal["auto"]


class DatasetConfig(Section):
    """The keys that every dataset has."""

    target: Recipe[str] = Field(alias="_target_")
    """The function that opens the data."""
    shuffle: Recipe[bool] = True
    """Visit the examples in a new order each epoch."""
    drop_remainder: Recipe[bool] = False
    """Leave out each epoch's short last batch."""
    validation_fraction: Recipe[Rate | None] = None
    """The share of the training data to validate on; 0 for no validation."""
    test_fraction: Recipe[Rate | None] = None
    """The share of the training data to keep for the final test."""
    fold: Recipe[Whole | None] = None
    """The fold to validate on, from 0."""
    folds: Recipe[Annotated[int, Field(ge=2)] | None] = None
    """The number of folds; by default 5."""
    split_seed: Recipe[Seed | None] = None
    """Seeds the splits and folds; by default `seed` does."""
    legacy_reading: Recipe[bool] = False
    """Read and split the data as gacli 0.1 did, mistakes included."""
    augment: AugmentConfig = AugmentConfig()

    @property
    def fold_count(self) -> int:
        return self.folds or DEFAULT_FOLDS

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        # A user's function may take these keys itself, so they are checked once it is known.
        if not isinstance(self, Target) and (conflict := self.split_conflict()):
            raise ValueError(conflict)
        return self

    def split_conflict(self) -> str | None:
        """Why the keys of the splits do not fit together, if they do not."""
        for keys in _EXCLUSIVE:
            given = [key for key in keys if key in type(self).model_fields]
            if len(given := [key for key in given if getattr(self, key) is not None]) > 1:
                return f"Set dataset.{given[0]} or dataset.{given[1]}, not both."
        if (self.validation_fraction or 0) + (self.test_fraction or 0) >= 1:
            return (
                "dataset.validation_fraction and dataset.test_fraction leave nothing to train on. "
                "Lower one."
            )
        if self.folds and self.fold is None:
            return (
                "dataset.folds is set, but no fold is chosen. Cross-validate with "
                f"-m 'dataset.fold=range({self.folds})', or set one dataset.fold."
            )
        if self.fold is not None and self.fold >= self.fold_count:
            return (
                f"dataset.fold is {self.fold}, but {self.fold_count} folds are numbered 0 to "
                f"{self.fold_count - 1}. Lower it, or raise dataset.folds."
            )
        return None


def require_path(key: str, path: Path, kind: Literal["file", "folder"]) -> None:
    try:
        if path.is_dir() if kind == "folder" else path.is_file():
            return
        if path.exists():
            raise UserError(f"dataset.{key} must be a {kind}, and '{path}' is not one.")
        siblings = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    except OSError as error:
        raise UserError(f"dataset.{key}: cannot read '{path}': {error.strerror}.") from error
    hint = did_you_mean(path.name, siblings)
    raise UserError(f"dataset.{key}: the {kind} '{path}' does not exist.{hint}")

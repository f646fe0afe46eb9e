"""Datasets of arrays and of Python objects."""

from contextlib import suppress
from typing import Literal

from pydantic import ConfigDict

from gacli.config.schema.datasets.base import (
    Cache,
    DatasetConfig,
    Location,
    require_path,
)
from gacli.config.schema.section import Target
from gacli.config.schema.tags import Layout, Recipe
from gacli.errors import UserError


class ArraysConfig(DatasetConfig):
    path: Recipe[Location]
    """An `.npz` file, or a folder of `.npy` files."""

    def check_files(self) -> None:
        with suppress(UserError):
            return require_path("path", self.path, "folder")
        require_path("path", self.path, "file")


class CustomDatasetConfig(DatasetConfig, Target):
    """A user's `_target_`. Every key that is not listed here is one of its arguments."""

    model_config = ConfigDict(extra="allow")

    cache: Layout[Cache] = "auto"
    """Hold the examples in memory, or make them per batch. `auto` holds up to 160 MB."""
    batched: Recipe[bool | Literal["auto"]] = "auto"
    """Whether each element of a dataset or sequence is a batch."""


class PickledDataConfig(CustomDatasetConfig):
    model_config = ConfigDict(extra="forbid")

    path: Recipe[Location]
    """The pickle that `gacli.train` wrote of its data."""

    def check_files(self) -> None:
        require_path("path", self.path, "file")

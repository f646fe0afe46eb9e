"""The `dataset` group."""

from typing import Annotated

from pydantic import Field

from gacli.config.section import Section


class AugmentConfig(Section):
    flip: bool = False
    """Mirror half of the training images left to right."""
    crop_padding: Annotated[int, Field(ge=0)] = 0
    """Pad each side with this many zero pixels, then crop at random back to size."""


class DatasetConfig(Section):
    """The keys that every dataset has."""

    target: str = Field(alias="_target_")
    """The function that opens the data."""
    shuffle: bool = True
    """Visit the examples in a new order each epoch; `false` keeps the stored order."""
    drop_remainder: bool = False
    """Leave out each epoch's short last batch."""
    augment: AugmentConfig = AugmentConfig()


# The schema of each built-in `_target_`.
SCHEMAS: dict[str, type[DatasetConfig]] = {}

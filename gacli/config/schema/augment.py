"""The `dataset.augment` section."""

from typing import Annotated

from pydantic import Field, field_validator

from gacli.config.schema.section import MAX_PIXELS, Section, Target
from gacli.config.schema.tags import Needs, Recipe

Share = Annotated[float, Field(ge=0, le=1)]
Alpha = Annotated[float, Field(ge=0, le=1000)]
# Inception's recipe, which torchvision and timm follow.
USUAL_CROP_AREAS = (0.08, 1.0)


class AugmentConfig(Section):
    flip: Recipe[bool] = False
    """Mirror half of the training images left to right."""
    crop_padding: Recipe[Annotated[int, Field(ge=0, le=MAX_PIXELS)]] = 0
    """Pad each side with this many zero pixels, then crop at random back to size."""
    resized_crop: Recipe[bool | Share | tuple[Share, Share]] = False
    """Crop at random and enlarge back to size. It takes the least share of the area to keep, or
    `[least,most]`; `true` is `[0.08,1]`."""
    rotation: Recipe[Annotated[float, Field(ge=0, le=180)]] = 0
    """Turn by up to this many degrees either way."""
    color_jitter: Recipe[Share] = 0
    """Multiply brightness, contrast and saturation by factors up to this far from 1."""
    hue: Recipe[Annotated[float, Field(ge=0, le=0.5)]] = 0
    """Shift the hue by up to this share of the colour circle either way."""
    erasing: Recipe[Share] = 0
    """The chance that a box of 2% to 33% of an image is set to 0."""
    mixup: Recipe[Alpha] = 0
    """Blend each example with another of its step, by a Beta draw with this alpha."""
    cutmix: Recipe[Alpha] = 0
    """Paste in a box of another example, with this alpha. Beside `mixup`, each example gets one of
    the two."""
    mix_probability: Annotated[Recipe[Share], Needs("mixup", 0.2, unless="cutmix")] = 1.0
    """The chance that an example gets mixup or CutMix."""
    function: Recipe[Target | None] = None
    """A `_target_` from one example's `(inputs, target, seed)` to `(inputs, target)`."""

    @field_validator("resized_crop")
    @classmethod
    def _require_a_range(cls, areas: bool | float | tuple[float, float]) -> object:
        if isinstance(areas, tuple) and not 0 < areas[0] <= areas[1]:
            raise ValueError("Give the least share of the area first, above 0, as in [0.5,1].")
        if areas == 1 and areas is not True:
            raise ValueError("That always keeps the whole image. Give a smaller share, or true.")
        return areas

    @property
    def crop_areas(self) -> tuple[float, float] | None:
        if isinstance(self.resized_crop, tuple):
            return self.resized_crop
        if self.resized_crop is True:
            return USUAL_CROP_AREAS
        return (self.resized_crop, 1.0) if self.resized_crop else None

    @property
    def mixes(self) -> bool:
        return bool((self.mixup or self.cutmix) and self.mix_probability)

    def in_use(self, keys: str) -> list[str]:
        """The full names of those of the keys that are on."""
        return [f"dataset.augment.{key}" for key in keys.split() if getattr(self, key)]

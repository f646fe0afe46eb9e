"""A run's `overlays.png`: a few images with their masks, and a legend in the file's metadata."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from PIL import Image, PngImagePlugin
from pydantic import BaseModel, Field

if TYPE_CHECKING:
    import numpy as np

Split = Literal["training", "validation"]


class Caption(BaseModel):
    legend: dict[str, Annotated[str, Field(pattern=r"^#[0-9a-f]{6}$")]]
    """The colour of each class in the picture."""
    split: Split


@dataclass(frozen=True)
class Overlays:
    png: bytes
    caption: Caption

    @classmethod
    def of(cls, pixels: "np.ndarray", legend: dict[str, str], split: Split) -> Self:
        caption = Caption(legend=legend, split=split)
        file, notes = io.BytesIO(), PngImagePlugin.PngInfo()
        notes.add_itxt("caption", caption.model_dump_json())
        # With 256 colours, photos take a third of the space.
        Image.fromarray(pixels).quantize().save(file, "PNG", pnginfo=notes)
        return cls(file.getvalue(), caption)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read the picture. Return None if it is absent or damaged: a report can do without."""
        try:
            with Image.open(path, formats=["PNG"]) as image:
                return cls(path.read_bytes(), Caption.model_validate_json(image.info["caption"]))
        except (OSError, ValueError, KeyError, Image.DecompressionBombError):
            return None

    @property
    def address(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()

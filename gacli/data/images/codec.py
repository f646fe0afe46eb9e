"""The codec of images: one size and one number of channels for a whole run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from gacli.config.schema.datasets.images import ImagesConfig
from gacli.data import numpy_files
from gacli.data.base import DataInfo
from gacli.data.codec import Codec, NewInputs, Notify
from gacli.data.images.decoding import FORMATS, MAX_PIXELS, Shape
from gacli.data.images.files import is_image, read_image, walk
from gacli.errors import UserError

LARGEST_DEFAULT_SIDE = 224


class ImageCodec(Codec):
    serving_name = "images"

    @classmethod
    def fit(cls, natural: Shape, config: ImagesConfig, saved: DataInfo | None) -> Self:
        """Take the size and channels from the config, else from the run, else from the data."""
        if saved and len(saved.input_shape) != 3:
            raise UserError(
                f"The run was trained on inputs of shape {saved.input_shape}, not images."
            )
        usual = saved.input_shape if saved else natural
        size = config.image_size or usual[:2]
        height, width = (size, size) if isinstance(size, int) else size
        if height * width > MAX_PIXELS:
            raise UserError(f"dataset.image_size is over the limit of {MAX_PIXELS:,} pixels.")
        shape = (height, width, config.channels or usual[2])
        return cls(DataInfo(kind="images", input_shape=shape, input_dtype="float32"))

    @property
    def shape(self) -> Shape:
        height, width, channels = (*self.info.input_shape, 1)[:3]
        return height, width, channels

    @property
    def resizing_notice(self) -> str:
        height, width, _ = self.shape
        return f"Resizing images to {height} × {width}; dataset.image_size changes that."

    def describe(self) -> str:
        height, width, channels = self.shape
        return f"{'grey' if channels == 1 else 'colour'} images of {height} × {width}"

    def encode(self, raw: Sequence[str]) -> np.ndarray:
        """Decode the files at these paths to uint8."""
        pixels = np.stack([read_image(path, self.shape) for path in raw])
        return pixels.reshape(-1, *self.info.input_shape)

    def read(self, path: Path, notify: Notify) -> NewInputs:
        if path.suffix.lower() in numpy_files.SUFFIXES:
            return numpy_files.read_new_arrays(path, self.info, "uint8")
        files = list(map(str, filter(is_image, walk(path)) if path.is_dir() else [path]))
        if not files:
            raise UserError(f"'{path}' holds no {', '.join(FORMATS)} files.")
        return NewInputs(files, lambda indices: self.encode([files[i] for i in indices]))


def typical_shape(shapes: np.ndarray) -> Shape:
    """Return the median size, within a bound, in colour unless every image is grey."""
    size = np.median(shapes[:, :2], axis=0)
    height, width = np.maximum(1, np.round(size * min(1, LARGEST_DEFAULT_SIDE / size.max())))
    return int(height), int(width), int(shapes[:, 2].max())

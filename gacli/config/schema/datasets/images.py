"""Datasets of image files, and those of tfds."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from gacli.config.schema.datasets.base import Cache, DatasetConfig, Location, Name, require_path
from gacli.config.schema.section import Pixels, Size
from gacli.config.schema.tags import Layout, Recipe


class ImagesConfig(DatasetConfig):
    image_size: Recipe[Pixels | tuple[Pixels, Pixels] | None] = None
    """The side, or `[height,width]`, that images are resized to. By default it follows the data."""
    channels: Recipe[Literal[1, 3] | None] = None
    """1 for grey, 3 for colour. By default it follows the data."""
    intensity: Recipe[Literal["auto", "zscore", "dtype"] | tuple[float, float]] = "auto"
    """How values are scaled. `auto` divides 8 bits by 255, and maps the training range of deeper
    images to [0, 1]. `[low,high]` clips to that range, `zscore` uses training's mean and deviation,
    and `dtype` reduces each file to 8 bits by its type's range."""
    strict: Recipe[bool] = True
    """Refuse stacks, animations, extra bands, lossy masks, images of unread formats, and tfds texts
    that are not UTF-8. `false` uses what it can of them."""
    cache: Layout[Cache] = "auto"
    """Hold decoded examples in memory, or stream them from disk. `auto` holds up to 160 MB."""

    @field_validator("intensity")
    @classmethod
    def _require_a_range(cls, given: Any) -> Any:
        if isinstance(given, tuple) and given[0] >= given[1]:
            raise ValueError("Give the lower value first, as in [-160,240].")
        return given


class ImageFolderConfig(ImagesConfig):
    path: Recipe[Location]
    """A folder of class folders, or of `train` and `validation` folders that hold them."""
    test_path: Recipe[Location | None] = None
    """A folder of class folders that the best model is scored on at the end."""
    skip_corrupt: Recipe[bool] = False
    """Leave out images that cannot be decoded, instead of refusing to train."""

    def check_files(self) -> None:
        require_path("path", self.path, "folder")
        if self.test_path:
            require_path("test_path", self.test_path, "folder")


class ImageMasksConfig(ImagesConfig):
    path: Recipe[Location]
    """A folder with `images` and `masks`, or with `train` and `validation` folders of them."""
    images: Recipe[Name | None] = None
    """The folder of images, below `dataset.path` or each split, if its name is not a usual one."""
    masks: Recipe[Name | None] = None
    """The folder of masks, likewise."""
    image_suffix: Recipe[Name | None] = None
    """What ends an image's name before its extension, and not its mask's. Other files are then
    not images."""
    mask_suffix: Recipe[Name | None] = None
    """What ends a mask's name before its extension. Other files are then not masks."""
    skip_unlabelled: Recipe[bool] = False
    """Leave out the images that have no mask, instead of refusing to train."""

    def check_files(self) -> None:
        require_path("path", self.path, "folder")


class SlicedImagesConfig(ImagesConfig):
    train_split: Recipe[str] = "train"
    """The split to train on, or a slice such as `train[:512]` or `train[:80%]`."""
    validation_split: Recipe[str | None] = None
    """The split or slice to validate on. By default `validation` if there is one, else `test`."""
    test_split: Recipe[str | None] = None
    """The split or slice that the best model is scored on at the end."""


class TfdsConfig(SlicedImagesConfig):
    name: Recipe[str | None] = None
    """A set in the tfds catalogue or in `data_dir`, as `name`, `name/config` or `name:version`."""
    data_dir: Recipe[Location | None] = None
    """Where tfds keeps its sets. By default `$TFDS_DATA_DIR`, else `~/tensorflow_datasets`."""
    path: Recipe[Location | None] = None
    """Instead of `name`: the folder of one prepared set, which holds `dataset_info.json`."""
    input: Recipe[str | None] = None
    """The feature to learn from. By default the set's first supervised key."""
    label: Recipe[str | None] = None
    """The feature to predict. By default the set's second supervised key."""
    sequence_length: Recipe[Size] = 128
    """Tokens per example, for text sets."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.name is None) == (self.path is None):
            raise ValueError("Set one of dataset.name and dataset.path (a prepared folder).")
        if self.path and self.data_dir:
            raise ValueError("dataset.path names the set's own folder. Drop dataset.data_dir.")
        return self

    def check_files(self) -> None:
        if self.path:
            require_path("path", self.path, "folder")
        if self.data_dir and self.data_dir.exists():
            require_path("data_dir", self.data_dir, "folder")

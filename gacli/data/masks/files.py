"""Masks that are files, each beside the file of its image."""

from collections.abc import Callable, Sequence

import numpy as np

from gacli.data.base import DataInfo
from gacli.data.images.files import BadImage, read_file
from gacli.data.masks.scan import ScannedMasks, scan_masks
from gacli.data.masks.scheme import Scheme, opened_mask
from gacli.data.splits import digest
from gacli.errors import UserError


def survey_pairs(
    images: list[str],
    masks: list[str],
    of_images: np.ndarray,
    of_masks: np.ndarray,
    announce: Callable[[str], None],
    strict: bool,
) -> ScannedMasks:
    """Find what the masks hold. `of_images` and `of_masks` come from `check_images`."""
    _require_same_sizes(images, masks, of_images["shape"][:, :2], of_masks["shape"][:, :2])
    return scan_masks(
        open_mask=lambda index: opened_mask(read_file(masks[index]), strict),
        place=lambda index: f"'{masks[index]}'",
        count=len(masks),
        fingerprint=digest(of_masks["content"], str(strict)),
        announce=announce,
    )


def read_masks(paths: Sequence[str], info: DataInfo) -> np.ndarray:
    """Return the class of each pixel at the run's size, for masks that have been surveyed."""
    scheme = Scheme.of(info)

    def read(path: str) -> np.ndarray:
        try:
            with opened_mask(read_file(path), strict=False) as mask:
                return scheme.read(mask, info.input_shape[:2])
        except BadImage as error:
            raise UserError(f"Cannot use '{path}': {error}.") from error

    return np.stack(list(map(read, paths)))


def _require_same_sizes(
    images: list[str], masks: list[str], image_sizes: np.ndarray, mask_sizes: np.ndarray
) -> None:
    differing = np.flatnonzero((image_sizes != mask_sizes).any(axis=1))
    if not len(differing):
        return
    first = differing[0]
    (height, width), (mask_height, mask_width) = image_sizes[first], mask_sizes[first]
    remedy = "Save each mask at the size of its image."
    if (height, width) == (mask_width, mask_height):
        remedy = "Each file is first turned by its own EXIF orientation. Turn the mask to match."
    others = f" So it is with {len(differing) - 1:,} more." if len(differing) > 1 else ""
    raise UserError(
        f"'{masks[first]}' is {mask_height} × {mask_width}, but its image '{images[first]}' is "
        f"{height} × {width} (height × width).{others} {remedy}"
    )

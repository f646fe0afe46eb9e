"""A tfds set's images and masks, such as those of `oxford_iiit_pet`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from gacli.config.schema.datasets.base import Cache
from gacli.data import checks
from gacli.data.base import Data, DataInfo, Examples, Request, Split
from gacli.data.holdout import Holdout, Part
from gacli.data.images import decoding
from gacli.data.masks.scan import ScannedMasks, scan_masks
from gacli.data.masks.scheme import Scheme
from gacli.data.masks.values import open_mask
from gacli.data.splits import digest, from_reader
from gacli.data.tfds.features import Feature, Record, parse
from gacli.data.tfds.records import ReadRecords


def as_mask_data(
    parts: Holdout[ReadRecords],
    splits: Sequence[Part[ReadRecords]],
    inputs: Feature,
    label: Feature,
    images: DataInfo,
    request: Request,
    cache: Cache,
) -> Data:
    """`splits` are the set's own, with no example held out."""
    shape, size = images.input_shape, images.input_shape[:2]
    info = replace(
        images, target_shape=size, label_name=label.name, fingerprint=splits[0].fingerprint
    )
    named = zip(("training", "validation", "test"), splits, strict=False)
    surveyed = [_survey(name, part, inputs, label, request) for name, part in named]
    info = _with_own_names(request.targets.fit_masks(info, surveyed, request.saved), label)
    checks.require_like_saved(info, request.saved)
    scheme = Scheme.of(info)

    def image_of(record: Record) -> np.ndarray:
        if inputs.is_encoded_image:  # TensorFlow ignores EXIF, so a set's masks do too.
            return decoding.decode(inputs.strings([record])[0], shape, upright=False)
        return inputs.pixels([record], shape, in_bulk=False)[0]

    def as_split(part: Part[ReadRecords]) -> Split:
        def read(indices: np.ndarray) -> Examples:
            records = parse(part.store(indices))
            masks = [scheme.read(_mask_of(record, label), size) for record in records]
            return np.stack([image_of(record) for record in records]), np.stack(masks), None

        return from_reader(read, part.indices, part.fingerprint, cache, decoding.THREADS)

    return Data(**parts.splits(as_split), info=request.saved or info)


def _mask_of(record: Record, label: Feature) -> Image.Image:
    if label.is_encoded_image:
        return open_mask(label.strings([record])[0])
    numbers = label.numbers([record]).reshape(label.connector.shape[:2])
    return Image.fromarray(numbers.astype(np.uint8 if numbers.dtype.char in "B?" else np.float32))


def _survey(
    split: str, part: Part[ReadRecords], inputs: Feature, label: Feature, request: Request
) -> ScannedMasks:
    def read(index: int) -> Image.Image:
        [record] = parse(part.store(part.indices[index : index + 1]))
        mask, (height, width) = _mask_of(record, label), inputs.connector.shape[:2]
        if not (height and width):
            height, width = decoding.stored_size(inputs.strings([record])[0])
        if (mask.height, mask.width) != (height, width):
            raise decoding.BadImage(
                f"it is {mask.height} × {mask.width}, but its image is {height} × {width}"
            )
        return mask

    return scan_masks(
        read=read,
        place=lambda index: f"'{label.name}' of {split} example {index:,}",
        count=len(part.indices),
        fingerprint=digest(part.fingerprint, inputs.name, label.name),
        announce=request.announce,
    )


def _with_own_names(info: DataInfo, label: Feature) -> DataInfo:
    """A `LabeledImage` names its values, which serves unless `task.classes` has."""
    names = getattr(label.connector, "num_classes", None) and label.connector.names
    values = Scheme.of(info).values
    if not names or max(values) >= len(names) or info.class_names != tuple(map(str, values)):
        return info
    return replace(info, class_names=tuple(names[value] for value in values))

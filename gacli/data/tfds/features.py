"""Choose a tfds set's input and label features, and decode them from records."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError

from gacli.config.schema.datasets.images import TfdsConfig
from gacli.errors import UserError
from gacli.messages import did_you_mean

# The protobuf map from a record's feature names to their values.
Record = Any


def parse(records: list[bytes]) -> list[Record]:
    try:
        return [tf.train.Example.FromString(record).features.feature for record in records]
    except DecodeError as error:
        raise UserError("A record of the tfds set is damaged. Prepare the set again.") from error


@dataclass(frozen=True)
class Feature:
    name: str
    connector: Any

    @property
    def is_text(self) -> bool:
        kinds = (tfds.features.Text, tfds.features.Tensor)
        if not isinstance(self.connector, kinds) or self.connector.shape != ():
            return False
        return np.dtype(self.connector.np_dtype).kind in "OSU"

    @property
    def is_numeric(self) -> bool:
        """Whether it is an array of numbers with a fixed shape."""
        if not isinstance(self.connector, tfds.features.Tensor) or None in self.connector.shape:
            return False
        return np.dtype(self.connector.np_dtype).kind in "biuf"

    @property
    def is_encoded_image(self) -> bool:
        return isinstance(self.connector, tfds.features.Image)

    @property
    def is_image(self) -> bool:
        if not self.is_numeric:
            return self.is_encoded_image
        return self.connector.np_dtype == np.uint8 and self.connector.shape[2:] in ((1,), (3,))

    @property
    def is_mask(self) -> bool:
        if not self.is_numeric:
            return self.is_encoded_image and self.connector.np_dtype != np.float32
        return len(self.connector.shape) >= 2 and self.connector.shape[2:] in ((), (1,))

    def strings(self, records: list[Record]) -> list[bytes]:
        return [record[self.name].bytes_list.value[0] for record in records]

    def numbers(self, records: list[Record]) -> np.ndarray:
        stored = [record[self.name] for record in records]
        kind = stored[0].WhichOneof("kind")
        if kind == "bytes_list":
            rows = [self.connector.decode_example_np(raw) for raw in self.strings(records)]
        else:
            rows = [getattr(values, kind).value[:] for values in stored]
        return np.array(rows, self.connector.np_dtype).reshape(-1, *self.connector.shape)


class Features:
    """A set's features by name. Each `choose` method picks those that one kind of task needs."""

    def __init__(self, builder: Any, config: TfdsConfig, task: str) -> None:
        self._set_name, self._config, self._task = builder.name, config, task
        self._by_name = {feature.name: feature for feature in _flatten(builder.info.features)}
        supervised: Any = builder.info.supervised_keys or (None, None)
        self._default_input, self._default_label = supervised[:2]

    def choose_text(self) -> Feature:
        inputs = self._find("input", self._config.input or self._default_input)
        if not inputs.is_text:
            raise UserError(f"task={self._task} needs text, and '{inputs.name}' is not text.")
        if self._config.label:
            raise UserError(f"task={self._task} predicts the text itself; drop dataset.label.")
        return inputs

    def choose_image_and_mask(self) -> tuple[Feature, Feature]:
        # Many sets with masks have no supervised keys.
        usual = self._default_input or ("image" if "image" in self._by_name else None)
        inputs = self._find("input", self._config.input or usual)
        if not inputs.is_image:
            raise UserError(f"task={self._task} needs images, and '{inputs.name}' is not one.")
        masks = [name for name, one in self._by_name.items() if one.is_mask and one is not inputs]
        mask = _choose_mask(self._set_name, masks, self._config.label, self._default_label)
        return inputs, self._by_name[mask]

    def choose_input_and_label(self) -> tuple[Feature, Feature]:
        inputs = self._find("input", self._config.input or self._default_input)
        if not (inputs.is_text or inputs.is_image or inputs.is_numeric):
            raise UserError(
                f"The feature '{inputs.name}' is not an image, a text or numbers of a fixed shape. "
                f"Set dataset.input to one of: {', '.join(self._by_name)}."
            )
        label = self._find("label", self._config.label or self._default_label)
        if not label.is_numeric:
            hint = " For masks, set task=segmentation." if label.is_mask else ""
            raise UserError(
                f"The feature '{label.name}' is not a class label or numbers of a fixed shape. "
                f"Set dataset.label to one of: {', '.join(self._by_name)}.{hint}"
            )
        return inputs, label

    def _find(self, key: str, name: Any) -> Feature:
        if isinstance(name, str) and name in self._by_name:
            return self._by_name[name]
        problem = f"has no single supervised {key}."
        if isinstance(name, str):
            problem = f"has no feature '{name}'.{did_you_mean(name, self._by_name)}"
        raise UserError(
            f"{self._set_name} {problem} Set dataset.{key} to one of: {', '.join(self._by_name)}."
        )


def _choose_mask(set_name: str, masks: list[str], given: str | None, supervised: Any) -> str:
    """Choose the mask feature. A set's supervised label is often the image's class instead."""
    if (given or supervised) in masks:
        return given or supervised
    likely = [name for name in masks if re.search("mask|segment|annotation|label", name)] or masks
    if len(likely) == 1 and not given:
        return likely[0]
    if not masks:
        raise UserError(f"{set_name} has no masks. Choose another dataset or task.")
    problem = f"has no mask '{given}'" if given else "has several features that may be masks"
    raise UserError(f"{set_name} {problem}. Set dataset.label to one of: {', '.join(masks)}.")


def _flatten(connector: Any, prefix: str = "") -> Iterator[Feature]:
    """Name nested features as their records do: `outer/inner`."""
    if type(connector) is not tfds.features.FeaturesDict:
        yield Feature(prefix, connector)
        return
    for name, child in sorted(connector.items()):
        yield from _flatten(child, f"{prefix}/{name}" if prefix else name)

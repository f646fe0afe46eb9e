"""A dataset from the user's own `_target_`."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from gacli.config.schema.datasets.python import CustomDatasetConfig
from gacli.data import checks
from gacli.data.arrays import ZERO_WEIGHTS, Contents, describe
from gacli.data.base import Data, DataInfo, Examples, Split
from gacli.data.holdout import Part, hold_out, whole
from gacli.data.python_splits import ReadArrays, form_of, index_split, is_stream
from gacli.data.splits import CHUNK_SIZE, Read, chunks, digest, from_reader
from gacli.data.targets import Request, TargetCodec
from gacli.errors import UserError
from gacli.messages import counted

SPLITS = ("train", "validation", "test")
SPLIT_KEYS = ("test_fraction", "fold", "folds", "split_seed")


@dataclass(frozen=True)
class ScannedSplit:
    read: Read
    labels: np.ndarray
    """Each example's class, or 0 where it does not have exactly one."""
    contents: list[Contents]
    has_weight: bool
    """False if it has sample weights, and all are 0."""


def open_custom(config: CustomDatasetConfig, request: Request) -> Data:
    function = config.locate()
    # A function that takes one of these keys makes that split itself.
    own = {key: getattr(config, key) for key in SPLIT_KEYS if _takes(function, key)}
    arguments = config.arguments | {key: value for key, value in own.items() if value is not None}
    config = config.model_copy(update=dict.fromkeys(own))
    if conflict := config.split_conflict():
        raise UserError(conflict)
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"Cannot call dataset._target_ '{config.target}': {error}. "
            "Give its arguments as +dataset.NAME=VALUE."
        ) from error
    returned = function(**arguments)
    if isinstance(returned, Data):
        for key in ("validation_fraction", *SPLIT_KEYS):
            if getattr(config, key) is not None:
                raise UserError(f"'{config.target}' makes its own splits; drop dataset.{key}.")
        return returned
    try:
        return _as_data(_name_splits(returned), config, request)
    except UserError as error:
        raise UserError(f"dataset._target_ '{config.target}': {error}") from error


def _takes(function: Any, key: str) -> bool:
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    return any(one.name == key or one.kind is one.VAR_KEYWORD for one in parameters)


def _name_splits(returned: Any) -> Mapping[str, Any]:
    if isinstance(returned, Mapping):
        if "train" not in returned or set(returned) - {*SPLITS, "class_names"}:
            raise UserError(
                f"it returned the keys {', '.join(map(str, returned))}. "
                "They must be 'train' and, optionally, 'validation', 'test' and 'class_names'."
            )
        return returned
    # What `keras.datasets` and `image_dataset_from_directory(subset="both")` return.
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if is_pair and (
        all(map(is_stream, returned))
        or (isinstance(returned, tuple) and all(type(split) is tuple for split in returned))
    ):
        return dict(zip(SPLITS, returned, strict=False))
    return {"train": returned}


def _as_data(splits: Mapping[str, Any], config: CustomDatasetConfig, request: Request) -> Data:
    batched = None if config.batched == "auto" else config.batched
    indexed = {
        name: index_split(splits[name], name, batched, not config.legacy_reading)
        for name in SPLITS
        if name == "train" or splits.get(name) is not None
    }
    for name in (name for name, (_, size) in indexed.items() if size == 0):
        raise UserError(f"the {name} split has no examples.")
    read_raw, size = indexed["train"]
    x, y, *_ = read_raw(np.arange(min(size, CHUNK_SIZE)))
    if not (tf.nest.is_nested(y) or config.legacy_reading):
        soft = request.saved.soft_labels if request.saved else None
        targets = request.targets.for_arrays(tf.nest.flatten(x)[0], y, soft)
        request = replace(request, targets=targets)
    found = {name: _scan(*split, name, request.targets) for name, split in indexed.items()}
    train, validation, test = found["train"], found.get("validation"), found.get("test")
    first = train.store.read(train.indices[:1])
    for name, part in found.items():
        if (other := form_of(part.store.read(part.indices[:1])[:2])) != form_of(first[:2]):
            raise UserError(f"train has {form_of(first[:2])}, but {name} has {other}.")
    if test and config.test_fraction:
        raise UserError("it returned a test split. Drop dataset.test_fraction.")
    parts = hold_out(train, validation, config, request, lambda: train.store.labels, 0, test=test)

    x, y = tf.nest.flatten(first[0])[0], tf.nest.flatten(first[1])[0]
    contents = [piece for part in found.values() for piece in part.store.contents]
    if (names := splits.get("class_names")) is not None:
        request = replace(request, trusts_labels=True)
    info = describe(x, y, contents, train.fingerprint, request)
    checks.require_weight_per_label(first[2], info)
    if names is not None and not request.saved:
        info = _with_class_names(info, names)

    def as_split(part: Part[ScannedSplit]) -> Split:
        def read(indices: np.ndarray) -> Examples:
            x, y, weights = part.store.read(indices)
            y = tf.nest.map_structure(lambda one: request.targets.renumber(one, info), y)
            return x, y, weights

        return from_reader(read, part.indices, part.fingerprint, config.cache)

    if not train.store.has_weight:
        request.warn(ZERO_WEIGHTS)
    return Data(**parts.splits(as_split), info=info, notices=parts.notices)


def _with_class_names(info: DataInfo, given: Any) -> DataInfo:
    """Give each label from 0 a name. There may be more names than the labels that occur."""
    is_list = isinstance(given, list | tuple | np.ndarray)
    names = tuple(map(str, given)) if is_list else ()
    if not names or len(set(names)) < len(names):
        raise UserError("class_names must be a list of different names, in the labels' order.")
    if info.classes is None:
        raise UserError("it returned class_names, but the task has no classes. Leave them out.")
    if len(names) < info.classes or (info.soft_labels and len(names) > info.classes):
        raise UserError(
            f"class_names has {counted(len(names), 'name')}, but the labels go from 0 to "
            f"{info.classes - 1}. Name every class."
        )
    return replace(info, classes=len(names), class_names=names)


def _scan(read_raw: ReadArrays, size: int, name: str, targets: TargetCodec) -> Part[ScannedSplit]:
    """Read every example once: to check it, count the classes and take the fingerprint."""

    def read(indices: np.ndarray) -> Examples:
        return _check(read_raw(indices), f"{name}[{indices[0]}:]", targets)

    form = form_of(read(np.arange(1)))
    hashes, labels, found, has_weight = [], [], [], False
    for chunk in chunks(np.arange(size)):
        if form_of(examples := read(chunk)) != form:
            raise UserError(
                f"{name}[0] has {form}, but {name}[{chunk[0]}] has {form_of(examples)}."
            )
        x, y = tf.nest.flatten(examples[0])[0], tf.nest.flatten(examples[1])[0]
        hashes.append(digest(*tf.nest.flatten(examples)))
        labels.append(y if y.ndim == 1 else targets.strata(y.view, len(y)))
        has_weight |= examples[2] is None or bool(examples[2].any())
        found.append(Contents.of(x, y))
    return whole(
        ScannedSplit(read, np.concatenate(labels), found, has_weight), size, digest(*hashes)
    )


def _check(arrays: tuple[Any, ...], name: str, targets: TargetCodec) -> Examples:
    x = tf.nest.map_structure(lambda one: targets.encode_inputs(one, f"{name}.x"), arrays[0])
    y = targets.encode_arrays(arrays[1], f"{name}.y")
    if len(arrays) == 2:
        return x, y, None
    if tf.nest.is_nested(arrays[2]):
        raise UserError(f"{name} has several arrays of weights. Give one, for all the targets.")
    return x, y, checks.as_weights(arrays[2], f"{name}.weights", tf.nest.flatten(y)[0].shape)

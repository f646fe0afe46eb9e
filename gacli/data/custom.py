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
from gacli.data.base import Data, DataInfo, Examples, Request, Split
from gacli.data.holdout import Part, hold_out, whole
from gacli.data.splits import Read, chunks, digest, from_reader
from gacli.data.targets import TargetCodec
from gacli.errors import UserError
from gacli.messages import counted

# Enough that a random flip shows in all but one of 65,000 runs.
REREAD = 16
SPLIT_KEYS = ("test_fraction", "fold", "folds", "split_seed")
FORMS = (
    "A split is a tuple of arrays (x, y) or (x, y, weights), a sequence of such tuples with one "
    "per example, or an unbatched tf.data.Dataset of them."
)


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
        if "train" not in returned or set(returned) - {
            "train",
            "validation",
            "test",
            "class_names",
        }:
            raise UserError(
                f"it returned the keys {', '.join(map(str, returned))}. "
                "They must be 'train' and, optionally, 'validation', 'test' and 'class_names'."
            )
        return returned
    # What the `load_data` functions of `keras.datasets` return.
    if isinstance(returned, tuple) and [type(split) for split in returned] == [tuple, tuple]:
        return dict(zip(("train", "validation"), returned, strict=True))
    return {"train": returned}


def _as_data(splits: Mapping[str, Any], config: CustomDatasetConfig, request: Request) -> Data:
    found = {
        name: _scan(split, name, request.targets)
        for name, split in splits.items()
        if name == "train" or (split is not None and name != "class_names")
    }
    train, validation, test = found["train"], found.get("validation"), found.get("test")
    first = train.store.read(train.indices[:1])
    for name, part in found.items():
        if (other := _form(part.store.read(part.indices[:1])[:2])) != _form(first[:2]):
            raise UserError(f"train has {_form(first[:2])}, but {name} has {other}.")
    if test and config.test_fraction:
        raise UserError("it returned a test split. Drop dataset.test_fraction.")
    parts = hold_out(train, validation, config, request, lambda: train.store.labels, 0, test=test)

    x, y = tf.nest.flatten(first[0])[0], tf.nest.flatten(first[1])[0]
    contents = [piece for part in found.values() for piece in part.store.contents]
    info = describe(x, y, contents, train.fingerprint, request)
    if (names := splits.get("class_names")) is not None and not request.saved:
        info = _with_class_names(info, names)

    def as_split(part: Part[ScannedSplit]) -> Split:
        def read(indices: np.ndarray) -> Examples:
            x, y, weights = part.store.read(indices)
            y = tf.nest.map_structure(lambda one: request.targets.renumber(one, info), y)
            return x, y, weights

        return from_reader(read, part.indices, part.fingerprint, config.cache)

    if not train.store.has_weight:
        request.warn(ZERO_WEIGHTS)
    for name in found:
        if _is_random(splits[name], name):
            request.warn(
                f"The {name} split gives other examples each time it is read. A run that is "
                "resumed or has several workers will refuse it, and a cache keeps one draw for all "
                "epochs. Leave shuffling to gacli, and augment with dataset.augment."
            )
    return Data(
        **parts.splits(as_split),
        info=info,
        notices=(*_note_batches(splits["train"]), *parts.notices),
    )


def _with_class_names(info: DataInfo, given: Any) -> DataInfo:
    """A name for each label from 0. There may be more names than the labels that occur."""
    is_list = isinstance(given, list | tuple | np.ndarray)
    names = tuple(map(str, given)) if is_list else ()
    if not names or len(set(names)) < len(names):
        raise UserError("class_names must be a list of different names, in the labels' order.")
    if info.classes is None:
        raise UserError("it returned class_names, but the task has no classes. Leave them out.")
    if len(names) < info.classes:
        raise UserError(
            f"class_names has {counted(len(names), 'name')}, but the labels go from 0 to "
            f"{info.classes - 1}. Name every class."
        )
    return replace(info, classes=len(names), class_names=names)


def _is_random(split: Any, name: str) -> bool:
    """Read the first examples twice."""

    def first_examples() -> str:
        read, size = _index(split.take(REREAD) if is_dataset else split, name)
        return digest(*tf.nest.flatten(read(np.arange(min(size, REREAD)))))

    is_dataset = isinstance(split, tf.data.Dataset)
    return not isinstance(split, tuple) and first_examples() != first_examples()


def _note_batches(split: Any) -> list[str]:
    """Only a guess: examples that were padded to one length can look the same."""
    specs = tf.nest.flatten(split.element_spec) if isinstance(split, tf.data.Dataset) else []
    if specs and all(spec.shape.rank and spec.shape[0] is None for spec in specs):
        return ["The dataset looks batched, but each element is one example. If so, unbatch() it."]
    return []


def _scan(split: Any, name: str, targets: TargetCodec) -> Part[ScannedSplit]:
    """Read every example once: to check it, count the classes and take the fingerprint."""
    read_raw, size = _index(split, name)
    if size == 0:
        raise UserError(f"the {name} split has no examples.")

    def read(indices: np.ndarray) -> Examples:
        return _check(read_raw(indices), f"{name}[{indices[0]}:]", targets)

    form = _form(read(np.arange(1)))
    hashes, labels, found, has_weight = [], [], [], False
    for chunk in chunks(np.arange(size)):
        if _form(examples := read(chunk)) != form:
            raise UserError(f"{name}[0] has {form}, but {name}[{chunk[0]}] has {_form(examples)}.")
        x, y = tf.nest.flatten(examples[0])[0], tf.nest.flatten(examples[1])[0]
        hashes.append(digest(*tf.nest.flatten(examples)))
        labels.append(y if y.ndim == 1 else np.zeros(len(y)))
        has_weight |= examples[2] is None or bool(examples[2].any())
        found.append(Contents.of(x, y))
    return whole(
        ScannedSplit(read, np.concatenate(labels), found, has_weight), size, digest(*hashes)
    )


def _index(split: Any, name: str) -> tuple[Any, int]:
    """Return a function from indices to a tuple of arrays, and the number of examples."""
    if isinstance(split, tf.data.Dataset):
        if split.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise UserError(f"the {name} dataset never ends. Drop its repeat(); epochs does that.")
        split = list(split.as_numpy_iterator())  # it cannot be indexed, so it is held in memory
    if isinstance(split, tuple):
        arrays = _as_arrays(split, name)
        sizes = {array.shape[0] if array.ndim else 0 for array in tf.nest.flatten(arrays)}
        if len(sizes) != 1:
            raise UserError(f"the arrays of {name} differ in length: {sorted(sizes)}.")
        return lambda indices: tf.nest.map_structure(lambda a: a[indices], arrays), sizes.pop()
    if isinstance(split, str | Mapping) or not (
        hasattr(split, "__len__") and hasattr(split, "__getitem__")
    ):
        raise UserError(f"the {name} split is a {type(split).__name__}. {FORMS}")

    def read(indices: np.ndarray) -> Any:
        examples = [_as_arrays(split[int(i)], f"{name}[{i}]") for i in indices]
        for index, example in zip(indices, examples, strict=True):
            if _form(example, 0, dtypes=False) != _form(examples[0], 0, dtypes=False):
                raise UserError(
                    f"{name}[{index}] has {_form(example, 0)}, but {name}[{indices[0]}] has "
                    f"{_form(examples[0], 0)}. Pad or resize to one shape, and do not batch."
                )
        return tf.nest.map_structure(lambda *leaves: np.stack(leaves), *examples)

    return read, len(split)


def _as_arrays(values: Any, name: str) -> tuple[Any, ...]:
    """Tuples and dicts nest several inputs or targets. A list is an array."""

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: convert(item) for key, item in value.items()}
        return tuple(map(convert, value)) if isinstance(value, tuple) else np.asarray(value)

    if not isinstance(values, tuple | list) or len(values) not in (2, 3):
        raise UserError(f"{name} is not (x, y) or (x, y, weights). {FORMS}")
    try:
        return tuple(map(convert, values))
    except ValueError as error:
        raise UserError(f"{name} has rows of differing length. Pad them to one.") from error


def _check(arrays: tuple[Any, ...], name: str, targets: TargetCodec) -> Examples:
    tokens = not targets.has_labels
    x = tf.nest.map_structure(lambda a: checks.as_inputs(a, f"{name}.x", tokens=tokens), arrays[0])
    y = targets.encode_arrays(arrays[1], f"{name}.y")
    if len(arrays) == 2:
        return x, y, None
    if tf.nest.is_nested(arrays[2]):
        raise UserError(f"{name} has several arrays of weights. Give one, for all the targets.")
    return x, y, checks.as_weights(arrays[2], f"{name}.weights", tf.nest.flatten(y)[0])


def _form(arrays: Any, batch_axes: int = 1, dtypes: bool = True) -> Any:
    def name(array: np.ndarray | None) -> str | None:
        if array is None:
            return None
        return f"{array.dtype if dtypes else ''}{list(array.shape[batch_axes:])}"

    return tf.nest.map_structure(name, arrays)

"""`dataset=arrays`: examples from an `.npz` file, or from a folder of `.npy` files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from gacli.config.schema.datasets.base import DatasetConfig
from gacli.config.schema.datasets.python import ArraysConfig
from gacli.data import checks, numpy_files
from gacli.data.base import Data, DataInfo, Examples, NewInputs, Split
from gacli.data.checks import Converted
from gacli.data.codec import Codec, Notify
from gacli.data.holdout import Part, hold_out, whole
from gacli.data.images import ImageCodec
from gacli.data.splits import CHUNK_SIZE, digest, from_reader
from gacli.data.targets import Request, TargetCodec
from gacli.errors import UserError
from gacli.messages import did_you_mean

KEYS = ("x_train", "y_train", "w_train", "x_test", "y_test")
ZERO_WEIGHTS = "Every sample weight is 0, so no example adds to the loss or the gradient."


class Arrays(NamedTuple):
    x: Converted
    y: Converted
    weights: np.ndarray | None

    def contents(self) -> list["Contents"]:
        """Survey the pieces. Only tokens need their range, which saves a pass over other inputs."""
        inputs = self.x.pieces() if self.x.dtype == np.int32 else ()
        first_x, first_y = self.x[:1], self.y[:1]
        return [
            *(Contents.of(piece, first_y) for piece in inputs),
            *(Contents.of(first_x, piece) for piece in self.y.pieces()),
        ]


class Contents(NamedTuple):
    """What must be known of every piece of every split to describe the data."""

    smallest_input: float
    largest_input: float
    labels: np.ndarray
    """The distinct targets, where they are whole numbers."""

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> Self:
        return cls(float(x.min()), float(x.max()), np.unique(y if y.dtype.kind == "i" else []))


class ArrayCodec(Codec):
    """Floats and tokens are used as they are, and uint8 holds pixels."""

    @classmethod
    def fit(cls, x: np.ndarray, contents: Sequence[Contents]) -> Self:
        are_tokens = x.dtype == np.int32 and min(piece.smallest_input for piece in contents) >= 0
        largest = max(piece.largest_input for piece in contents)
        info = DataInfo(
            input_shape=x.shape[1:],
            input_dtype="int32" if x.dtype == np.int32 else "float32",
            vocabulary_size=int(largest) + 1 if are_tokens else None,
            preprocessing={"stored_dtype": str(x.dtype)},
        )
        return cls(info)

    def read(self, path: Path, notify: Notify) -> NewInputs:
        shape = self.info.input_shape
        stored = self.info.preprocessing.get("stored_dtype", self.info.input_dtype)
        if stored == "uint8" and (len(shape) == 2 or shape[2:] in ((1,), (3,))):
            return ImageCodec(self.info).read(path, notify)
        return numpy_files.read_new_arrays(path, self.info, stored)


CODEC = ArrayCodec


def open_arrays(config: ArraysConfig, request: Request) -> Data:
    read = numpy_files.map_folder if config.path.is_dir() else numpy_files.read_numpy_file
    arrays = read(config.path)
    try:
        return _from_arrays(arrays, config, request)
    except UserError as error:
        raise UserError(f"'{config.path}': {error}") from error


def _from_arrays(arrays: dict[str, np.ndarray], config: DatasetConfig, request: Request) -> Data:
    has_test = "x_test" in arrays or "y_test" in arrays
    # A file made only for evaluation needs no training arrays.
    main = "test" if request.saved and has_test and "x_train" not in arrays else "train"
    for key in [f"x_{main}", f"y_{main}", *(["x_test", "y_test"] if has_test else [])]:
        if key not in arrays:
            raise UserError(
                f"there is no array '{key}', only {', '.join(arrays) or 'an empty archive'}. "
                "Name the arrays: numpy.savez(path, x_train=..., y_train=...), or x_train.npy and "
                "y_train.npy in a folder."
            )
    first_x, first_y = (np.atleast_1d(arrays[f"{one}_{main}"])[:CHUNK_SIZE] for one in "xy")
    soft = request.saved.soft_labels if request.saved else None
    targets = request.targets.for_arrays(first_x, first_y, False if config.legacy_reading else soft)
    request = replace(request, targets=targets)
    train = _check_split(arrays, main, request.targets)
    test = _check_split(arrays, "test", request.targets) if has_test else None
    if test:
        _require_alike(train.store, test.store)
    x, y, weights = train.store
    # Masks are never stratified, and may not fit in memory.
    labels = (lambda: y[:]) if len(y.shape) <= 2 else (lambda: np.zeros(len(y)))
    parts = hold_out(train, test, config, request, labels, default_fraction=0)
    contents = [piece for part in (train, test) if part for piece in part.store.contents()]
    info = describe(x[:1], y[:1], contents, train.fingerprint, request)
    checks.require_weight_per_label(weights, info)
    if weights is not None and not weights.any():
        request.warn(ZERO_WEIGHTS)
    unused = [
        f"The array '{name}' is not used.{did_you_mean(name, set(KEYS) - set(arrays))}"
        for name in arrays
        if name not in KEYS
    ]
    return Data(
        **parts.splits(lambda part: _as_split(part, request.targets, info)),
        info=info,
        notices=(*unused, *parts.notices),
    )


def _check_split(arrays: dict[str, np.ndarray], split: str, targets: TargetCodec) -> Part[Arrays]:
    x_name, y_name = f"x_{split}", f"y_{split}"
    y = Converted(arrays[y_name], y_name, targets.encode_array)
    x = Converted(arrays[x_name], x_name, targets.encode_inputs)
    if len(x) != len(y):
        raise UserError(f"{x_name} has {len(x):,} examples, but {y_name} has {len(y):,}.")
    w = None
    if split == "train" and "w_train" in arrays:
        w = checks.as_weights(arrays["w_train"], "w_train", y.shape)
    return whole(Arrays(x, y, w), len(x), digest(x, y, w))


def _require_alike(train: Arrays, test: Arrays) -> None:
    for letter, ours, theirs in zip("xy", train[:2], test[:2], strict=True):
        if (ours.shape[1:], ours.dtype) != (theirs.shape[1:], theirs.dtype):
            raise UserError(
                f"{letter}_train has {ours.dtype} examples of shape {ours.shape[1:]}, but "
                f"{letter}_test has {theirs.dtype} examples of shape {theirs.shape[1:]}. "
                "Prepare both in the same way."
            )


def describe(
    x: np.ndarray, y: np.ndarray, contents: Sequence[Contents], fingerprint: str, request: Request
) -> DataInfo:
    """Describe the data from its first examples, `x` and `y`, and the contents of every split."""
    inputs = ArrayCodec.fit(x, contents).info
    info = replace(inputs, target_shape=y.shape[1:], fingerprint=fingerprint)
    labels = np.unique(np.concatenate([piece.labels for piece in contents]))
    info = request.targets.fit_arrays(info, labels, request.saved)
    request.check_labels(labels)
    checks.require_like_saved(info, request.saved)
    return request.saved or info


def _as_split(part: Part[Arrays], targets: TargetCodec, info: DataInfo) -> Split:
    """Make a split that reads from the shared arrays. A tensor would be a second copy."""
    x, y, w = part.store

    def read(rows: np.ndarray) -> Examples:
        return x[rows], targets.renumber(y[rows], info), None if w is None else w[rows]

    split = from_reader(read, part.indices, part.fingerprint, cache=False)
    if len(y.shape) > 2:  # Masks may not fit in memory.
        return split
    return replace(split, targets=lambda: targets.renumber(y[part.indices], info))

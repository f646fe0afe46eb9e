"""Check arrays of inputs, targets and weights, and give them the types that training expects."""

from collections.abc import Callable, Iterator

import numpy as np

from gacli.data.base import DataInfo
from gacli.errors import UserError

PIECE_BYTES = 2**23


class Converted:
    """An array that is checked and converted a piece at a time, so that no copy of it is held.

    `convert(values, name)` checks some rows, and gives them the type that training takes.
    """

    def __init__(
        self, values: np.ndarray, name: str, convert: Callable[[np.ndarray, str], np.ndarray]
    ) -> None:
        self._values, self._name, self._convert = values, name, convert
        if values.nbytes <= PIECE_BYTES:  # Once is enough.
            self._values, self._convert = convert(values, name), lambda rows, _: rows
        first = next(self.pieces())
        self.shape, self.dtype = (len(values), *first.shape[1:]), first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self._convert(self._values[rows], self._name)

    def pieces(self) -> Iterator[np.ndarray]:
        """Yield all rows in order. A bad value is named by its piece, as in `x[100:200][3]`."""
        count = len(self._values)
        rows = max(1, PIECE_BYTES * count // self._values.nbytes)
        for start in range(0, count, rows):
            name = f"{self._name}[{start}:{min(start + rows, count)}]"
            yield self._convert(self._values[start : start + rows], name)


def as_inputs(values: np.ndarray, name: str, *, tokens: bool = False) -> np.ndarray:
    """Return float32, int32 or, for pixels, uint8, with at least one axis per example."""
    require_numbers(values, name)
    values = values[:, None] if values.ndim == 1 else values
    if values.dtype == np.uint8 and not tokens:
        return values
    if tokens or values.dtype.kind in "iu":
        ids = as_integers(values, name, "Tokens must be whole numbers.")
        if tokens:
            refuse_values(
                ids < 0, ids, name, "Pad the inputs with 0, and only the targets with -1."
            )
        return ids
    return as_floats(values, name)


def as_weights(values: np.ndarray, name: str, target_shape: tuple[int, ...]) -> np.ndarray:
    """Return a float32 weight for each example or target. `target_shape` has the batch axis."""
    require_numbers(values, name)
    if values.shape == (*target_shape, 1) or values.shape == (target_shape[0], 1):
        values = values[..., 0]
    if values.shape != target_shape[: values.ndim]:
        raise UserError(
            f"{name} has shape {values.shape}, and the targets have shape {target_shape}. "
            "Give one weight per example, or one per target."
        )
    weights = as_floats(values, name)
    refuse_values(weights < 0, weights, name, "Sample weights cannot be negative.")
    return weights


def require_weight_per_label(weights: np.ndarray | None, info: DataInfo) -> None:
    """A row of class probabilities is one label, and so takes one weight."""
    if info.soft_labels and weights is not None and weights.ndim > len(info.target_shape):
        raise UserError(
            "the sample weights have a value for each class. Give one for each row of labels, or "
            "set task.class_weights."
        )


def require_like_saved(info: DataInfo, saved: DataInfo | None) -> None:
    if not saved:
        return
    found = (info.input_dtype, info.input_shape, info.target_shape)
    wanted = (saved.input_dtype, saved.input_shape, saved.target_shape)
    if found != wanted:
        form = "{} inputs of shape {} and targets of shape {}"
        raise UserError(
            f"The data has {form.format(*found)}, but the run was trained on "
            f"{form.format(*wanted)}."
        )
    if info.class_names and saved.class_names and info.class_names != saved.class_names:
        raise UserError(
            f"The data's classes ({', '.join(info.class_names[:5])} …) are not those that the run "
            f"was trained on ({', '.join(saved.class_names[:5])} …)."
        )
    require_known_tokens(info.vocabulary_size, saved)


def require_known_tokens(vocabulary_size: int | None, saved: DataInfo) -> None:
    if vocabulary_size and saved.vocabulary_size and vocabulary_size > saved.vocabulary_size:
        raise UserError(
            f"The data has the token {vocabulary_size - 1}, but the run was trained on tokens "
            f"0 to {saved.vocabulary_size - 1}."
        )


def require_numbers(values: np.ndarray, name: str) -> None:
    if values.dtype.kind not in "biuf":
        raise UserError(
            f"{name} holds {values.dtype} values, not real numbers. Number the classes or tokens "
            "from 0, or use dataset=table or dataset=text, which do that."
        )
    if values.ndim == 0 or values.size == 0:
        raise UserError(f"{name} has shape {values.shape}. It needs a row of values per example.")


def as_floats(values: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, copy=False)
    refuse_values(~np.isfinite(floats), values, name, "Every value must be a finite float32.")
    return floats


def as_integers(values: np.ndarray, name: str, remedy: str) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int32, copy=False)
    too_large = "Whole numbers must fit in 32 bits; save measurements as floats."
    refuse_values(
        integers != values, values, name, remedy if values.dtype.kind == "f" else too_large
    )
    return integers


def refuse_values(bad: np.ndarray, values: np.ndarray, name: str, remedy: str) -> None:
    if bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        raise UserError(f"{name}[{', '.join(map(str, index))}] is {values[index]}. {remedy}")

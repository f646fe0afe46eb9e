"""Reading `.npy` and `.npz` files."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from gacli.data import checks
from gacli.data.base import DataInfo, NewInputs
from gacli.errors import UserError

SUFFIXES = (".npz", ".npy")


def map_folder(folder: Path) -> dict[str, np.ndarray]:
    """Map each `.npy` file into memory, by its name. The system caches what is read."""
    files = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() == ".npy"]
    if not files:
        raise UserError(
            f"'{folder}' holds no .npy file. Save x_train.npy and y_train.npy there, or set "
            "dataset.path to an .npz file."
        )
    if len({path.stem.lower() for path in files}) < len(files):
        raise UserError(f"'{folder}' has .npy files whose names differ only in case. Keep one.")
    return {path.stem.lower(): read_numpy_file(path, mapped=True)["x"] for path in files}


def read_numpy_file(path: Path, mapped: bool = False) -> dict[str, np.ndarray]:
    """Read an `.npz`, or an `.npy` as the single array `x`. Pickles are never loaded."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
                raise UserError(f"'{path}' is not a NumPy file. Write it with numpy.savez.")
            if mapped:
                return {"x": np.asarray(np.lib.format.open_memmap(path, "r"))}
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return {"x": content}
            return {name: np.asarray(content[name]) for name in content.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error) or "Python objects" in str(error):
            raise UserError(
                f"'{path}' holds Python objects, such as rows of differing length, and loading "
                "those could run code. Pad the rows to one length and save arrays of numbers."
            ) from error
        raise UserError(f"Cannot read '{path}': {error}. Is the file complete?") from error


def read_new_arrays(path: Path, info: DataInfo, stored: str) -> NewInputs:
    """Open inputs like a run's own, which had the dtype `stored` before any scaling."""
    arrays = read_numpy_file(path)
    usable = [key for key in ("x", "x_test", "x_train") if key in arrays]
    if not usable and len(arrays) != 1:
        raise UserError(f"'{path}' has no array 'x' or 'x_test', only {', '.join(arrays)}.")
    name = [*usable, *arrays][0]
    x = arrays[name][None] if arrays[name].shape == info.input_shape else arrays[name]
    x = checks.as_inputs(x, f"'{path}': {name}", tokens=bool(info.vocabulary_size))
    if x.shape[1:] != info.input_shape and (*x.shape[1:], 1) != info.input_shape:
        raise UserError(
            f"'{path}': {name} has examples of shape {x.shape[1:]}, but the run was trained on "
            f"{info.input_shape}."
        )
    # Bytes are scaled and other types are not, so mixing them up would be wrong by 255 times.
    if (x.dtype == np.uint8) != (stored == "uint8"):
        raise UserError(
            f"'{path}': {name} holds {arrays[name].dtype}, but the run was trained on {stored}. "
            "Save it in the same way."
        )
    checks.require_known_tokens(int(x.max()) + 1, info)
    x = x.reshape(-1, *info.input_shape).astype(stored, copy=False)
    return NewInputs([str(row) for row in range(len(x))], lambda indices: x[indices])

"""The memory that `dataset=arrays` takes, as a multiple of the arrays' own size.

python benchmarks/arrays.py

Each case runs in a fresh process, which opens 400 MB of floats, holds a tenth out, and reads every
example once. Pages of a mapped file are not counted, since the system drops them when it must.
"""

import multiprocessing
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from gacli.data.targets import ClassLabels

SHAPE = (127_551, 784)


def private_bytes() -> int:
    found = re.findall(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024


def measure(path: Path) -> None:
    import tensorflow as tf

    from gacli.config.compose import compose
    from gacli.data import load

    keys = ["dataset=arrays", f"dataset.path={path}", "dataset.validation_fraction=0.1"]
    config = compose(keys).dataset
    tf.zeros(1)
    seen = [private_bytes()]

    def watch() -> None:
        while True:
            seen.append(private_bytes())
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    split = load(config, task=ClassLabels("classification"), seed=0).train
    order = np.random.default_rng(0).permutation(split.size)
    for _ in tf.data.Dataset.from_tensor_slices(order).batch(2560).map(split.fetch):
        pass
    peak = (max(seen) - seen[0]) / (4 * np.prod(SHAPE))
    print(f"{path.suffix or 'folder'}: peak {peak:.2f} times the arrays")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arrays = {"x_train": np.ones(SHAPE, "float32"), "y_train": np.arange(SHAPE[0]) % 10}
        np.savez(folder / "arrays.npz", allow_pickle=False, **arrays)
        for key in list(arrays):
            np.save(folder / key, arrays.pop(key))
        for path in (folder / "arrays.npz", folder):
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(path,))
            process.start()
            process.join()


if __name__ == "__main__":
    main()

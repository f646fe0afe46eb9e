"""Cut the bundled `fashion_mnist_small` from Debian's `dataset-fashion-mnist` package.

    python scripts/cut_fashion_mnist_small.py [DESTINATION]

It takes the first 500 training and 100 test images of each class, and stores them one of each
class in turn, so that every slice such as `train[:512]` is balanced too.
"""

import gzip
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

SOURCE = Path("/usr/share/datasets/fashion-mnist")
BUNDLED = Path(__file__).parents[1] / "gacli" / "data" / "fashion_mnist_small"
CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")  # noqa: SIM905


def read_idx(name: str, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((SOURCE / name).read_bytes()), np.uint8)[header_bytes:]


class FashionMnistSmall(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        # Raw bytes and not PNGs: decoding 6,000 of those would delay every run's first step.
        image = tfds.features.Tensor(shape=(28, 28, 1), dtype=np.uint8, encoding="bytes")
        return tfds.core.DatasetInfo(
            builder=self,
            description="A class-balanced 5,000 training and 1,000 test images of Fashion-MNIST.",
            features=tfds.features.FeaturesDict(
                {"image": image, "label": tfds.features.ClassLabel(names=CLASSES)}
            ),
            supervised_keys=("image", "label"),
            disable_shuffling=True,
            homepage="https://github.com/zalandoresearch/fashion-mnist",
            license="MIT. Copyright 2017 Zalando SE.",
            citation="Han Xiao, Kashif Rasul and Roland Vollgraf. Fashion-MNIST: a Novel Image "
            "Dataset for Benchmarking Machine Learning Algorithms. arXiv:1708.07747, 2017.",
        )

    def _split_generators(self, dl_manager):
        return {
            "train": self._generate_examples("train", per_class=500),
            "test": self._generate_examples("t10k", per_class=100),
        }

    def _generate_examples(self, prefix, per_class):
        images = read_idx(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
        labels = read_idx(f"{prefix}-labels-idx1-ubyte.gz", 8)
        by_class = [np.flatnonzero(labels == label)[:per_class] for label in range(len(CLASSES))]
        for position, index in enumerate(np.stack(by_class, axis=1).ravel()):
            yield position, {"image": images[index], "label": int(labels[index])}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        builder = FashionMnistSmall(data_dir=scratch)
        builder.download_and_prepare()
        destination = Path(sys.argv[1]) if sys.argv[1:] else BUNDLED
        # tfds writes only the licence's name; the package keeps its full text.
        skipped = shutil.ignore_patterns("LICENSE")
        shutil.copytree(builder.data_dir, destination, ignore=skipped, dirs_exist_ok=True)

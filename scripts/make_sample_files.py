"""Write the files that the fine-tuning recipes read, with no download.

    python scripts/make_sample_files.py sample_files

`clothes/` is an image folder of the bundled Fashion-MNIST images (Zalando SE, MIT licence).
`python_docs.jsonl` holds paragraphs of the Python language reference, from `pydoc_data`
(Python Software Foundation, PSF licence), so it differs a little between Python versions.
"""

import argparse
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import tensorflow as tf
from PIL import Image

import gacli.data
from gacli.config.compose import compose
from gacli.data.targets import ClassLabels


def write_images(folder: Path, per_class: dict[str, int]) -> None:
    data = gacli.data.load(compose([]).dataset, task=ClassLabels("classification"), seed=0)
    names = [re.sub(r"\W+", "_", name) for name in data.info.class_names]
    for part, split in (("train", data.train), ("validation", data.validation)):
        # The set is stored round-robin by class, so every prefix is balanced.
        images, labels, _ = split.fetch(tf.range(per_class[part] * len(names), dtype=tf.int64))
        for number, (image, label) in enumerate(zip(images.numpy(), labels.numpy(), strict=True)):
            path = folder / part / names[label] / f"{number:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(path)


def write_text(path: Path) -> None:
    blocks = (block for _, topic in sorted(topics.items()) for block in topic.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if re.fullmatch(r"(?s)[A-Z].*\.", block))
    # Topics repeat one another, and a repeat could land on both sides of the validation split.
    paragraphs = dict.fromkeys(prose)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write_images(folder / "clothes", {"train": 48, "validation": 50})
    write_text(folder / "python_docs.jsonl")

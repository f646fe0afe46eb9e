import gzip
import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from gacli.data.tfds_set import BUNDLED

SCRIPTS = Path(__file__).parents[2] / "scripts"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
needs_debian = pytest.mark.skipif(not DEBIAN.exists(), reason="needs dataset-fashion-mnist")


def train(gacli, run_dir, *overrides):
    finished = gacli("train", f"run_dir={run_dir}", *overrides)
    assert finished.code == 0, finished.output
    return weights_of(run_dir)


def weights_of(run_dir):
    model = keras.saving.load_model(Path(run_dir, "model.keras"))
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dataset=arrays", "dataset.path=no.npz"], "no.npz' does not exist"),
        (["dataset=image_folder", "dataset.path=gs://bucket/x"], "local disks"),
        (["dataset=csv", "dataset.path=.", "dataset.label=y"], "names no file that ends in"),
        (["dataset=text", "dataset.path=x", "dataset.encoding=utf-9"], "not a text encoding"),
        (["dataset=tfds"], "one of dataset.name and dataset.path"),
        (["dataset.validation_split=test", "dataset.validation_fraction=0.1"], "not both"),
    ],
)
def test_a_dry_run_catches_mistakes(gacli, overrides, message):
    finished = gacli("train", "--dry-run", *overrides)
    assert finished.code == 2
    assert message in " ".join(finished.output.split())


@pytest.mark.slow
def test_a_spreadsheets_file_trains_the_same_weights_as_a_clean_one(gacli):
    rows = ["size,city,kind"] + [f"{i / 4},{'äöü'[i % 3]},{'ab'[i % 2]}" for i in range(30)]
    Path("clean.csv").write_text("\n".join(rows), "utf-8")
    saved = ["Homes;;", ";;"] + [row.replace(",", " ; ").replace(".", ",") for row in rows]
    Path("saved.csv").write_bytes("\r\n".join(saved).encode("cp1252"))
    recipe = ["dataset=csv", "dataset.label=kind", "global_batch_size=7", "epochs=2"]
    clean, saved = (train(gacli, n, f"dataset.path={n}.csv", *recipe) for n in ("clean", "saved"))
    np.testing.assert_array_equal(saved, clean)


def write_images():
    random = np.random.default_rng(0)
    for i in range(23):
        Path("files", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(random.integers(0, 256, (6 + i % 3, 7, 3), np.uint8))
        picture.save(f"files/{'ab'[i % 2]}/{i}.png")
    return ["dataset=image_folder", "dataset.path=files"], lambda: Path("files/a/0.png").unlink()


def write_text():
    Path("lines.txt").write_text("\n".join("abcde"[: i % 5 + 1] * (i % 4 + 1) for i in range(23)))
    overrides = ["dataset=text", "dataset.path=lines.txt", "dataset.sequence_length=8"]
    overrides += ["model=transformer", "model.layers=1", "model.width=8", "jit=false"]
    return overrides, lambda: Path("lines.txt").write_text("new\n" * 23)


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_images, write_text])
def test_streaming_splitting_and_resuming_leave_the_weights_alone(gacli, write):
    overrides, change_the_data = write()
    recipe = [*overrides, "optimizer=sgd", "global_batch_size=5"]
    reference = train(gacli, "whole", *recipe, "max_steps=9", "dataset.cache=true")
    layout = ["dataset.cache=false", "strategy=mirrored", "accum_steps=2"]
    early = train(gacli, "split", *recipe, "max_steps=2", *layout)
    assert gacli("resume", "split", "max_steps=9").code == 0
    assert np.linalg.norm(weights_of("split") - reference) < 1e-4 * np.linalg.norm(
        reference - early
    )

    change_the_data()
    refused = gacli("resume", "split", "max_steps=12")
    assert (refused.code, "training data" in refused.output) == (2, True)


@pytest.mark.slow
@needs_debian
def test_the_bundled_set_is_what_its_script_cuts_from_debians_files(load, fetch, tmp_path):
    subprocess.run([sys.executable, SCRIPTS / "cut_fashion_mnist_small.py", tmp_path], check=True)
    cut, bundled = load("tfds", path=tmp_path), load("tfds", path=BUNDLED)
    assert (cut.info, cut.validation.fingerprint) == (bundled.info, bundled.validation.fingerprint)
    images, labels = (
        np.frombuffer(gzip.decompress((DEBIAN / f"train-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    first_shirts = images[16:].reshape(-1, 28, 28, 1)[labels[8:] == 6][:500]
    np.testing.assert_array_equal(fetch(bundled.train)[0][6::10], first_shirts)


@pytest.mark.slow
@needs_debian
def test_the_full_fashion_mnist_trains(gacli):
    subprocess.run([sys.executable, SCRIPTS / "prepare_fashion_mnist.py", "tfds"], check=True)
    assert Path("tfds/fashion_mnist/3.0.1/dataset_info.json").exists()
    train(
        gacli, "run", "dataset=fashion_mnist", "dataset.data_dir=tfds", "accum_steps=8", "epochs=2"
    )
    result = json.loads(Path("run/result.json").read_text())
    assert result["examples"] == 120_000
    assert result["metrics"]["val_accuracy"] > 0.8

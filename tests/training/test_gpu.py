"""The promise on real GPUs: `pytest -m gpu`. Each run is a process of its own."""

import json
import shutil
from pathlib import Path

import keras
import pytest

from tests.harness import LIMIT, drift

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU"),
]

RECIPE = [
    "optimizer=sgd",
    "optimizer.momentum=0.9",
    "global_batch_size=250",
    "max_steps=8",
    "tf32=false",  # The limit is one for float32.
    "dataset.validation_fraction=0",
]
ACCELERATOR = "strategy.accelerator=gpu"


@pytest.fixture
def train(gacli):
    runs = iter(range(99))

    def run(*overrides):
        folder = Path(str(next(runs)))
        done = gacli("train", *RECIPE, *overrides, f"run_dir={folder}")
        assert done.code == 0, done.output
        weights = keras.saving.load_model(folder / "model.keras").get_weights()
        return weights, json.loads((folder / "result.json").read_text())

    return run


def on_the_cpu(train, *recipe):
    """The reference's weights, and those that it started from."""
    plain = (*recipe, "strategy=one_device", "strategy.accelerator=cpu", "jit=false")
    return train(*plain)[0], train(*plain, "optimizer.learning_rate=0", "batch_norm.mode=freeze")[0]


@pytest.mark.parametrize("jit", ["jit=true", "jit=false"])
@pytest.mark.parametrize("wrapper", ["accumulation=model", "accumulation=optimizer"])
def test_every_gpu_together_trains_the_cpus_weights(train, wrapper, jit):
    recipe = ("model.dropout=0.2", "dataset.augment.flip=true", "optimizer.global_clipnorm=1")
    weights, _ = train(*recipe, ACCELERATOR, "strategy=mirrored", "accum_steps=7", wrapper, jit)
    assert drift(weights, *on_the_cpu(train, *recipe)) <= LIMIT


@pytest.mark.parametrize(
    "norm",
    [
        "batch_norm.mode=ghost",
        *(f"batch_norm.mode=batch activation_store={one}" for one in ("device", "host", "disk")),
    ],
)
def test_verify_passes_on_batch_norm(gacli, norm):
    layout = ACCELERATOR, "strategy=mirrored", "accum_steps=2"
    done = gacli("verify", "model=resnet", *layout, *norm.split())
    assert done.code == 0, done.output


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16", "auto"])
def test_mixed_precision_follows_float32(train, precision):
    weights, result = train(
        ACCELERATOR, "strategy=mirrored", "accum_steps=4", f"precision={precision}"
    )
    assert result["skipped_steps"] == 0
    # Rounding to 8 bits tips some ReLUs; a lost scale or micro-batch would give 0.25 or more.
    assert drift(weights, *on_the_cpu(train)) < 0.05


def test_auto_finds_a_split_under_a_memory_limit(train):
    recipe = ("model=cnn", "global_batch_size=2048", "max_steps=2")
    weights, result = train(
        *recipe, ACCELERATOR, "strategy=one_device", "memory_limit=200MB", "accum_steps=auto"
    )
    assert result["accum_steps"] > 1
    assert drift(weights, *on_the_cpu(train, *recipe)) <= LIMIT

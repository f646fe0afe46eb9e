"""The shipped recipes for several devices, on the bundled data."""

import pytest

from tests.launch.recipe import records, result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "sentence", "steps", "accuracy"),
    [
        (
            "mnist_accumulate",
            "2,560 examples per step = 2 replicas × 10 micro-batches × 128",
            6,
            0.15,
        ),
        (
            "mnist_eight_replicas",
            "256 examples per step = 8 replicas × 1 micro-batch × 32",
            100,
            0.75,
        ),
        (
            "fashion_resource_spec",
            "64 examples per step = 2 replicas × 1 micro-batch × 32",
            80,
            0.5,
        ),
    ],
)
def test_a_recipe_trains(gacli, monkeypatch, experiment, sentence, steps, accuracy):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = gacli("train", f"experiment={experiment}", "dataset=fashion_mnist_small", "run_dir=run")
    assert (run.code, run.output.startswith(sentence)) == (0, True), run.output
    assert result("run")["steps"] == steps
    losses = [record["val_loss"] for record in records("run") if "val_loss" in record]
    assert losses[-1] < losses[0]
    assert result("run")["metrics"]["val_accuracy"] > accuracy

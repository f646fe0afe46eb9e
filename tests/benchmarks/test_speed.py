import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.speed import tables
from benchmarks.speed.keras_models import MODELS
from benchmarks.speed.workloads import WORKLOADS
from gacli.assembly.build import assemble
from gacli.config.compose import compose


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_peers_train_the_model_that_gacli_does(name, tmp_path):
    WORKLOADS[name].write_data(data := tmp_path / "data.npz")
    parts = assemble(
        compose(["dataset=arrays", f"dataset.path={data}", *WORKLOADS[name].overrides])
    )
    theirs = MODELS[name]()

    unused = parts.model.get_weights()
    for weight in theirs.weights:
        place = next(place for place, ours in enumerate(unused) if ours.shape == weight.shape)
        weight.assign(unused.pop(place))
    assert not unused
    inputs = parts.data.to_model_input(parts.data.train.fetch(np.arange(4))[0])
    np.testing.assert_allclose(theirs(inputs), parts.model(inputs), atol=1e-5)


def rounds(*speeds, device="cpu"):
    return [{"examples_per_second": speed, "device": device} for speed in speeds]


def test_targets_are_judged_on_medians_and_on_one_kind_of_device():
    rows = tables.target_rows(
        {
            ("mlp", "gacli"): rounds(600, 9000, 590),
            ("mlp", "keras"): rounds(100, 100, 100),
            ("mlp", "keras-tuned"): rounds(1, 410, 420),
            ("mlp", "lightning"): rounds(1, device="gpu"),
        }
    )
    assert [row[2:] for row in rows] == [
        ["6.00", "≥ 6", "met"],
        ["1.46", "≥ 1.5", "MISSED"],
        ["600.00", "≥ 1", "not judged: different devices"],
    ]


@pytest.mark.slow
def test_the_command_measures_gacli_and_keras(tmp_path):
    options = ["--workloads", "mlp", "--rounds", "1", "--seconds", "0.1", "--cache", tmp_path]
    options += ["--contenders", "gacli", "keras", "lightning", "--json", tmp_path / "runs.json"]
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.speed", *options],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert "Leaving out lightning" in finished.stderr
    [ours], [theirs] = json.loads((tmp_path / "runs.json").read_text()).values()
    assert f"{ours['examples_per_second'] / theirs['examples_per_second']:.2f}" in finished.stdout
    assert min(ours["peak_bytes"], theirs["peak_bytes"]) > 50e6

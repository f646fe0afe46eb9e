"""Run folders that a release wrote, used through the command line alone.

Never regenerate them: add a folder for each new release. make_samples.py says what they hold.
"""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.released import observe

STORED = Path(__file__).with_name("0.1.0")
NAMES = sorted(path.parent.name for path in STORED.glob("*/run"))
QUICK = ("table_regression", "bundled_cnn")
# These name code or hold a pickle, and the release kept no list of what its user had trained with.
WITH_CODE = ("own_code", "python_inputs")
RUN = Path("run")


def marked(name):
    marks = [] if name in QUICK else [pytest.mark.slow]
    return pytest.param(name, marks=[*marks, pytest.mark.hub] if "hub" in name else marks)


def unpack(name):
    """Copy a sample into the working folder, and return what the release gave for it."""
    if "hub" in name:
        pytest.importorskip("keras_hub", reason="needs the hub extra")
    shutil.copytree(STORED / "data", "data")
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    for packed in list(Path().rglob("*.xz")):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
        packed.unlink()
    return json.loads(Path("expected.json").read_text())


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_matches(found, expected, where="found"):
    """Numbers may differ by rounding, and a mapping may have gained keys."""
    if isinstance(expected, dict):
        assert found.keys() >= expected.keys(), where
        for key, value in expected.items():
            assert_matches(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_matches(found[index], value, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5), where
    else:
        assert found == expected, where


@pytest.mark.parametrize("name", list(map(marked, NAMES)))
def test_it_resumes_to_the_uninterrupted_weights(name):
    expected = unpack(name)
    start, end = observe.weights(RUN / "best.keras"), np.load("weights.npy")
    if auto := expected.get("auto"):  # The release's own command, whose defaults have changed.
        Path("outputs").mkdir()
        RUN.rename(auto["folder"])
        observe.command("train", *auto["overrides"])
        (found,) = Path("outputs").iterdir()
        found.rename(RUN)
    else:
        observe.command("resume", RUN, *["--trust"] * (name in WITH_CODE))
    result = json.loads((RUN / "result.json").read_text())
    assert (result["resumed_from_step"], result["format_version"]) == (5, 2)
    dataset = yaml.safe_load((RUN / "config.yaml").read_text())["dataset"]
    if dataset["_target_"].endswith("open_text"):  # The release padded every text.
        assert result["trim_padding"]
        tokens_per_example = result["tokens_per_second"] / result["examples_per_second"]
        assert (
            tokens_per_example / (1 - result["padding_share"]) < 0.95 * dataset["sequence_length"]
        )
    error = observe.weights(RUN / "model.keras") - end
    assert np.linalg.norm(error) / np.linalg.norm(end - start) <= 1e-4
    assert_matches(observe.training(RUN), expected["training"])


@pytest.mark.parametrize("name", list(map(marked, NAMES)))
def test_it_evaluates_predicts_and_exports_as_it_did(name):
    expected = unpack(name)
    found = observe.evaluation(RUN, *["--trust"] * (name in WITH_CODE))
    assert_matches(found, expected["evaluate"], "evaluate")
    predictions = observe.predictions(RUN, expected["predict_arguments"])
    assert_matches(predictions, expected["predict"], "predict")
    assert_matches(observe.exported(RUN), expected["export"], "export")


@pytest.mark.slow
def test_a_sweep_over_folds_resumes_to_the_uninterrupted_tables():
    expected = unpack("table_folds")
    assert "job 0 running" not in observe.command("resume", "sweep")
    assert json.loads(Path("sweep/1/result.json").read_text())["resumed_from_step"] == 5
    assert_matches(observe.folds(Path("sweep")), expected)

"""Folders that a release wrote. Never regenerate them: add a folder for each new format.

Each has one finished job, and one that was interrupted as it started.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from gacli.runs.config_file import read_config

VERSIONS = sorted(Path(__file__).with_name("released").iterdir())
pytestmark = pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)


@pytest.mark.parametrize("kind", ["sweep", "search"])
def test_it_resumes_to_what_an_unbroken_one_gave(gacli, summary, version, kind):
    shutil.copytree(version / kind, kind)
    done = gacli("resume", kind)
    assert (done.code, "job 0 running" in done.output) == (0, False), done.output
    with (version / f"{kind}-uninterrupted.csv").open(newline="") as file:
        for ours, theirs in zip(summary(kind), csv.DictReader(file), strict=True):
            for key in ("job", "status", "optimizer.learning_rate", "steps"):
                assert ours[key] == theirs[key]
            assert float(ours["val_loss"]) == pytest.approx(float(theirs["val_loss"]), rel=1e-4)


def test_its_finished_job_scores_what_it_did(gacli, version):
    job = shutil.copytree(version / "sweep" / "0", Path("job"))
    found = json.loads(gacli("evaluate", job, "--json").output)["metrics"]
    saved = json.loads((job / "result.json").read_text())["metrics"]
    assert found["val_loss"] == pytest.approx(saved["val_loss"], rel=1e-4)


def test_a_searchs_new_trials_keep_the_defaults_of_its_old_ones(gacli, trainer, version):
    shutil.copytree(version / "search", "search")
    assert gacli("resume", "search", "search.trials=3").code == 0
    old, new = (read_config(Path("search", job, "config.yaml")) for job in "02")
    assert new.dataset == old.dataset and new.dataset.legacy_reading

"""Real out-of-memory errors, under `memory_limit`."""

import re
from pathlib import Path

import keras
import pytest

from gacli.config.batch import BatchPlan
from gacli.config.compose import compose
from gacli.runs.folder import RunFolder
from gacli.training.memory import step_too_large
from tests.harness import LIMIT, drift

CNN = [
    "model=cnn",
    "optimizer=sgd",
    "dataset.validation_fraction=0",
    "global_batch_size=1024",
    "max_steps=2",
]


@pytest.mark.slow
def test_the_suggested_split_fits(gacli):
    failed = gacli("train", *CNN, "memory_limit=100MB", "run_dir=run")
    assert failed.code == 1
    assert "Traceback" not in failed.output
    suggestion = re.search(r"Try (accum_steps=\d+)", failed.output)[1]
    assert gacli("resume", "run", suggestion).code == 0


@pytest.mark.slow
def test_auto_carries_on_when_memory_runs_out_in_mid_run(gacli):
    hog = "callbacks=[{_target_:tests.training.watchers.Hog,megabytes:110,after_batch:1}]"
    recipe = [*CNN, "global_batch_size=256", "max_steps=4", "checkpoint.every_steps=1"]
    done = gacli("train", *recipe, hog, "memory_limit=160MB", "accum_steps=auto", "run_dir=auto")
    assert done.code == 0, done.output
    result = RunFolder(Path("auto")).read_result()
    assert (result["resumed_from_step"], result["steps"]) == (2, 4)
    assert result["accum_steps"] > 1

    gacli("train", *recipe, "run_dir=whole")
    gacli("train", *recipe, "optimizer.learning_rate=0", "max_steps=1", "run_dir=start")
    weights = [
        keras.saving.load_model(f"{run}/model.keras").get_weights()
        for run in ("auto", "whole", "start")
    ]
    assert drift(*weights) <= LIMIT


@pytest.mark.parametrize(
    ("group_size", "named"), [(1, "even one example"), (4, "one ghost group of 4")]
)
def test_when_no_split_is_left_it_says_so(group_size, named):
    plan = BatchPlan(global_batch_size=16, replicas=2, accum_steps=8, group_size=group_size)
    error = step_too_large(compose(["accum_steps=auto"]), plan, bytes_per_example=1)
    assert named in str(error)
    assert error.finer_accum_steps is None

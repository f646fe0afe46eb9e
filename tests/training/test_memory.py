"""Real out-of-memory errors, under `memory_limit`."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from gacli.config.batch import BatchPlan
from gacli.config.compose import compose
from gacli.layout.out_of_memory import is_out_of_memory, step_too_large
from gacli.runs.folder import RunFolder
from tests.harness import LIMIT, Listener, Recipe, cross_entropy, drift, mlp, vectors

CNN = [
    "model=cnn",
    "jit=false",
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


@pytest.mark.slow
def test_a_kernel_that_segfaults_at_the_limit_is_out_of_memory(tmp_path):
    """oneDNN's convolution does so. It can be turned on only before TensorFlow's import."""
    keys = [*CNN, "max_steps=1", "memory_limit=100MB", f"run_dir={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "gacli", "train", *keys],
        env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "Try accum_steps=" in done.stdout + done.stderr


@pytest.mark.parametrize(("limit", "is_near"), [("1MB", True), ("10GB", False)])
def test_a_segfault_would_mean_memory_only_near_the_limit(tmp_path, monkeypatch, limit, is_near):
    errors = []
    monkeypatch.setattr(Listener, "set_segfault_error", lambda _, error: errors.append(error))
    recipe = Recipe(tmp_path, mlp(), *vectors(5000), "global_batch_size=5000", "max_steps=1")
    recipe.train(f"memory_limit={limit}")
    assert [error and "Try accum_steps" in str(error) for error in errors] == [True, None] * is_near


@pytest.mark.parametrize(
    ("group_size", "named"), [(1, "even one example"), (4, "one ghost group of 4")]
)
def test_when_no_split_is_left_it_says_so(group_size, named):
    plan = BatchPlan(global_batch_size=16, replicas=2, accum_steps=8, group_size=group_size)
    error = step_too_large(compose(["accum_steps=auto"]), plan, bytes_per_example=1, examples=99)
    assert named in str(error)


def test_the_next_split_is_finer_than_the_data():
    plan = BatchPlan(global_batch_size=2**20, replicas=1, accum_steps=1)
    error = step_too_large(compose([]), plan, bytes_per_example=1, examples=200)
    assert "micro-batches of 200 examples" in str(error)
    assert f"Try accum_steps={2**20 // 128} " in str(error)


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "replicas"), [(["jit=true"], 1), (["accum_steps=2"], 2)])
def test_memory_follows_the_data_and_not_the_batch_size(tmp_path, keys, replicas):
    """A buffer for the whole batch would take 48 GB."""
    (x, y), (x_test, y_test) = vectors(23), vectors(40, seed=1)
    keys = [f"global_batch_size={2 * 10**9}", "max_steps=2", *keys]
    recipe = Recipe(tmp_path, mlp(), x, y, *keys, x_test=x_test, y_test=y_test)
    run = recipe.train(replicas=replicas)
    weights, _ = recipe.plain_keras(keras.optimizers.Adam(), cross_entropy(), 23, 2)
    assert drift(run.weights, weights, recipe.start) <= LIMIT
    loss = np.asarray(cross_entropy()(y_test, run.model(x_test)))
    assert run.result["metrics"]["val_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "message", "is_memory"),
    [
        ("ResourceExhausted", "OOM when allocating tensor with shape[9]", True),
        ("Internal", "Autotuning failed for HLO: %conv with error: RESOURCE_EXHAUSTED: …", True),
        ("Internal", "Autotuning failed for HLO: %conv with error: No valid config found!", False),
        ("Internal", "Failed copying input tensor: Dst tensor is not initialized.", True),
        ("NotFound", "No algorithm worked! CUDNN failed to allocate the scratch space for", True),
        ("NotFound", "No algorithm worked! Error messages: CUDNN_STATUS_NOT_SUPPORTED", False),
        ("ResourceExhausted", f"logs/events; {os.strerror(errno.ENOSPC)} [Op:Flush]", False),
    ],
)
def test_a_full_device_is_told_from_other_errors(kind, message, is_memory):
    assert is_out_of_memory(getattr(tf.errors, f"{kind}Error")(None, None, message)) == is_memory

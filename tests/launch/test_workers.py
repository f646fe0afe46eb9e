"""Real worker processes that gacli starts on this host."""

import re
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.speed.sharding import state_bytes
from tests.launch.processes import is_alive
from tests.launch.recipe import (
    EXAMPLES,
    STEPS,
    WIDE,
    drift,
    epoch_accuracies,
    logged_steps,
    mishap,
    result,
)


@pytest.mark.parametrize(
    ("layout", "replicas"),
    [
        (["strategy.workers=3", "accum_steps=2"], 3),
        pytest.param(
            ["strategy.workers=2", "strategy.devices=2", "accumulation=optimizer"],
            4,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_workers_train_the_weights_of_one_device(gacli, tiny, reference, layout, replicas):
    run = gacli("train", *tiny, "run_dir=run", "strategy.accelerator=cpu", *layout)
    assert run.code == 0, run.output
    assert drift("run", reference) < 1e-4
    assert (result("run")["replicas"], result("run")["examples"]) == (replicas, 3 * EXAMPLES)
    assert result("run")["metrics"] == pytest.approx(result(reference)["metrics"], rel=1e-4)
    assert logged_steps("run") == list(range(1, STEPS + 1))
    assert run.output.count("examples per step") == 1


@pytest.mark.slow
def test_workers_shard_the_optimizer_and_resume_on_another_number(gacli, tiny, tmp_path):
    meter = f"{{_target_:benchmarks.speed.sharding.state_meter,folder:{tmp_path}}}"
    saver = "{_target_:keras.callbacks.ModelCheckpoint,filepath:saved.keras}"  # On the chief alone.
    keys = [one for one in tiny if not one.startswith(("callbacks", "epochs"))]
    keys += [f"callbacks=[{meter},{saver}]", "optimizer.use_ema=true", "optimizer.ema_momentum=0.5"]
    shard = "strategy.shard_optimizer=true"
    run = gacli("train", *keys, "epochs=1", "run_dir=run", "strategy.workers=3", shard)
    assert run.code == 0, run.output
    # Momentum for 40, 24 and 8 + 8 weights. Each also has their EMA, for the callbacks' sake.
    held = state_bytes(tmp_path)
    assert [size - held[0] for size in held] == [0, 4 * (24 - 16), 4 * (40 - 16)]

    run = gacli("resume", "run", "epochs=3", "strategy.workers=2", "strategy.devices=2")
    assert run.code == 0, run.output
    assert (result("run")["resumed_from_step"], result("run")["shard_optimizer"]) == (4, True)
    assert gacli("train", *keys, "epochs=3", "run_dir=whole", "strategy=one_device").code == 0
    assert drift("run", "whole") < 1e-4


@pytest.mark.slow
def test_workers_collect_a_sharded_ema(gacli, tiny):
    keys = [one for one in tiny if not one.startswith("callbacks")]
    keys += ["optimizer.use_ema=true", "optimizer.ema_momentum=0.5"]
    shard = "strategy.shard_optimizer=true"
    run = gacli("train", *keys, "run_dir=run", "strategy.workers=2", shard)
    assert run.code == 0, run.output
    assert gacli("train", *keys, "run_dir=whole", "strategy=one_device").code == 0
    assert drift("run", "whole") < 1e-4
    assert result("run")["metrics"] == pytest.approx(result("whole")["metrics"], rel=1e-4)


@pytest.mark.slow
def test_a_run_that_loses_a_worker_resumes_on_one_device(
    gacli, tiny, reference, monkeypatch, exit_handlers_run
):
    with monkeypatch.context() as patch:
        patch.setenv("MISHAP", mishap("kill", step=7, worker=1))
        run = gacli("train", *tiny, "run_dir=run", "strategy=multi_worker", "strategy.workers=2")
    assert run.code == 1
    assert re.search(r"worker 1 \(127.0.0.1:\d+\).*SIGKILL", result("run")["error"])
    assert exit_handlers_run() == 1

    assert gacli("resume", "run", "strategy=one_device").code == 0
    assert (result("run")["resumed_from_step"], result("run")["workers"]) == (6, 1)
    assert result("run")["metrics"] == pytest.approx(result(reference)["metrics"], rel=1e-4)
    assert drift("run", reference) < 1e-4


@pytest.mark.slow
def test_a_frozen_worker_is_given_up_and_the_cluster_restarts(
    gacli, tiny, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr("gacli.launch.supervisor.GRACE_SECONDS", 1)
    frozen = tmp_path / "frozen"
    monkeypatch.setenv("MISHAP", mishap("freeze", step=7, worker=1, once=frozen))
    cluster = ["strategy.workers=2", "strategy.peer_timeout_seconds=6", "max_restarts=1"]
    run = gacli("train", *tiny, "run_dir=run", *cluster)
    assert run.code == 0, run.output
    assert re.search(r"Worker 1 \(127.0.0.1:\d+\) has not answered for 6 s", run.output)
    assert not is_alive(int(frozen.read_text()))
    # From the middle of an epoch, so the running metrics had to come back too.
    assert result("run")["resumed_from_step"] == 6
    assert epoch_accuracies("run") == pytest.approx(epoch_accuracies(reference))
    assert drift("run", reference) < 1e-4


@pytest.mark.slow
def test_a_signal_to_one_worker_checkpoints_the_whole_job(gacli, tiny, monkeypatch):
    monkeypatch.setenv("MISHAP", mishap("usr1", step=5, worker=1))
    run = gacli("train", *tiny, "run_dir=run", "strategy.workers=2")
    assert (run.code, result("run")["status"], result("run")["steps"]) == (143, "interrupted", 5)
    assert any("5" in path.name for path in Path("run/checkpoints").iterdir())


@pytest.mark.slow
def test_auto_finds_one_split_for_all_workers(gacli, tiny):
    limited = ["global_batch_size=28", "accum_steps=auto", "memory_limit=48MB"]
    cluster = ["strategy.workers=2", "strategy.accelerator=cpu"]
    run = gacli("train", *tiny, *WIDE, *limited, *cluster, "run_dir=run")
    assert run.code == 0, run.output
    assert (result("run")["accum_steps"], logged_steps("run")) == (4, [1, 2])


@pytest.mark.slow
def test_each_worker_decodes_only_its_share(gacli):
    data = ["dataset._target_=tests.launch.model.Recorded", "dataset.cache=false"]
    model = ["model._target_=tests.launch.model.build", "jit=false"]
    sizes = ["global_batch_size=14", "epochs=1", "strategy.workers=2"]
    marker = "callbacks=[{_target_:tests.launch.model.MarkTheEnd}]"
    run = gacli("train", *data, *model, *sizes, marker, "run_dir=run")
    assert run.code == 0, run.output
    notes = [file.read_text().split("end") for file in Path().glob("decoded-by-*")]
    # After training, the chief alone reads the targets once more, for the baseline.
    by_worker, by_chief = sorted(len(after.split()) for _, after in notes)
    assert by_worker < EXAMPLES <= by_chief < 2 * EXAMPLES
    counts = [Counter(before.split()) for before, _ in notes]
    # Before training, each reads all the data once to check it, and the same few examples again.
    first, second = counts
    shares = [list(map(int, more.elements())) for more in (first - second, second - first)]
    assert min(map(len, shares)) >= 24
    assert sorted([*shares[0], *shares[1]]) == list(range(EXAMPLES))

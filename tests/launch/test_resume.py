import json
import shlex
import shutil
from pathlib import Path

import pytest

from gacli.config.auto_plan import AutoPlan
from gacli.config.compose import compose
from gacli.launch.resume import plan_resume
from gacli.runs.config_file import read_config, write_config
from gacli.runs.folder import RunFolder, resume_command
from tests.launch.recipe import (
    STEPS,
    drift,
    logged_steps,
    mishap,
    result,
    snapshot,
    write_data,
)


def test_the_printed_command_resumes_and_so_does_a_moved_folder_on_another_layout(
    gacli, tiny, reference, tmp_path, monkeypatch
):
    folder = tmp_path / "it's $(a) [red]run"
    monkeypatch.setenv("MISHAP", mishap("terminate", step=5))
    stopped = gacli("train", *tiny, f"run_dir={folder}")
    assert (stopped.code, result(folder)["status"]) == (143, "interrupted")
    assert shlex.split(stopped.output.partition("Continue with:")[2]) == [
        *("gacli", "resume", str(folder))
    ]

    folder.rename("moved")
    assert gacli("resume", "moved", "accum_steps=2", "accumulation=optimizer").code == 0
    assert (result("moved")["resumed_from_step"], result("moved")["accum_steps"]) == (5, 2)
    assert logged_steps("moved") == list(range(1, STEPS + 1))
    assert drift("moved", reference) < 1e-4


def test_a_folder_that_looks_like_an_option_is_printed_as_a_path():
    assert resume_command(Path("-m")) == "gacli resume ./-m"


@pytest.mark.parametrize("change", [[], ["strategy=mirrored"], ["max_steps=12"]])
def test_a_finished_run_is_left_as_it_is(gacli, finished, change):
    before = snapshot(finished)
    run = gacli("resume", finished, *change)
    assert (run.code, "already finished after 12 steps" in run.output) == (0, True)
    assert snapshot(finished) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["seed=1"], "seed: 0 in the run, 1 now"),
        (["global_batch_size=8", "epochs=9"], "global_batch_size: 14 in the run, 8 now"),
        (["optimizer=adam"], "optimizer._target_"),
        (["epochs=2"], "epochs=2 would cut the run"),
        (["epochs=9", "max_steps=11"], "from 12 to 11 steps"),
        (["run_dir=other"], "run_dir cannot be set"),
    ],
)
def test_another_recipe_is_refused_by_name(gacli, finished, change, named):
    before = snapshot(finished)
    run = gacli("resume", finished, *change)
    assert (run.code, named in run.output) == (2, True), run.output
    assert snapshot(finished) == before


def test_a_resume_that_the_training_process_refuses_changes_only_the_log(gacli, finished):
    before = snapshot(finished)
    run = gacli("resume", finished, "epochs=4", f"dataset.path={write_data('other.npz', 50)}")
    assert (run.code, "training data changed" in run.output) == (2, True)
    after = snapshot(finished)
    assert [path.name for path in after if after[path] != before.get(path)] == ["train.log"]


def test_a_folder_of_ones_own_configs_is_not_taken_for_a_run(gacli, tmp_path):
    Path("config.yaml").write_text("epochs: 1  # mine")
    for command in (["resume", "."], ["train", "run_dir=."], ["train", "run_dir=.", "resume=auto"]):
        run = gacli(*command)
        assert (run.code, "a config.yaml of your own" in run.output) == (2, True)
    assert snapshot(tmp_path) == {tmp_path / "config.yaml": b"epochs: 1  # mine"}


def test_an_extension_says_when_it_cannot_go_on_from_the_end(finished):
    folder = RunFolder(finished)
    longer = read_config(folder.config, ["epochs=5"])
    shutil.rmtree(folder.checkpoints)
    assert "starts over" in plan_resume(longer, folder)[1][-1].text
    folder.update_result(stopped_early="stopped by a callback")
    request, notices = plan_resume(longer, folder)
    assert (request, "stopped early" in notices[0].text) == (None, True)


@pytest.mark.parametrize(("change", "split"), [([], 4), (["memory_limit=1GB"], None)])
def test_auto_starts_from_the_last_split_only_on_the_same_layout(tiny, finished, change, split):
    folder = RunFolder(finished)
    write_config(compose([*tiny, "accum_steps=auto"]), folder.config)
    folder.update_result(status="interrupted", accum_steps=4)
    request, _ = plan_resume(read_config(folder.config, change), folder)
    assert request.auto_plan == (split and AutoPlan(split))


def test_an_extension_says_what_it_does_to_a_falling_schedule(tiny, finished):
    folder = RunFolder(finished)
    write_config(compose([*tiny, "schedule=cosine"]), folder.config)
    _, (notice,) = plan_resume(read_config(folder.config, ["epochs=5"]), folder)
    assert "cosine schedule now reaches 0 at step 20" in notice.text


@pytest.mark.parametrize("command", ["resume", "evaluate", "export", "report"])
def test_a_later_format_is_refused(gacli, finished, command):
    (finished / "result.json").write_text(json.dumps({"format_version": 3, "steps": {}}))
    run = gacli(command, finished)
    assert (run.code, "format version 3" in run.output) == (2, True)


@pytest.mark.parametrize(("folder", "named"), [("absent", "not a folder"), (".", "no config.yaml")])
def test_a_folder_without_a_run_is_refused(gacli, folder, named):
    run = gacli("resume", folder)
    assert (run.code, named in run.output) == (2, True)
    assert not list(Path().iterdir())


def test_a_run_without_a_checkpoint_starts_over(gacli, reference):
    Path("run").mkdir()
    shutil.copy(reference / "config.yaml", "run")
    assert gacli("resume", "run").code == 0
    assert result("run")["resumed_from_step"] is None
    assert drift("run", reference) < 1e-4


@pytest.mark.slow
def test_one_fixed_command_starts_continues_and_keeps_what_it_first_resolved(
    gacli, tiny, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    multiplied = ["global_batch_size=null", "micro_batch_size=3", "accum_steps=5"]
    command = ["train", *tiny, *multiplied, "precision=auto", "resume=auto"]
    monkeypatch.setenv("MISHAP", mishap("terminate", step=3))
    assert gacli(*command).code == 143
    # Two replicas would multiply to 30.
    assert gacli(*command, "strategy=mirrored").code == 0
    (folder,) = Path("outputs").iterdir()
    fields = ("resumed_from_step", "global_batch_size", "replicas", "micro_batch_size")
    assert [result(folder)[field] for field in fields] == [3, 15, 2, 3]
    assert "already finished" in gacli(*command).output

    other = gacli(*command, f"run_dir={folder}", "seed=1")
    assert (other.code, "seed: 0 in the run, 1 now" in other.output) == (2, True)

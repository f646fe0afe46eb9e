"""Each file of a run, edited, cut short or missing. The tests follow the remedies."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from gacli.runs.config_file import read_config
from gacli.runs.folder import RunFolder
from gacli.runs.integrity import find_damage, report_warnings, saved_model
from tests.launch.recipe import STEPS, X, logged_steps, mishap, result, snapshot, weights

READERS = [["evaluate"], ["predict", "x.npy"], ["export"]]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_bytes(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


def edit_json(without=None, **fields):
    def edit(path):
        edited = json.loads(path.read_text()) | fields
        path.write_text(json.dumps({key: edited[key] for key in edited if key != without}))

    return edit


def edit_text(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


def drop_last_lines(path):
    path.write_text(path.read_text().partition("\nseed:")[0])


def command_in(message):
    return shlex.split(re.search(r"`gacli ([^`]*)`", message)[1])


def refusals(gacli, folder, *flags):
    """The message, which is the same from every command that reads a model."""
    runs = [gacli(command, folder, *rest, *flags) for command, *rest in READERS]
    assert [run.code for run in runs] == [2] * len(READERS), runs
    (message,) = {run.output for run in runs}
    return message


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, how) for name in ("model.keras", "data.json") for how in (Path.unlink, cut)),
        ("model.keras", flip_bytes),
        ("data.json", edit_json(classes="three")),
        ("data.json", edit_json(classes=4)),
        ("data.json", edit_json(without="preprocessing")),
    ],
)
def test_a_lost_model_or_data_file_is_named_with_the_resume_command(gacli, finished, name, damage):
    damage(finished / name)
    message = refusals(gacli, finished)
    assert name in message and command_in(message) == ["resume", str(finished)]


@pytest.mark.parametrize(
    "damages",
    [
        {"model.keras": Path.unlink, "train.log": Path.unlink, "tensorboard": shutil.rmtree},
        {
            "data.json": edit_json(classes=4),
            "tensorboard": lambda folder: [cut(file) for file in folder.iterdir()],
        },
    ],
)
def test_a_resume_writes_the_files_of_a_finished_run_again(gacli, finished, reference, damages):
    for name, damage in damages.items():
        damage(finished / name)
    run = gacli(*command_in(gacli("evaluate", finished).output))
    assert (run.code, "writing it again" in run.output) == (0, True), run.output
    assert weights(finished).tobytes() == weights(reference).tobytes()
    for name in ("data.json", "metrics.jsonl"):
        assert (finished / name).read_text() == (reference / name).read_text()
    for field in ("status", "steps", "metrics", "best_step"):
        assert result(finished)[field] == result(reference)[field]
    (events,), (whole,) = ((folder / "tensorboard").iterdir() for folder in (finished, reference))
    assert events.stat().st_size == whole.stat().st_size
    assert report_warnings(RunFolder(finished)) == []


@pytest.mark.slow
def test_without_a_checkpoint_a_finished_run_is_repeated_only_on_request(
    gacli, finished, reference
):
    shutil.rmtree(finished / "checkpoints")
    cut(finished / "model.keras")
    before = snapshot(finished)
    run = gacli("resume", finished)
    assert "model.keras is damaged" in run.output and snapshot(finished) == before
    assert command_in(run.output) == command_in(refusals(gacli, finished))
    assert gacli(*command_in(run.output)).code == 0
    (repeated,) = Path("outputs").iterdir()
    assert weights(repeated).tobytes() == weights(reference).tobytes()


@pytest.mark.parametrize("damage", [Path.unlink, cut])
def test_a_lost_best_model_is_named_and_the_final_one_still_serves(gacli, finished, damage):
    damage(finished / "best.keras")
    assert "Leave out --best" in refusals(gacli, finished, "--best")
    assert saved_model(RunFolder(finished), best=False) == finished / "model.keras"
    assert re.search("Warning: .*best.keras is", gacli("resume", finished).output)


@pytest.mark.slow
def test_the_models_of_an_interrupted_extension_are_refused_or_named_as_the_best_so_far(
    gacli, finished, monkeypatch, capfd
):
    with monkeypatch.context() as patch:
        patch.setenv("MISHAP", mishap("terminate", step=14))
        run = gacli("resume", finished, "epochs=4")
    assert "Extending the run from 12 to 16 steps. The schedule is constant" in run.output
    np.save("x.npy", X[:2])
    run = gacli("predict", finished, "x.npy")
    assert run.code == 2
    assert re.search(r"interrupted at step 14\), so .*model.keras is not its final", run.output)
    saved_model(RunFolder(finished), best=True)
    assert "best.keras is only the best so far" in capfd.readouterr().err

    assert gacli(*command_in(run.output)).code == 0
    assert logged_steps(finished) == list(range(1, 17))
    saved_model(RunFolder(finished), best=False)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("status", ["running", "interrupted"])
def test_a_model_from_before_an_extension_is_refused(gacli, finished, status):
    RunFolder(finished).update_result(status=status, steps=14, total_steps=16)
    message = refusals(gacli, finished)
    assert "is not its final model" in message and "with --best" in message
    assert command_in(message) == ["resume", str(finished)]


def test_a_model_that_is_shared_with_only_its_settings_serves(finished):
    shutil.rmtree(finished / "checkpoints")
    (finished / "result.json").unlink()
    assert saved_model(RunFolder(finished), best=False) == finished / "model.keras"


@pytest.mark.parametrize("damage", [Path.unlink, Path.touch])
def test_a_failed_run_gives_its_cause(gacli, finished, damage):
    damage(finished / "model.keras")
    RunFolder(finished).update_result(status="failed", error="The loss is not finite.")
    assert re.search(r"(?s)The loss is not finite.*with --best", refusals(gacli, finished))


@pytest.mark.parametrize(
    "damage",
    [
        *(cut, edit_json(steps="12"), edit_json(metrics=[]), edit_json(metrics={"loss": "low"})),
        *(
            edit_json(status="done"),
            edit_json(steps_per_epoch=0),
            lambda path: path.write_text("[]"),
        ),
    ],
)
def test_a_damaged_result_is_refused_by_every_command(gacli, finished, damage):
    damage(finished / "result.json")
    message = refusals(gacli, finished)
    assert "result.json" in message and "Remove that file" in message
    assert gacli("resume", finished).output == gacli("report", finished).output == message


@pytest.mark.parametrize("damage", [Path.unlink, edit_json(without="metrics")])
def test_a_resume_writes_a_lost_result_again(gacli, finished, reference, damage):
    damage(finished / "result.json")
    report = gacli("report", finished)
    assert (report.code, "result.json is missing or incomplete" in report.output) == (0, True)
    assert gacli("resume", finished, "epochs=2").code == 2
    assert gacli(*command_in(report.output)).code == 0
    for field in ("status", "steps", "metrics", "best_step"):
        assert result(finished)[field] == result(reference)[field]


def test_a_result_that_is_damaged_in_mid_run_is_replaced(tmp_path):
    folder = RunFolder(tmp_path)
    folder.result.write_text("{")
    folder.update_result(status="running")
    assert folder.read_result() == {"format_version": 2, "status": "running"}


@pytest.mark.parametrize("damage", [Path.unlink, drop_last_lines, edit_text("seed: 0", "seed: [")])
def test_a_lost_config_can_be_written_again(gacli, tiny, finished, damage):
    started_in = f"import_dir={read_config(finished / 'config.yaml').import_dir}"
    damage(finished / "config.yaml")
    message = refusals(gacli, finished)
    assert gacli("resume", finished).output == message
    assert "config.yaml" in gacli("report", finished).output
    assert message.endswith(f"gacli train OVERRIDES --cfg job > {finished}/config.yaml\n")
    (finished / "config.yaml").write_text(gacli("train", *tiny, started_in, "--cfg", "job").output)
    assert "already finished" in gacli("resume", finished).output


def test_an_edited_config_is_named(finished, capfd):
    edit_text("seed: 0", "seed: 1")(finished / "config.yaml")
    saved_model(RunFolder(finished), best=False)
    assert "config.yaml has changed since the run last trained" in capfd.readouterr().err


@pytest.mark.parametrize(
    "line",
    [b'\0\0"loss": 0.5}', b"\xff\xfe{", b"", b"[5]", b'{"loss": 1}', b'{"step": "5"}',
     b'{"step": 5, "loss": "low"}'],
)  # fmt: skip
def test_a_garbled_record_is_skipped_and_its_gap_is_named(finished, line):
    folder = RunFolder(finished)
    lines = folder.metrics.read_bytes().splitlines()
    folder.metrics.write_bytes(b"\n".join([*lines[:4], line, *lines[5:], b'{"step": 1']))
    assert [record["step"] for record in folder.read_metrics()] == [1, 2, 3, 4, *range(6, 13)]
    (warning,) = report_warnings(folder)
    assert "no readable record from step 5 to 5" in warning


@pytest.mark.parametrize("damage", [Path.unlink, cut])
def test_a_report_names_the_steps_that_its_curves_lack(gacli, finished, damage):
    damage(finished / "metrics.jsonl")
    run = gacli("report", finished)
    assert run.code == 0 and re.search(rf"no readable record from step \d+ to {STEPS}", run.output)


def test_a_comparison_does_not_drop_a_run_that_lost_a_file(gacli, reference):
    for name in ("config.yaml", "result.json"):
        (shutil.copytree(reference, Path("runs", f"no-{name}")) / name).unlink()
    run = gacli("report", "runs", "-o", "both.html")
    assert (run.code, run.output.count("is missing")) == (0, 2), run.output
    assert all(name in Path("both.html").read_text() for name in ("no-config", "no-result"))


def test_a_folder_in_the_place_of_the_log_is_named(gacli, finished):
    (finished / "train.log").unlink()
    (finished / "train.log").mkdir()
    run = gacli("resume", finished, "epochs=4")
    assert (run.code, "train.log is in the way. Remove it." in run.output) == (2, True)


def test_a_model_with_any_one_byte_changed_never_gives_a_traceback(reference, tmp_path):
    whole, path = (reference / "model.keras").read_bytes(), tmp_path / "model.keras"
    found = set()
    # The zip's headers are at its two ends.
    for place in (*range(60), *range(-250, 0)):
        changed = bytearray(whole)
        changed[place] ^= 0xFF
        path.write_bytes(changed)
        found.add(find_damage(path))
    assert found == {None, f"{path} is damaged"}

import subprocess
import sys
import time

import psutil
import pytest
import yaml

from gacli import __version__
from gacli.cli.arguments import COMMANDS
from gacli.config.compose import compose

WATCHED = """
import sys
import time
from gacli.cli import main
import gacli.launch.process.parent

def refuse(*_, **__):
    raise AssertionError("a TensorFlow process was started")

gacli.launch.process.parent.warm_up = gacli.launch.process.parent.Child.__init__ = refuse
print([main(line.split()) for line in sys.argv[1:]])
print(sorted({"tensorflow", "keras", "numpy", "pandas", "optuna"} & set(sys.modules)))
"""


def test_answers_and_config_errors_need_no_heavy_import(tmp_path):
    answers = ["--help", "--version", "ls", "train --help", "train --cfg job", "train --dry-run"]
    answers += ["train -m seed=0,1 --dry-run", "search seed=0,1 --dry-run"]
    errors = ["train acum_steps=2", "train accumulation=none accum_steps=2", "train -m epochs=1,0"]
    errors += ["train dataset=arrays dataset.path=no.npz", "search seed=0,1 search.metric=val_acc"]
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, *answers, *errors],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines()[-2:] == [str([0] * len(answers) + [2] * len(errors)), "[]"]
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_version_and_help(gacli):
    assert gacli("--version").output == f"gacli {__version__}\n"
    overview = gacli().output
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        answer = gacli(command, "--help")
        assert (answer.code, answer.output.split()[:3]) == (0, ["usage:", "gacli", command])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("trian", "Did you mean 'train'?"),
        ("epochs=3", "gacli train epochs=3"),
        ("train --dryrun", "Did you mean '--dry-run'?"),
        ("train --epochs 3", "without dashes"),
        ("train --config-dir nowhere", "is not a folder"),
        ("train --resolve", "Add --cfg job"),
        ("train --cfg job acum_steps=2", "Did you mean 'accum_steps'?"),
        ("train --cfg job epochs=0", "greater than or equal to 1"),
        ("train sweep.parallel=2", "Add -m"),
        ("train --dry-run accum_steps=3 micro_batch_size=7 strategy=one_device", "disagree"),
        ("ls optimiser", "Did you mean 'optimizer'?"),
    ],
)
def test_a_mistake_exits_2_with_its_remedy(gacli, line, expected):
    answer = gacli(*line.split())
    assert answer.code == 2
    assert expected in answer.output


def test_cfg_shows_every_key_and_can_be_used_as_a_config(gacli, tmp_path):
    shown = gacli("train", "model=cnn", "--cfg", "job", "optimizer.learning_rate=1e-5").output
    expected = compose(["model=cnn", "optimizer.learning_rate=1e-5"])
    assert yaml.safe_load(shown) == expected.model_dump(mode="json")
    (tmp_path / "mine.yaml").write_text(shown)
    assert compose(["--config-name", "mine"]) == expected


def test_cfg_takes_hydras_flags(gacli):
    line = ["train", "epochs=${verify.steps}", "--cfg", "job", "-p", "epochs"]
    assert gacli(*line).output == "${verify.steps}\n"
    assert gacli(*line, "--resolve").output == "8\n"
    assert "path: ???" in gacli("train", "dataset=csv", "--cfg", "job").output
    assert "ProcessLauncher" in gacli("train", "--cfg", "hydra").output


def test_a_dry_run_prints_the_plan(gacli):
    line = ["strategy=mirrored", "strategy.accelerator=cpu", "accum_steps=8", "optimizer=sgd"]
    plan = gacli("train", "--dry-run", *line).output
    assert "256 examples per step = 2 replicas × 8 micro-batches × 16" in plan
    assert "optimizer     sgd\n" in plan
    assert "10 epochs" in plan


def test_ls_lists_built_in_and_own_options_and_points_out_a_clash(gacli, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("# My net.\n_target_: my.build")
    (tmp_path / "model/cnn.yaml").touch()
    _, *lines = gacli("ls", "model", "--config-dir", tmp_path).output.splitlines()
    described = dict(line.split(None, 1) for line in lines)
    assert lines[0].startswith("  mlp (default)")
    assert described["mine"] == "My net."
    assert "clashes with the built-in" in described["cnn"]


def test_a_config_error_ends_the_import_that_began_beside_it(tmp_path):
    command = [sys.executable, "-m", "gacli", "train", "acum_steps=2"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 2
    time.sleep(0.3)  # TensorFlow would take several seconds.
    left = (one.info for one in psutil.process_iter(["cmdline", "cwd"]))
    assert not [one for one in left if one["cwd"] == str(tmp_path) and "forkserver" in str(one)]

"""A folder of someone else's runs no code without --trust. Stock runs and one's own need none."""

import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import yaml

from gacli.config.compose import compose
from gacli.errors import UserError
from gacli.launch.resume import plan_resume
from gacli.runs import trust
from gacli.runs.config_file import read_config, write_config
from gacli.runs.folder import RunFolder
from gacli.runs.integrity import saved_model
from gacli.runs.trust import risks_in_command

STORED = Path(__file__).parents[1] / "released/0.1.0"
READERS = [["evaluate"], ["predict", "x.npy"], ["export"]]
PICKLED = "dataset._target_=gacli.data.pickled.open_pickled dataset.path=run/python_inputs/a.pkl"
WITH_CODE = "model=file model.path=run/python_inputs/a.keras model.code=run/python_inputs/a.pkl"


@pytest.fixture(autouse=True)
def log_in(tmp_path, monkeypatch):
    """Call it to start a new process as the named user."""

    def log_in(name):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "homes" / name))
        monkeypatch.setattr(trust, "_trusted_by_this_process", set())

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    log_in("author")
    return log_in


def write_run(overrides):
    """A finished run with these settings, whose model is never loaded."""
    folder = RunFolder(shutil.copytree(STORED / "own_code/run", Path("run")))
    shutil.copy(folder.best_model, folder.model)
    Path("run/python_inputs").mkdir()
    for name in ("a.pkl", "a.keras"):
        Path("run/python_inputs", name).write_text(name)
    write_config(compose(["max_steps=9", *overrides.split()]), folder.config)
    folder.update_result(status="finished", steps=9)
    return folder


def resume(folder, *overrides):
    return plan_resume(read_config(folder.config, overrides), folder)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("model._target_=own.build", "model._target_"),
        ("dataset._target_=gacli.data.pickled.unpickle dataset.path=a", "dataset._target_"),
        ("dataset.augment.function={_target_:keras.utils.get_file}", "augment.function._target_"),
        ("task.loss={_target_:keras.losses.deserialize}", "task.loss._target_"),
        ("task.metrics=[{_target_:keras.metrics.Mean,a:{_target_:keras.a}}]", "metrics.0.a"),
        ("task=multi_output task.outputs={a:{loss:{_target_:tensorflow.print}}}", "outputs.a.loss"),
        ("model=file model.path=a.keras model.custom_objects=own.Layer", "model.custom_objects"),
        ("import_dir=run", "import_dir"),
        (PICKLED, "dataset.path"),
        (WITH_CODE, "model.code"),
    ],
)
def test_code_needs_trust_once_from_all_but_its_author(gacli, log_in, overrides, key):
    folder = write_run(overrides)
    log_in("author")
    moved = RunFolder(shutil.copytree("run", Path("moved")))
    assert saved_model(moved, best=False) == moved.model and resume(moved)[0] is None

    log_in("reader")
    for command, *rest in [*READERS, ["resume"]]:
        run = gacli(command, "run", *rest)
        assert run.code == 2 and re.search(rf"(?s){key}.*--trust", run.output), run.output
    assert gacli("resume", "run", "--trust").code == 0
    log_in("reader")
    assert saved_model(folder, best=False) == folder.model


@pytest.mark.parametrize(
    "overrides",
    [
        "model=file model.path=run/python_inputs/a.keras",
        "task.loss={_target_:keras.losses.Huber} task.metrics=[{_target_:keras.metrics.AUC}]",
        "optimizer._target_=keras.optimizers.Nadam callbacks=[{_target_:keras.callbacks.EarlyStopping}]",  # noqa: E501
        "experiment=fashion_resource_spec epochs=null",
        "tracker=mlflow tracker.uri=sqlite:///a.db",
    ],
)
def test_a_stock_run_needs_none(log_in, overrides):
    folder = write_run(overrides)
    log_in("reader")
    assert saved_model(folder, best=False) == folder.model and resume(folder)[0] is None


@pytest.mark.parametrize(
    ("overrides", "without"),
    [
        ("callbacks=[{_target_:keras.callbacks.CSVLogger,filename:a}]", None),
        ("strategy.resource_spec=run/hosts.yml", "strategy=one_device"),
        ("tracker=mlflow tracker.uri=http://127.0.0.1:9", "tracker=none"),
    ],
)
def test_what_only_training_uses_needs_trust_only_to_resume(log_in, overrides, without):
    folder = write_run(overrides)
    log_in("reader")
    assert saved_model(folder, best=False) == folder.model
    with pytest.raises(UserError, match="gacli resume run --trust"):
        resume(folder, "import_dir=/mine")
    if without:
        assert resume(folder, without)[0] is None


def test_a_trackers_stored_address_needs_trust_unless_it_is_the_users(log_in, monkeypatch):
    folder, uri = write_run("tracker=mlflow"), "http://127.0.0.1:9"
    state = {"tracker": "mlflow", "project": None, "folder": str(Path("run").resolve()), "uri": uri}
    Path("run/tracker.json").write_text(json.dumps(state))
    with pytest.raises(UserError, match=uri):
        resume(folder)
    with monkeypatch.context() as shell:
        shell.setenv("MLFLOW_TRACKING_URI", uri)
        assert resume(folder)[0] is None
        write_config(read_config(folder.config), folder.config)
    log_in("author")
    assert resume(folder)[0] is None


def set_key(key, value):
    def edit():
        keys = yaml.safe_load(Path("run/config.yaml").read_text())
        group, _, name = key.rpartition(".")
        (keys[group] if group else keys)[name] = value
        Path("run/config.yaml").write_text(yaml.safe_dump(keys))

    return edit


@pytest.mark.parametrize(
    ("overrides", "edit", "message"),
    [
        (PICKLED, lambda: Path("run/python_inputs/a.pkl").write_text("other"), "--trust"),
        (WITH_CODE, lambda: Path("run/python_inputs/a.keras").write_text("other"), "--trust"),
        ("model._target_=own.build model.width=3", set_key("model.width", "other"), "--trust"),
        ("model=hub model.preset=a", set_key("model.preset", "${oc.env:PATH}"), "--trust"),
        ("", set_key("hydra", {"searchpath": ["pkg://own"]}), "the key `hydra`"),
        ("", set_key("defaults", ["own"]), "the key `defaults`"),
    ],
)
def test_ones_own_folder_that_comes_back_with_other_code_is_refused(overrides, edit, message):
    folder = write_run(overrides)
    edit()
    with pytest.raises(UserError, match=message):
        saved_model(folder, best=False)


@pytest.mark.parametrize("command", ["train", "preview", "verify", "search"])
def test_repeating_a_run_from_its_config_needs_trust_too(gacli, log_in, command):
    write_run("model._target_=own.build")
    log_in("reader")
    run = gacli(command, "--config-name", "run/config.yaml")
    assert (run.code, "own.build" in run.output, "--trust" in run.output) == (2, True, True)
    assert gacli("train", "--config-dir", "run", "--trust", "--dry-run").code == 0


def test_an_edit_that_adds_no_code_keeps_the_trust():
    folder = write_run("model._target_=own.build")
    set_key("jit", True)()
    assert saved_model(folder, best=False) == folder.model


def test_resume_auto_trusts_its_own_command_but_not_the_folders_pickles(log_in):
    command = f"model._target_=own.build max_steps=9 resume=auto {PICKLED}"
    folder = write_run(command)
    log_in("reader")
    with pytest.raises(UserError) as refusal:
        plan_resume(compose(command.split()), folder, from_command=True)
    assert "a.pkl" in str(refusal.value) and "own.build" not in str(refusal.value)


def test_without_a_writable_home_the_process_still_trusts_what_it_wrote(tmp_path, log_in):
    (tmp_path / "homes").write_text("a file in the way")
    folder = write_run("model._target_=own.build")
    assert saved_model(folder, best=False) == folder.model
    log_in("author")
    assert saved_model(folder, best=False, trust=True) == folder.model


@pytest.mark.parametrize(
    ("line", "is_risky"),
    [
        ("optimizer.learning_rate=tag(log,interval(1e-4,1e-1))", False),
        ("optimizer=sgd,adam", False),
        ("dataset.path='/home/code/a.csv'", False),
        ("task.loss={_target_:keras.losses.Huber,delta:2}", False),
        ("hydra/sweeper=gacli_search", False),
        ("optimizer._target_=keras.optimizers.Adam,own.make", True),
        ("task.loss={_target_:keras.losses.Huber},{_target_:own.loss}", True),
        ("model={code:a.pkl}", True),
        ("++import_dir=a", True),
        ("experiment=../../a", True),
        ("model@task.loss=mlp", True),
        ("hydra.launcher.setup=[a]", True),
        ("hydra/launcher=submitit_slurm", True),
        ("model.preset=${oc.env:PATH}", True),
    ],
)
def test_a_sweeps_overrides_are_judged_by_their_text(line, is_risky):
    assert bool(risks_in_command([line])) == is_risky


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


@pytest.mark.slow
def test_a_pickle_runs_only_with_trust(gacli):
    shutil.copytree(STORED / "python_inputs/run", "run")
    (file,) = Path("run/python_inputs").glob("*.pkl")
    file.write_bytes(pickle.dumps(Touch()))
    shutil.copy(STORED / "own_code/run/best.keras", "run")
    for arguments in (["evaluate", "--best"], ["export", "--best"], ["resume"], ["report"]):
        gacli(*arguments, "run")
        assert not Path("ran").exists()
    gacli("evaluate", "run", "--best", "--trust")
    assert Path("ran").exists()

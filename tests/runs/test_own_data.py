"""`gacli evaluate` never scores examples that trained as if they had been held out."""

import shutil
from pathlib import Path

import pytest

import gacli.data
from gacli.errors import UserError
from gacli.inference.own_data import load_checked
from gacli.runs.config_file import read_config
from gacli.runs.folder import RunFolder
from gacli.tasks import make_task

STORED = Path(__file__).parents[1] / "released/0.1.0"
SALES = Path("data/sales.csv")


@pytest.fixture(autouse=True)
def stored_run(tmp_path, monkeypatch):
    """A table of 31 rows, of which 3 were held out for validation and 5 for the test."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "table_outputs/run", "run")
    SALES.parent.mkdir()
    for name in (SALES, "new.csv"):
        shutil.copy(STORED / SALES, name)
    add_a_row(Path("new.csv"))


def add_a_row(path):
    path.write_text(f"{path.read_text('utf-8')}s0x,2020-01-02,2,Nord,lift,flat,6\n", "utf-8")


def scored(*overrides, on_test=False):
    folder = RunFolder(Path("run"))
    config = read_config(folder.config, overrides)
    saved = gacli.data.DataInfo.from_json(folder.data_info.read_text("utf-8"))

    def load():
        targets = make_task(config.task).targets
        return gacli.data.load(config.dataset, task=targets, seed=config.seed, saved=saved)

    data = load_checked(load, config, folder, on_test=on_test)
    return (data.test if on_test else data.validation).size


def test_the_runs_own_splits_and_new_files_are_scored():
    assert (scored(), scored("dataset.cache=false"), scored(on_test=True)) == (3, 3, 5)
    assert scored("dataset.path=new.csv") == scored("dataset.validation_path=new.csv") == 32
    assert scored("dataset.test_fraction=null", "dataset.test_path=new.csv", on_test=True) == 32


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["dataset.validation_path=new.csv"],
        ["import_dir=a"],
        ["dataset.skip_unlabelled=true"],
        ["dataset.skip_corrupt=true"],
        ["dataset.images=[]"],
    ],
)
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_an_edited_file_is_refused(overrides, has_checkpoint):
    add_a_row(SALES)
    SALES.write_text(SALES.read_text("utf-8").replace("s0x", "s0y"), "utf-8")
    if not has_checkpoint:
        shutil.rmtree("run/checkpoints")
    with pytest.raises(UserError, match="has changed since the model trained"):
        scored(*overrides)


@pytest.mark.parametrize("on_test", [False, True])
@pytest.mark.parametrize("line", ["dataset.split_seed=1", "dataset.test_fraction=0.5"])
def test_another_split_of_the_training_data_is_refused(line, on_test):
    with pytest.raises(UserError, match=f"With another {line.partition('=')[0]}"):
        scored(line, on_test=on_test)


@pytest.mark.parametrize("other", ["dataset.shuffle=false", "dataset.path=copy.csv"])
def test_no_other_key_lets_the_training_data_be_split_anew(other):
    shutil.copy(SALES, "copy.csv")
    assert scored(other) == 3
    with pytest.raises(UserError, match=r"With another dataset\.split_seed"):
        scored("dataset.split_seed=1", other)


def test_a_seed_that_was_edited_in_the_config_is_refused():
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("\nseed: 0", "\nseed: 1"))
    with pytest.raises(UserError, match="the way it is split"):
        scored()

"""`task.name` chooses the task's schema, as `_target_` chooses the dataset's."""

import shutil

import pytest

from gacli.config.compose import compose
from gacli.config.hydra import loader, sources
from gacli.config.hydra.grid import JobComposer
from gacli.config.schema import tasks
from gacli.config.schema.tags import Recipe
from gacli.errors import UserError
from gacli.runs.config_file import read_config, write_config

TEXT = ["dataset=text", "dataset.path=/a"]


class WithOwnKeys(tasks.SCHEMAS["language_model"]):
    usual: Recipe[int] = 1
    other: Recipe[int] = 1


@pytest.fixture(autouse=True)
def a_dataset_sets_a_key_of_its_usual_task(monkeypatch, tmp_path):
    conf = shutil.copytree(sources.BUILT_IN, tmp_path / "conf")
    with (conf / "dataset/text.yaml").open("a") as option:
        option.write("  usual: 2\n")
    for module in (loader, sources):
        monkeypatch.setattr(module, "BUILT_IN", conf)
    monkeypatch.setitem(tasks.SCHEMAS, "language_model", WithOwnKeys)


def test_the_name_chooses_the_keys_and_their_defaults():
    config = compose([*TEXT, "seed=${task.other}"])
    assert (config.task.usual, config.seed) == (2, 1)
    assert compose(["task.metrics=[]"]).task.name == "classification"
    with pytest.raises(UserError, match=r"task\.name=regresion: .* Did you mean 'regression'"):
        compose(["task.name=regresion"])


@pytest.mark.parametrize("choice", ["task=regression", "task.name=regression"])
def test_another_task_drops_only_the_keys_that_the_user_did_not_set(choice, tmp_path):
    wanted = compose(["task=regression"]).task
    assert compose([*TEXT, choice]).task == wanted
    write_config(compose(["task=language_model"]), tmp_path / "saved.yaml")
    assert read_config(tmp_path / "saved.yaml", [choice]).task == wanted
    with pytest.raises(UserError, match=r"task\.usual"):
        compose([*TEXT, choice, "task.usual=2"])


def test_each_job_of_a_sweep_over_names_gets_its_own_schema():
    composer = JobComposer(own := loader.Loader(), own.compose([]))
    names = ["language_model", "regression"]
    assert [composer.compose([*TEXT, f"task.name={name}"]).task.name for name in names] == names

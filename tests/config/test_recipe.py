"""A run keeps its folder and its recipe, whatever keys are added."""

import json
from pathlib import Path
from typing import Literal

import pytest

from gacli.config.compose import compose
from gacli.config.recipe import recipe
from gacli.config.schema import Config, datasets, models
from gacli.config.schema.augment import AugmentConfig
from gacli.config.schema.section import Count, Section
from gacli.config.schema.tags import Layout, Recipe
from gacli.launch.resume import auto_folder
from gacli.runs.config_file import read_config, write_config

# Commands, with the names that format 1 gave their folders under `resume=auto`.
NAMES = json.loads(Path(__file__).with_name("auto_names.json").read_text())


@pytest.mark.parametrize("command", NAMES)
def test_a_command_finds_the_folder_of_format_1(command, tmp_path, monkeypatch):
    monkeypatch.setenv("GACLI_OUTPUTS", str(tmp_path))
    (tmp_path / NAMES[command]).mkdir()
    assert auto_folder(compose(command.split())).path.name == NAMES[command], (
        "Old runs would start over. Did a default change without an entry in runs/migrations.py?"
    )


class Adapter(Section):
    rank: Recipe[Count | None] = None
    path: Recipe[Path | None] = None


class LaterAugment(AugmentConfig):
    blur: Recipe[float] = 0


class LaterDataset(datasets.SlicedImagesConfig):
    augment: LaterAugment = LaterAugment()
    masks: Recipe[Path | None] = None
    readers: Layout[Count] = 1


class LaterMlp(models.MlpConfig):
    padding: Recipe[Literal["valid", "same"]] = "valid"  # The CNN has had this name all along.
    adapter: Adapter = Adapter()


class LaterConfig(Config):
    adapter: Adapter = Adapter()
    prefetch: Layout[bool] = False


@pytest.fixture
def add_keys(monkeypatch):
    def add():
        monkeypatch.setitem(datasets.SCHEMAS, "gacli.data.tfds_set.open_bundled", LaterDataset)
        monkeypatch.setitem(models.SCHEMAS, "gacli.models.mlp.build", LaterMlp)
        monkeypatch.setattr("gacli.config.compose.Config", LaterConfig)

    return add


def test_an_added_key_changes_the_name_only_as_a_recipe_key_off_its_default(
    add_keys, tmp_path, monkeypatch
):
    def name(*overrides):
        return auto_folder(compose(overrides)).path.name

    monkeypatch.chdir(tmp_path)
    add_keys()

    same = ["model.padding=valid", "dataset.augment.blur=0", "dataset.readers=4", "prefetch=true"]
    assert name() == name(*same) == "auto-af4951db0d"
    others = ["adapter.rank=4", "adapter.path=/a", "adapter.path=/b", "model.adapter.rank=4"]
    others += ["model.padding=same", "dataset.augment.blur=0.2", "dataset.masks=/a"]
    assert len({name(), *map(name, others)}) == len(others) + 1


def test_a_config_saved_before_a_key_was_added_has_the_same_recipe(add_keys, tmp_path):
    path = tmp_path / "config.yaml"
    write_config(compose(["seed=3"]), path)
    add_keys()
    now = recipe(compose(["seed=3"]))
    assert {"adapter.rank", "dataset.augment.blur", "model.adapter.rank"} <= now.keys()
    assert recipe(read_config(path)) == recipe(read_config(path, ["accum_steps=2"])) == now
    assert recipe(read_config(path, ["adapter.rank=2"])) != now

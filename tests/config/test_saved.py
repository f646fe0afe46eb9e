import sys

import pytest

from gacli.config.compose import compose
from gacli.runs.config_file import config_from_text, config_to_text, read_config, write_config


@pytest.fixture
def saved(tmp_path):
    def save(*overrides):
        config = compose(overrides)
        write_config(config, tmp_path / "config.yaml")
        return config

    return save


def test_a_saved_config_repeats_its_run_in_a_new_folder(saved, tmp_path):
    overrides = ["model=resnet", "dataset=mnist", "optimizer=sgd", "optimizer.learning_rate=1e-5"]
    overrides += ["memory_limit=1.5GiB", "callbacks=[{_target_:keras.callbacks.TerminateOnNaN}]"]
    saved(*overrides, "run_dir=somewhere", "resume=auto")
    assert compose(["--config-dir", str(tmp_path), "--config-name", "config"]) == compose(overrides)
    assert read_config(tmp_path / "config.yaml") == compose(overrides)


def test_a_config_travels_as_text_and_takes_overrides():
    recipe = ["model=resnet", "validation.metric=a${b", "seed=5"]
    text = config_to_text(compose([*recipe, "strategy=mirrored", "strategy.devices=3"]))
    assert config_from_text(text).strategy.devices == 3
    assert config_from_text(text, ["strategy=auto"]) == compose(recipe)


def test_choosing_an_option_replaces_the_saved_section(saved, tmp_path):
    saved("dataset=mnist", "strategy=mirrored", "strategy.devices=3", "seed=5")
    config = read_config(
        tmp_path / "config.yaml", ["strategy=one_device", "dataset=arrays", "dataset.path=/a"]
    )
    assert config == compose(["strategy=one_device", "dataset=arrays", "dataset.path=/a", "seed=5"])


@pytest.mark.parametrize(
    ("override", "split"),
    [("accum_steps=2", (2, None)), ("micro_batch_size=8", (None, 8)), ("seed=1", (4, 64))],
)
def test_either_key_of_the_split_replaces_both(saved, tmp_path, override, split):
    saved("accum_steps=4", "micro_batch_size=64")
    config = read_config(tmp_path / "config.yaml", [override])
    assert (config.accum_steps, config.micro_batch_size) == split


def test_an_experiments_options_replace_the_saved_sections(saved, tmp_path):
    saved("optimizer=lion", "seed=5")
    config = read_config(tmp_path / "config.yaml", ["experiment=mnist_accumulate"])
    assert config == compose(["experiment=mnist_accumulate", "seed=5"])


def test_a_run_is_repeated_from_inside_its_folder(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert compose(["--config-name", "config"]) == compose([])
    saved("seed=5")
    assert (compose(["--config-name", "config"]).seed, compose([]).seed) == (5, 0)


def test_files_and_modules_are_found_from_another_working_folder(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "project").mkdir()
    (tmp_path / "project/a_saved_module.py").write_text("def build(): return 'mine'")
    monkeypatch.chdir(tmp_path / "project")
    saved("model._target_=a_saved_module.build", "dataset=arrays", "dataset.path=data.npz")
    monkeypatch.chdir(tmp_path)
    config = read_config(tmp_path / "config.yaml")
    assert config.dataset.path == tmp_path / "project/data.npz"
    assert config.model.locate()() == "mine"

"""What the migrations make of a format-1 config. tests/released resumes the runs themselves."""

from pathlib import Path

import pytest

from gacli.config.compose import compose
from gacli.config.keys import known_keys
from gacli.config.recipe import recipe
from gacli.launch.resume import plan_resume
from gacli.runs.config_file import read_config, write_config
from gacli.runs.folder import RunFolder
from gacli.runs.migrations import FORMAT_1_DEFAULTS, with_format_1_defaults

STORED = Path(__file__).parents[1] / "released/0.1.0"


def test_every_migrated_key_exists():
    assert FORMAT_1_DEFAULTS.keys() <= known_keys().keys()


@pytest.mark.parametrize("name", ["hub_chat_lora", "hub_text", "masks_unet", "python_inputs"])
def test_a_migrated_config_is_saved_and_read_again_unchanged(name, tmp_path):
    migrated = read_config(STORED / name / "run/config.yaml")
    assert migrated.dataset.legacy_reading
    write_config(migrated, tmp_path / "config.yaml")
    assert recipe(read_config(tmp_path / "config.yaml")) == recipe(migrated)


def test_resume_auto_keeps_an_old_runs_defaults_and_a_new_run_todays(tmp_path):
    command = ["dataset=chat", "dataset.path=/a", "model=hub", "model.preset=a", "lora.rank=2"]
    today = compose(command)
    old = with_format_1_defaults(today)
    assert (old.optimizer.learning_rate, old.dataset.sequence_length) == (0.001, 512)
    for saved in (old, today):
        write_config(saved, RunFolder(tmp_path).config)
        request, _ = plan_resume(today, RunFolder(tmp_path), from_command=True)
        assert recipe(request.config) == recipe(saved)

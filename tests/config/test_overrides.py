import random
from pathlib import Path

import pytest

from gacli.config.compose import compose
from gacli.config.hydra.overrides import from_shell, parse, to_shell, value_text
from gacli.errors import UserError
from gacli.runs.config_file import read_config, write_config

NAMES = [
    *("a/b=c", "données", "two words", "a,b", "007", "1e3", "true", "12:30", "x[:80%]", "[a]"),
    *("a${b", "${1}", "a\\${}", "it's", 'say "so"', "back\\slash\\", " padded ", "#1", "{a:1}"),
    *("range(3)", "-dash", "new\nline", "*", "~tilde", "日本語"),
]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_a_path_is_taken_as_the_shell_passes_it_and_survives_being_saved(name, tmp_path):
    config = compose(["dataset=arrays", f"dataset.path={name}", f"run_dir={name}"])
    assert config.dataset.path == config.run_dir == tmp_path / name
    config.run_dir.mkdir(parents=True)
    write_config(config, config.run_dir / "config.yaml")
    assert read_config(config.run_dir / "config.yaml").dataset.path == tmp_path / name


def test_random_text_comes_through_the_grammar_unchanged():
    draw = random.Random(0)
    for _ in range(400):
        text = "x" + "".join(draw.choices("\\\\$${{}}'\",=:[]() é#a1", k=draw.randint(0, 8)))
        if "${a" in text or "${é" in text:  # It may be an interpolation.
            continue
        override = from_shell(f"dataset.path={text}")
        assert not parse(override).is_sweep_override()
        assert value_text(override) == text
        assert to_shell(override) == f"dataset.path={text}"


def test_an_interpolation_in_a_path_is_literal_if_it_is_escaped_or_the_path_exists(tmp_path):
    with pytest.raises(UserError, match=r"'x' not found. For a literal \$\{, write \\\$\{"):
        compose(["run_dir=a${x}"])
    assert compose(["run_dir=a\\${x}"]).run_dir == tmp_path / "a${x}"
    Path("a${x}").mkdir()
    assert compose(["run_dir=a${x}"]).run_dir == tmp_path / "a${x}"


def test_a_split_slice_needs_no_quotes_but_may_have_hydras():
    for typed in ("train[:80%]", "'train[:80%]'"):
        assert compose([f"dataset.train_split={typed}"]).dataset.train_split == "train[:80%]"


def test_an_argument_of_ones_own_target_may_hold_any_characters():
    config = compose(["model._target_=my.build", "+model.weights=/a/b=c/données.h5"])
    assert config.model.arguments == {"weights": "/a/b=c/données.h5"}


def test_a_tilde_that_the_shell_left_is_the_home_folder():
    assert compose(["dataset=arrays", "dataset.path=~/a"]).dataset.path == Path.home() / "a"


def test_in_a_sweep_commas_separate_paths_unless_the_whole_is_one():
    def values(argument):
        override = parse(from_shell(argument, sweeping=True))
        if not override.is_sweep_override():
            return override.value()
        return [value.text for value in override.sweep_iterator()]

    assert values("dataset.path=é=1,007") == ["é=1", "007"]
    assert values("dataset.train_split=train[:1%],train[:2%]") == ["train[:1%]", "train[:2%]"]
    assert values("run_dir=a,b") == "a,b"
    Path("a,b").touch()
    assert values("dataset.path=a,b") == "a,b"

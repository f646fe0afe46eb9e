import pytest

from gacli.config.compose import compose
from gacli.errors import UserError


@pytest.fixture
def with_files(tmp_path):
    def write_and_compose(files, *arguments):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return compose([*arguments, "--config-dir", str(tmp_path)])

    return write_and_compose


def test_a_folder_adds_options(with_files):
    files = {
        "model/mine.yaml": "_target_: my.build\nwidth: 3",
        "optimizer/heavy.yml": "defaults: [sgd]\nmomentum: 0.99",
    }
    config = with_files(files, "model=mine", "model.width=4", "optimizer=heavy")
    assert config.model.arguments == {"width": 4}
    assert (config.optimizer.target, config.optimizer.momentum) == ("keras.optimizers.SGD", 0.99)


@pytest.mark.parametrize(("option", "arguments"), [("cnn", ["model=cnn"]), ("mlp", [])])
def test_a_file_with_a_built_in_name_is_not_ignored(with_files, option, arguments):
    with pytest.raises(
        UserError, match=f"{option}.yaml has the name of the built-in model={option}"
    ):
        with_files({f"model/{option}.yaml": "_target_: my.build"}, *arguments)


EXPERIMENT = """\
# Réglages.
# @package _global_
defaults:
  - override /model: cnn
optimizer:
  learning_rate: 1e-2
epochs: 3
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_experiment_saved_on_windows_is_the_same(with_files, encoding):
    files = {"experiment/mine.yaml": EXPERIMENT.replace("\n", "\r\n").encode(encoding)}
    expected = compose(["model=cnn", "optimizer.learning_rate=0.01", "epochs=4"])
    assert with_files(files, "+experiment=mine", "epochs=4") == expected


@pytest.mark.parametrize("head", ["", "defaults: [config, _self_]\n"])
@pytest.mark.parametrize(("name", "flags"), [("config", []), ("mine", ["--config-name", "mine"])])
def test_a_primary_config_lies_over_the_defaults(with_files, head, name, flags):
    files = {f"{name}.yaml": f"{head}epochs: 3\noptimizer: {{learning_rate: 0.5}}"}
    expected = compose(["epochs=3", "optimizer=sgd", "optimizer.learning_rate=0.5"])
    assert with_files(files, "optimizer=sgd", *flags) == expected


def test_a_primary_config_may_choose_other_options_than_the_built_in_one(with_files):
    text = "defaults: [config, override /model: cnn, _self_]\nseed: 2"
    assert with_files({"config.yaml": text}) == compose(["model=cnn", "seed=2"])


def test_a_primary_config_may_list_its_own_options(with_files):
    text = "defaults: [{dataset: mnist}, {model: cnn}, {optimizer: sgd}, _self_]\nseed: 2"
    expected = compose(["dataset=mnist", "model=cnn", "optimizer=sgd", "seed=2", "schedule=cosine"])
    assert with_files({"config.yaml": text}, "+schedule=cosine") == expected


@pytest.mark.parametrize(
    ("files", "arguments", "expected"),
    [
        ({"config.yaml": "epoch: 3"}, [], "Did you mean 'epochs'"),
        ({}, ["-cd", "another"], "--config-dir is given twice"),
        ({"config.yaml": "epochs:3"}, [], "a space after each colon"),
        ({"config.yaml": "model: cnn"}, [], "override /model: cnn"),
        ({"config.yaml": "defaults: config"}, [], "must be a list"),
        ({"config.yaml": "defaults: [{model: cnn}]"}, [], "No dataset is chosen"),
        ({"config.yaml": "run_dir: ${a"}, [], "config.yaml, run_dir"),
        ({"mine.yaml": ""}, ["--config-name", "min"], "Did you mean 'mine'"),
        ({"experiment/a.yaml": "epochs: 3"}, ["experiment=a"], "# @package _global_"),
        ({"model/a.yaml": "defaults: [a]"}, ["model=a"], "includes itself"),
        ({"model/a.yaml": "a: " + "{a: " * 40 + "}" * 40}, ["model=a"], "limit of 32 levels"),
    ],
)
def test_a_mistake_in_a_file_is_named(with_files, files, arguments, expected):
    with pytest.raises(UserError, match=expected):
        with_files(files, *arguments)


def test_nesting_up_to_the_limit_works(with_files):
    text = "_target_: my.build\na: " + "{a: " * 31 + "1" + "}" * 31
    nested = with_files({"model/deep.yaml": text}, "model=deep").model.arguments
    assert str(nested).count("{") == 32

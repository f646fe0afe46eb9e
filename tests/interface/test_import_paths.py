"""Names that saved configs, saved models, other hosts and users' code refer to."""

import ast
import dataclasses
import importlib.util
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import keras
import pytest
import yaml

import gacli
from gacli.cli import main
from gacli.config.compose import compose

REPOSITORY = Path(__file__).parents[2]
# A run's config.yaml holds these as text, and a resume compares that text.
TARGETS = {
    "dataset/arrays": "gacli.data.arrays.open_arrays",
    "dataset/csv": "gacli.data.table.open_csv",
    "dataset/fashion_mnist_small": "gacli.data.tfds_set.open_bundled",
    "dataset/image_folder": "gacli.data.image_folder.open_image_folder",
    "dataset/text": "gacli.data.text.open_text",
    "dataset/tfds": "gacli.data.tfds_set.open_tfds",
    **{
        f"model/{name}": f"gacli.models.{name}.build"
        for name in ("application", "cnn", "file", "hub", "mlp", "resnet", "transformer")
    },
    "hydra/launcher/gacli": "hydra_plugins.gacli_plugins.ProcessLauncher",
    "hydra/sweeper/gacli": "hydra_plugins.gacli_plugins.GridSweeper",
    "hydra/sweeper/gacli_search": "hydra_plugins.gacli_plugins.SearchSweeper",
}
# Each class's required fields, then its optional ones. A new field needs a default, or else
# users' calls and older files would lack it.
FIELDS = {
    "gacli.data.Data": ("train validation info", "to_model_input notices"),
    "gacli.data.Split": ("size fetch fingerprint", ""),
    "gacli.data.DataInfo": (
        "input_shape input_dtype target_shape",
        "classes class_names vocabulary_size pad_id label_name target_mean target_deviation kind "
        "preprocessing fingerprint",
    ),
    # A checkpoint holds its fields by name. The class itself may move.
    "gacli.assembly.position.Position": (
        "",
        "step examples skipped_steps epoch_loss_sum epoch_examples scored_step metrics best_score "
        "best_step score_to_beat validations_without_gain stopped_early split_invariant data "
        "blueprint callbacks",
    ),
    # Users' model functions receive its fields by name. The class itself may move.
    "gacli.models.spec.Problem": (
        "task input_shape input_dtype target_shape",
        "classes vocabulary_size pad_id target_mean target_deviation",
    ),
}
NAMES = {
    "gacli": "__version__",
    "gacli.data": "Data DataInfo Split Tokenizer load",
    "gacli.data.Tokenizer": "name vocabulary_size pad_id start_id end_id encode decode",
    "gacli.models.spec.Problem": "output_shape",
}


@pytest.mark.parametrize("option", TARGETS)
def test_a_built_in_option_keeps_its_target(option):
    keys = yaml.safe_load((REPOSITORY / "conf" / f"{option}.yaml").read_text())
    assert keys.get(option.partition("/")[0], keys)["_target_"] == TARGETS[option]
    assert callable(pkgutil.resolve_name(TARGETS[option]))


@pytest.mark.parametrize("name", FIELDS)
def test_a_class_keeps_its_fields(name):
    required, optional = (set(names.split()) for names in FIELDS[name])
    fields = dataclasses.fields(pkgutil.resolve_name(name))
    assert {field.name for field in fields} >= required | optional
    missing = dataclasses.MISSING
    assert {f.name for f in fields if f.default is f.default_factory is missing} <= required


@pytest.mark.parametrize("owner", NAMES)
def test_public_names_stay(owner):
    assert set(dir(pkgutil.resolve_name(owner))) >= set(NAMES[owner].split())


def test_keras_finds_the_classes_that_saved_models_name():
    for name in (
        "GradientAccumulateModel",
        "GradientAccumulateOptimizer",
        "AccumBatchNormalization",
    ):
        public = getattr(gacli, name)
        assert keras.saving.get_registered_object(f"gacli>{name}") is public
    importlib.import_module("gacli.assembly.optimizer")
    schedule = keras.saving.get_registered_object("gacli>Schedule")
    assert issubclass(schedule, keras.optimizers.schedules.LearningRateSchedule)


def test_a_config_can_name_a_built_in_file():
    config = compose(
        ["strategy=multi_worker", "strategy.resource_spec=${built_in:resource_spec.yml}"]
    )
    assert config.strategy.resource_spec.is_file()


def test_entry_points():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["gacli"] == "gacli.cli:main"
    assert pkgutil.resolve_name("gacli.cli:main") is main
    printed = subprocess.check_output([sys.executable, "-m", "gacli", "--version"], text=True)
    assert printed == f"gacli {gacli.__version__}\n"
    # A host with any version of gacli runs `python -m gacli.launch.remote` over SSH.
    remote = Path(importlib.util.find_spec("gacli.launch.remote").origin)
    assert 'if __name__ == "__main__":' in remote.read_text()


def test_every_module_and_function_named_in_a_string_exists():
    """Child processes import these by name, so neither mypy nor the import rules see them."""
    sources = [*REPOSITORY.glob("gacli/**/*.py"), *REPOSITORY.glob("hydra_plugins/*.py")]
    names = {
        node.value
        for source in sources
        for node in ast.walk(ast.parse(source.read_bytes()))
        if isinstance(node, ast.Constant)
        and re.fullmatch(r"gacli(\.\w+){2,}|gacli[.\w]*:\w+", str(node.value))
    }
    assert any(":" in name for name in names)
    for name in names:
        pkgutil.resolve_name(name)

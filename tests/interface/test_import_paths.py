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
    "dataset/chat": "gacli.data.chat.open_chat",
    "dataset/csv": "gacli.data.table.open_csv",
    "dataset/fashion_mnist_small": "gacli.data.tfds_set.open_bundled",
    "dataset/image_folder": "gacli.data.image_folder.open_image_folder",
    "dataset/image_masks": "gacli.data.image_masks.open_image_masks",
    "dataset/pairs": "gacli.data.pairs.open_pairs",
    "dataset/preferences": "gacli.data.chat.open_preferences",
    "dataset/table": "gacli.data.table.open_table",
    "dataset/text": "gacli.data.text.open_text",
    "dataset/tfds": "gacli.data.tfds_set.open_tfds",
    **{
        f"model/{name}": f"gacli.models.{name}.build"
        for name in ("application", "cnn", "file", "hub", "mlp", "resnet", "transformer", "unet")
    },
    "hydra/launcher/gacli": "hydra_plugins.gacli_plugins.ProcessLauncher",
    "hydra/sweeper/gacli": "hydra_plugins.gacli_plugins.GridSweeper",
    "hydra/sweeper/gacli_search": "hydra_plugins.gacli_plugins.SearchSweeper",
}
# The fields that the manual shows: each class's required ones, then its optional ones. A new field
# needs a default, or else users' calls would lack it.
FIELDS = {
    "gacli.data.Data": ("train validation info", "test to_model_input"),
    "gacli.data.Split": ("size fetch fingerprint", "name_of"),
    "gacli.data.DataInfo": (
        "input_shape input_dtype target_shape",
        "classes class_names vocabulary_size pad_id",
    ),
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


def test_keras_finds_the_classes_that_saved_models_name():
    for name in (
        "GradientAccumulateModel",
        "GradientAccumulateOptimizer",
        "AccumBatchNormalization",
    ):
        public = getattr(gacli, name)
        assert keras.saving.get_registered_object(f"gacli>{name}") is public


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

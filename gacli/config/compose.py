"""Turns a command line into a frozen `Config`. Only Hydra's plug-ins are given a `DictConfig`."""

import argparse
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException
from pydantic import ValidationError

from gacli.config.explain import explain
from gacli.config.hydra.interpolation import limited_interpolation
from gacli.config.hydra.loader import Loader
from gacli.config.hydra.overrides import from_shell
from gacli.config.keys import is_section
from gacli.config.schema.root import Config, ValidationConfig
from gacli.config.schema.section import Section, is_installed_with_gacli
from gacli.config.schema.sweeps import SearchConfig, SweepConfig
from gacli.errors import UserError


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="a key or a group")
    add_folder_arguments(parser)


class _StoreOnce(argparse.Action):
    """Refuses a repeated flag, whose earlier value argparse would silently drop."""

    def __call__(self, _: Any, given: Any, value: Any, flag: str | None = None) -> None:
        if getattr(given, self.dest) not in (None, value):
            raise UserError(
                f"{flag} is given twice. Keep one: --config-name takes an absolute path, and "
                "hydra.searchpath adds folders of options."
            )
        setattr(given, self.dest, value)


def add_folder_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir",
        "-cd",
        action=_StoreOnce,
        type=lambda text: Path(text).expanduser().absolute(),
        metavar="DIR",
        help="a folder of your own configs and options",
    )
    parser.add_argument(
        "--config-name",
        "-cn",
        action=_StoreOnce,
        metavar="NAME",
        help="the primary config in that folder",
    )


def compose(arguments: Sequence[str]) -> Config:
    """Compose overrides as the shell passed them, with `--config-dir` and `--config-name`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add_config_arguments(parser)
    given, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise UserError(f"Unknown option {unknown[0]}. Overrides are written as key=value.")
    loader = Loader(given.config_dir, given.config_name)
    return freeze(loader.compose([from_shell(argument) for argument in given.overrides]))


@limited_interpolation()
def resolve(
    composed: DictConfig, only: Iterable[str] | None = None, without: Collection[str] = ()
) -> dict[str, Any]:
    """Return the job's keys as plain values, with interpolations followed.

    The dotted keys in `without` are left out. As in Hydra, they need not resolve.
    """
    if "hydra" in composed:
        HydraConfig.instance().cfg = cast(Any, composed)  # for `${hydra:...}`
    left_out = {"hydra", *without}
    parents = {key[:end] for key in without for end, mark in enumerate(key) if mark == "."}

    def section(node: DictConfig, names: Iterable[Any], prefix: str) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for name in (name for name in names if f"{prefix}{name}" not in left_out):
            value = MISSING if OmegaConf.is_missing(node, name) else node[name]
            if f"{prefix}{name}" in parents and isinstance(value, DictConfig):
                value = section(value, value, f"{prefix}{name}.")
            elif OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
            keys[str(name)] = value
        return keys

    try:
        return section(composed, only or composed, "")
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0]
        if isinstance(error, InterpolationToMissingValueError):
            missing = problem.rpartition(" ")[2]
            raise UserError(
                f"{error.full_key} needs {missing}. Set it with {missing}=..."
            ) from error
        raise UserError(f"{error.full_key}: {problem}. For a literal ${{, write \\${{.") from error


def _own_keys(composed: DictConfig) -> list[str]:
    """Return the user's own keys, which the `Loader` has found to be in use."""
    return list(composed.hydra.get("own_keys", ())) if "hydra" in composed else []


def freeze(composed: DictConfig) -> Config:
    """Resolve and check a config. Of the user's own keys, only the values that they give stay."""
    own = _own_keys(composed)
    keys = _without_missing(resolve(composed, without=own))
    if keys.get("import_dir") is None and not all(map(is_installed_with_gacli, _targets(keys))):
        keys["import_dir"] = str(Path.cwd())
    folder = keys.get("import_dir")
    context = {"import_dir": folder and Path(str(folder)).expanduser().absolute()}
    try:
        config = Config.model_validate(keys, context=context)
    except ValidationError as error:
        raise UserError(explain(error, Config, keys, own)) from error
    if "hydra" in composed and "given_keys" in composed.hydra:
        _unset_defaults(config, set(composed.hydra.given_keys))
    return config


def _unset_defaults(section: Section, given: set[str], prefix: str = "") -> None:
    """Keep the defaults that the `Loader` filled in out of pydantic's record of what was set."""
    for name, field in type(section).model_fields.items():
        key = prefix + (field.alias or name)
        if is_section(field.annotation):
            _unset_defaults(getattr(section, name), given, f"{key}.")
        elif key not in given:
            section.model_fields_set.discard(name)


def check_keys(composed: DictConfig) -> None:
    """Refuse wrong keys and values, but not missing ones, which `--cfg` shows as `???`."""
    try:
        freeze(composed)
    except UserError as error:
        cause = error.__cause__
        details = cause.errors() if isinstance(cause, ValidationError) else []
        # A missing key, or a check between keys, has the whole section as its input.
        if not details or any(
            each["type"] == "extra_forbidden" or not isinstance(each["input"], dict)
            for each in details
        ):
            raise


class SweepSettings(Section):
    """The keys that a sweep needs from a config whose swept keys have no values yet."""

    run_dir: Path | None
    resume: Literal["never", "auto"]
    sweep: SweepConfig
    search: SearchConfig
    validation: ValidationConfig


def freeze_settings(master: DictConfig) -> SweepSettings:
    keys = resolve(master, SweepSettings.model_fields, _own_keys(master))
    try:
        return SweepSettings.model_validate(keys)
    except ValidationError as error:
        raise UserError(explain(error, Config, keys)) from error


def _without_missing(keys: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_missing(value) if isinstance(value, dict) else value
        for key, value in keys.items()
        if value != MISSING
    }


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if "_target_" in value:
            yield str(value["_target_"])
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _targets(item)

"""Hydra's config loader, extended to know the schema. Hydra's plug-ins compose through it too."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, RangeSweep
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from gacli.config.extras import missing_extra
from gacli.config.hydra.interpolation import limited_interpolation
from gacli.config.hydra.overrides import key_of, literal, parse, refuse_sweep
from gacli.config.hydra.sources import (
    BUILT_IN,
    GROUPS,
    SUFFIXES,
    Repository,
    as_config,
    find_file,
    read_mapping,
)
from gacli.config.keys import is_section, known_keys
from gacli.config.own_keys import find_own_keys
from gacli.config.recipe import dotted
from gacli.config.schema.root import VARIANTS, Config
from gacli.config.schema.section import Section
from gacli.errors import UserError
from gacli.messages import did_you_mean

SPLIT_KEYS = {"accum_steps", "micro_batch_size"}
DEFAULT_FOLDERS = [f"{top}/${{now:%Y-%m-%d}}/${{now:%H-%M-%S}}" for top in ("outputs", "multirun")]


class Loader(ConfigLoaderImpl):
    """Composes as Hydra does, but no key needs a `+`, and the schema's defaults are filled in.

    A primary config without a defaults list, such as a run's, is laid over the default options.
    """

    def __init__(
        self,
        config_dir: Path | None = None,
        config_name: str | None = None,
        *,
        keys: dict[str, Any] | None = None,
    ) -> None:
        """Find the primary config. `keys` stand in for one that has no file."""
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "gacli")
        primary = _find_primary(config_dir, config_name)
        search_path = create_config_search_path(f"file://{BUILT_IN}")
        before_schema = SearchPathQuery(provider="schema")
        for folder in dict.fromkeys(filter(None, [config_dir, primary and primary.parent])):
            search_path.prepend("command-line", f"file://{folder.absolute()}", before_schema)
        super().__init__(search_path)
        self.repository: Repository = Repository(search_path)

        content = read_mapping(primary) if primary else keys or {}
        defaults = content.get("defaults")
        self.config_name = primary.name if primary and "defaults" in content else "config"
        self._has_every_group = defaults is None or any(
            entry in ("config", "/config") for entry in defaults
        )
        self._overlay = {} if "defaults" in content else content
        self._primary = primary
        if isinstance(hydra := self._overlay.get("hydra"), dict) and "searchpath" in hydra:
            raise UserError(
                f"{primary} sets hydra.searchpath, so it needs `defaults: [config, _self_]`."
            )
        self._overridden: set[str] = set()
        self._merged: list[Any] = []
        """The contents of the files that the latest config was composed of."""

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        return self.load_configuration(self.config_name, list(overrides), mode)

    @limited_interpolation()
    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        def load(lines: list[str]) -> DictConfig:
            self._merged = []
            return ConfigLoaderImpl.load_configuration(
                self, config_name, lines, run_mode, from_shell, validate_sweep_overrides
            )

        self._overridden = {key_of(line) for line in overrides}
        try:
            lines = [self._for_hydra(line, run_mode) for line in overrides]
            lines += filter(None, map(_first_value_of_own_key, lines.copy()))
            if self._overlay:  # An experiment chooses options too.
                defaults = self.compute_defaults_list(config_name, lines, run_mode)
                self._overridden |= set(defaults.overrides.override_choices)
            config = load(lines)
            if replaced := _replaced_options(config):
                kept = [line for line in lines if key_of(line) not in replaced]
                config = load([*kept, *(f"~{group}" for group in replaced)])
        except HydraException as error:
            raise UserError(_describe(error)) from error
        except ValueError as error:
            raise UserError(f"Cannot compose the config: {error}") from error
        except RecursionError as error:
            raise UserError("A config includes itself. Fix its defaults list.") from error
        # Sweepers and launchers read these back, and expect what the user wrote.
        task = [line for line in overrides if not parse(line).is_hydra_override()]
        config.hydra.overrides.task = task
        naming = config.hydra.job.config.override_dirname
        config.hydra.job.override_dirname = get_overrides_dirname(
            list(map(parse, task)),
            [*naming.exclude_keys, "run_dir"],
            naming.item_sep,
            naming.kv_sep,
        )
        with open_dict(config):
            self._drop_keys_of_replaced_variants(config)
            unresolved: Any = OmegaConf.to_container(config)
            if own := find_own_keys(unresolved, self._merged, set(map(key_of, overrides))):
                with open_dict(config.hydra):  # It travels with the config, to `freeze`.
                    config.hydra.own_keys = list(map(literal, own))
            with open_dict(config.hydra):
                config.hydra.given_keys = [key for key in dotted(unresolved) if key in known_keys()]
            _fill_defaults(config, Config)
            _apply_hydra_keys(config)
        for plug_in in ("launcher", "sweeper"):  # Hydra resolves these later, without the limit.
            with suppress(OmegaConfBaseException):
                OmegaConf.to_container(config.hydra[plug_in], resolve=True)
        return config

    def _for_hydra(self, line: str, mode: RunMode) -> str:
        override, key = parse(line), key_of(line)
        if mode is RunMode.RUN:
            refuse_sweep(line)
        if override.is_delete() or override.is_hydra_override() or override.package:
            return line
        if key in GROUPS and not line.partition("=")[2].startswith("{"):
            if not override.is_sweep_override() and not isinstance(override.value(), str):
                raise UserError(f"{line} does not name an option. `gacli ls {key}` lists them.")
            return line.lstrip("+") if self._has_every_group else line
        if key not in Config.model_fields and self.repository.group_exists(key):
            return line
        return "++" + line.lstrip("+")

    def _drop_keys_of_replaced_variants(self, config: DictConfig) -> None:
        """Drop the implied keys that the chosen task lacks.

        A dataset's option sets keys of its usual task, and a saved config spells out defaults.
        Keys that the user set stay, and are refused.
        """
        choices = config.hydra.runtime.choices
        files = (find_file(BUILT_IN / group, str(choices.get(group))) for group in VARIANTS)
        options = [read_mapping(file) for file in files if file]
        for group, variants in VARIANTS.items():
            node = dict(config.items_ex(resolve=False)).get(group)
            if variants.custom or not isinstance(node, DictConfig):
                continue
            implied = {}
            if isinstance(saved := self._overlay.get(group), dict):
                fields = (variants.schema_of(saved) or Section).model_fields
                implied = {key: _default(fields[key]) for key in saved if key in fields}
            for option in options:
                implied |= option.get(group, {})
            own = (variants.schema_of(node) or Section).model_fields
            for key, value in node.items_ex(resolve=False):
                is_implied = (key, value) in implied.items()
                is_typed = f"{group}.{key!s}" in self._overridden
                if own and key not in own and is_implied and not is_typed:
                    del node[key]

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        loaded = super()._load_single_config(default, repo)
        if default.primary and self._overlay:
            kept = as_config(
                _without_replaced(self._overlay, self._overridden), self._primary or "The config"
            )
            loaded.config = OmegaConf.merge(loaded.config, kept)
        if not str(default.config_path).startswith("hydra/"):
            self._merged.append(OmegaConf.to_container(loaded.config))
        return loaded


def _first_value_of_own_key(line: str) -> str | None:
    """Give a swept key that has no default a value, so that the sweep's own config resolves."""
    sweep, key = parse(line).value(), key_of(line)
    if not line.startswith("++") or key in known_keys() or parse(line).is_hydra_override():
        return None
    if isinstance(sweep, RangeSweep | IntervalSweep):
        return f"++{key}={sweep.start}"
    if isinstance(sweep, ChoiceSweep):
        return f"++{key}={next(parse(line).sweep_string_iterator())}"
    return None


def _without_replaced(keys: dict[str, Any], overridden: set[str]) -> dict[str, Any]:
    """Drop each section whose option is overridden, and both keys of the split if one is."""
    replaced = {
        group
        for group in overridden.intersection(GROUPS, keys)
        if isinstance(keys[group], dict)
        and (VARIANTS[group].key if group in VARIANTS else "name") in keys[group]
    }
    if overridden & SPLIT_KEYS and keys.keys() >= SPLIT_KEYS and keys.get("global_batch_size"):
        replaced |= SPLIT_KEYS
    return {key: value for key, value in keys.items() if key not in replaced}


def _find_primary(config_dir: Path | None, name: str | None) -> Path | None:
    """Return the user's own primary config, if there is one."""
    if config_dir is not None and not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    if config_dir is None and name is None:
        return None
    folder = config_dir or Path.cwd()
    found = find_file(folder, name or "config")
    if found is None and name is not None and (config_dir or name != "config"):
        there = [path.stem for path in folder.iterdir() if path.suffix in SUFFIXES]
        raise UserError(
            f"--config-name {name}: {folder} holds no such YAML file."
            + (did_you_mean(name, there) or " Name its folder with --config-dir.")
        )
    return None if found and found.resolve() == BUILT_IN / "config.yaml" else found


def _replaced_options(config: DictConfig) -> list[str]:
    """Return the groups whose `_target_` was overridden, which voids their option's other keys."""
    replaced = []
    for group in VARIANTS:
        file = find_file(BUILT_IN / group, str(config.hydra.runtime.choices.get(group)))
        if file and isinstance(config.get(group), DictConfig):
            option = read_mapping(file)
            target = option.get(group, option).get("_target_")
            if target and target != config[group].get("_target_"):
                replaced.append(group)
    return replaced


def _apply_hydra_keys(config: DictConfig) -> None:
    """Take `run_dir` from Hydra's keys for folders, and refuse its keys that gacli would ignore."""
    hydra = OmegaConf.to_container(config.hydra)
    assert isinstance(hydra, dict)
    for folder in (hydra["run"]["dir"], hydra["sweep"]["dir"]):
        if folder not in DEFAULT_FOLDERS and dict(config.items_ex(False))["run_dir"] is None:
            config.run_dir = folder
    if hydra["job"]["chdir"]:
        raise UserError("gacli stays in the working folder. Remove hydra.job.chdir.")
    if hydra["sweep"]["subdir"] != "${hydra.job.num}":
        raise UserError("A job's folder is named by its number. Remove hydra.sweep.subdir.")
    if hydra["callbacks"]:
        raise UserError("gacli does not call hydra.callbacks. Put Keras callbacks in `callbacks`.")
    if hydra["job"]["env_set"]:
        raise UserError("Jobs inherit gacli's environment. Set it there, not in hydra.job.")


def _fill_defaults(node: DictConfig, schema: type[BaseModel]) -> None:
    """Add the keys that are left at their defaults, so that interpolations can name them."""
    given = dict(node.items_ex(resolve=False))
    for name, field in schema.model_fields.items():
        key = field.alias or name
        if key not in given:
            node[key] = _default(field)
        elif isinstance(given[key], DictConfig) and is_section(field.annotation):
            if schema is Config and key in VARIANTS:
                if chosen := VARIANTS[key].schema_of(node[key]):
                    _fill_defaults(node[key], chosen)
            else:
                _fill_defaults(node[key], field.annotation)  # type: ignore[arg-type]


def _default(field: FieldInfo) -> Any:
    if field.is_required():
        return MISSING
    return to_jsonable_python(field.get_default(call_default_factory=True), by_alias=True)


def _describe(error: HydraException) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and option.startswith("submitit") and not _has_submitit(error):
            return missing_extra(f"{group}={option}", "slurm")
        if error.options:
            return (
                f"{group} has no option '{option}'.{did_you_mean(option, error.options)} "
                f"The options are {', '.join(error.options)}."
            )
    text = str(error).partition("\nConfig search path")[0].strip()
    cause = error.__cause__ or error.__context__
    if isinstance(cause, OmegaConfBaseException) and str(cause).splitlines()[0] not in text:
        text = f"{text}\n{str(cause).splitlines()[0]}".strip()
    return text


def _has_submitit(error: MissingConfigException) -> bool:
    return any(option.startswith("submitit") for option in error.options or ())

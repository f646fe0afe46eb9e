"""Where Hydra finds config files, and how it reads them."""

from pathlib import Path

from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from gacli.config.hydra.overrides import literal
from gacli.config.yaml_file import read_text, read_yaml
from gacli.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds conf/ inside the package; a checkout, beside it.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = (
    *("dataset", "model", "task", "optimizer"),
    *("schedule", "accumulation", "strategy", "tracker", "experiment"),
)
SUFFIXES = (".yaml", ".yml")

# Lets a shipped recipe name a shipped file, wherever gacli is installed.
OmegaConf.register_new_resolver("built_in", lambda name: str(BUILT_IN / name), replace=True)


def find_file(folder: Path, name: str) -> Path | None:
    names = [name] if name.lower().endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_mapping(path: Path) -> dict:
    content = read_yaml(path)
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold `key: value` lines, with a space after each colon.")
    if content and not isinstance(content.get("defaults", []), list):
        raise UserError(f"{path}: `defaults` must be a list, with a dash before each entry.")
    return content or {}


def as_config(content: dict, path: Path | str) -> DictConfig:
    try:
        return OmegaConf.create(content)
    except OmegaConfBaseException as error:
        hint = " For a literal ${, write \\${." if isinstance(error, GrammarParseError) else ""
        raise UserError(f"{path}, {error.full_key}: {str(error).splitlines()[0]}.{hint}") from error


class Folder(ConfigSource):
    """A config folder that is read with gacli's YAML reader, and its limits."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.folder = Path(self.path)
        self.path = literal(self.path)  # Hydra copies it into the config.

    @staticmethod
    def scheme() -> str:
        return "file"

    def file(self, config_path: str) -> Path | None:
        # The user's primary config goes by its file name, so that `config` is always the built-in.
        if self.folder == BUILT_IN:
            return None if config_path == "config.yaml" else find_file(BUILT_IN, config_path)
        return None if config_path == "config" else find_file(self.folder, config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file(config_path)
        assert path is not None
        config = as_config(read_mapping(path), path)
        try:
            header = self._get_header_dict(_directives(read_text(path)))
        except ValueError as error:
            raise UserError(f"{path}: {error}.") from error
        return ConfigResult(self.provider, self.full_path(), config, header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return (self.folder / config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [*(self.folder / config_path).glob("[!._]*")]
        groups = {entry.name for entry in entries if entry.is_dir()}
        configs = {entry.stem for entry in entries if entry.suffix in SUFFIXES}
        wanted = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}
        return sorted(wanted[results_filter])


def _directives(text: str) -> str:
    """Return the `# @package` lines, which Hydra overlooks below a comment or a `---`."""
    return "\n".join(line for line in text.splitlines() if line.lstrip("# ").startswith("@package"))


class Repository(ConfigRepository):
    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources: list[ConfigSource] = [
            Folder(source.provider, source.full_path()) if source.scheme() == "file" else source
            for source in self.sources
        ]

    def files(self, config_path: str) -> list[Path]:
        found = (source.file(config_path) for source in self.sources if isinstance(source, Folder))
        return list(dict.fromkeys(path.resolve() for path in found if path))

    def load_config(self, config_path: str) -> ConfigResult | None:
        files = self.files(config_path)
        if len(files) > 1 and files[0].is_relative_to(BUILT_IN):
            raise UserError(
                f"{files[1]} has the name of the built-in {config_path.replace('/', '=')}. "
                "Rename your file, and choose it by its new name."
            )
        return super().load_config(config_path)

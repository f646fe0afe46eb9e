"""Where Hydra finds config files, and how it reads them."""

from pathlib import Path

from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gacli.config.yaml_file import read_text, read_yaml
from gacli.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package; a checkout, beside it.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = (
    *("dataset", "model", "task", "optimizer"),
    *("schedule", "accumulation", "strategy", "experiment"),
)
SUFFIXES = (".yaml", ".yml")


def find_file(folder: Path, name: str) -> Path | None:
    names = [name] if name.endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_mapping(path: Path) -> dict:
    content = read_yaml(path)
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return content or {}


class Folder(ConfigSource):
    """A config folder that is read with gacli's YAML reader, and its limits."""

    @staticmethod
    def scheme() -> str:
        return "file"

    def file(self, config_path: str) -> Path | None:
        # The user's primary config goes by its file name, so that `config` is always the built-in.
        if Path(self.path) == BUILT_IN:
            return None if config_path == "config.yaml" else find_file(BUILT_IN, config_path)
        return None if config_path == "config" else find_file(Path(self.path), config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file(config_path)
        assert path is not None
        try:
            config = OmegaConf.create(read_mapping(path))
            header = self._get_header_dict(_directives(read_text(path)))
        except (OmegaConfBaseException, ValueError) as error:
            raise UserError(f"{path}: {str(error).splitlines()[0]}") from error
        return ConfigResult(self.provider, self.full_path(), config, header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [*Path(self.path, config_path).glob("[!._]*")]
        groups = {entry.name for entry in entries if entry.is_dir()}
        configs = {entry.stem for entry in entries if entry.suffix in SUFFIXES}
        wanted = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}
        return sorted(wanted[results_filter])


def _directives(text: str) -> str:
    """Hydra overlooks a `# @package` line below a comment or a `---`."""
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
        first, *hidden = self.files(config_path) or [None]
        if hidden and first and first.is_relative_to(BUILT_IN):
            raise UserError(
                f"{hidden[0]} has the name of the built-in {config_path.replace('/', '=')}. "
                "Rename your file, and choose it by its new name."
            )
        return super().load_config(config_path)

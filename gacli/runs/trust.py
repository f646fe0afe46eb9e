"""What in a run's folder can run code, and whether this user has vouched for it.

Nothing in a folder can show who wrote it, and whoever unpacks it owns its files. So, as direnv
does, gacli keeps a list outside all folders: a hash of each thing that this user has trained with
or passed `--trust` for. The list holds no secret, and a folder that moves stays on it.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gacli.config.hydra.overrides import key_of
from gacli.config.hydra.sources import BUILT_IN, GROUPS
from gacli.config.schema import Config, datasets, models
from gacli.config.schema.datasets.python import PickledDataConfig
from gacli.errors import UserError

# Keras's classes and functions that only compute. Others download, write files or import by name.
_HARMLESS_TARGET = (
    r"(tensorflow\.)?keras\.("
    r"(losses|metrics|optimizers|optimizers\.schedules)\.(?!deserialize\b|get\b)[A-Za-z]\w*"
    r"|callbacks\.(EarlyStopping|ReduceLROnPlateau|SwapEMAWeights|TerminateOnNaN))"
)
# The sections that only training reads.
_TRAINING_ONLY = ("callbacks", "optimizer", "strategy", "tracker")
# The keys that make a worker run a command on, or take commands from, another host.
_HOST_KEYS = ("resource_spec", "tpu", "allow_from")
# A resolver, such as ${oc.env:TOKEN}, or an interpolation that could spell one.
_RESOLVER = re.compile(r"\$\{[^}]*[:$]")
_SHIPPED_PLUG_IN = re.compile(r"hydra/(launcher|sweeper)=(gacli|gacli_search|basic)")
_RISKY_TEXT = re.compile(
    r"_target_|\\|\b(import_dir|custom_objects|code|uri|defaults|hydra|"
    + "|".join(_HOST_KEYS)
    + r")(\.\d+)?\s*[:=]"
)

_trusted_by_this_process: set[str] = set()


@dataclass(frozen=True)
class Risk:
    """One setting or file through which a folder could run code, or reach another host."""

    key: str
    shown: str
    digest: str
    file: Path | None = None
    """Set if the digest is of this file's content."""

    @property
    def is_training_only(self) -> bool:
        return self.key.partition(".")[0] in _TRAINING_ONLY


def risks_in_config(config: Config) -> Iterator[Risk]:
    """Find all in a config that could run code or reach a host. A stock config has none."""
    keys = config.model_dump(mode="json")
    for key, section in _sections_with_targets(keys):
        built_in = {"dataset": [*datasets.SCHEMAS], "model": [*models.SCHEMAS]}.get(key, [])
        target = str(section["_target_"])
        if target not in built_in and not re.fullmatch(_HARMLESS_TARGET, target):
            # The arguments count too, since they may be a command for a target to run.
            arguments = getattr(config, key).model_extra if built_in else section
            yield _setting(f"{key}._target_", target, arguments)
    if config.import_dir:
        yield _setting("import_dir", keys["import_dir"])
    if isinstance(config.dataset, PickledDataConfig):
        yield from risk_in_file("dataset.path", config.dataset.path)
    if isinstance(model := config.model, models.FileConfig):
        yield from (_setting("model.custom_objects", name) for name in model.custom_objects)
        if model.code:  # With it, the model's file loads outside Keras's safe mode.
            yield from risk_in_file("model.code", model.code)
            yield from risk_in_file("model.path", model.path)
    spec = config.strategy.resource_spec
    for key in _HOST_KEYS:
        is_shipped = key == "resource_spec" and spec and spec.parent == BUILT_IN
        if keys["strategy"].get(key) not in (None, [], "local") and not is_shipped:
            yield _setting(f"strategy.{key}", keys["strategy"][key])
    if config.tracker.name == "mlflow" and config.tracker.uri != own_address():
        yield from risk_in_address(config.tracker.uri)


def risks_in_text(keys: Any, key: str = "") -> Iterator[Risk]:
    """The resolvers in a config that has yet to be resolved. One could put a secret in a URL."""
    if isinstance(keys, dict | list):
        for name, value in keys.items() if isinstance(keys, dict) else enumerate(keys):
            yield from risks_in_text(value, f"{key}.{name}".lstrip("."))
    elif isinstance(keys, str) and _RESOLVER.search(keys):
        yield _setting(key, keys)


def risks_in_command(
    overrides: Iterable[str], config_files: Iterable[str | None] = ()
) -> list[Risk]:
    """Judge a sweep's overrides by their text, since each job composes other values from them."""
    risks = [_setting("--config-dir or --config-name", name) for name in config_files if name]
    for line in overrides:
        key, value = key_of(line), line.partition("=")[2]
        text = re.sub(rf"_target_\s*:\s*{_HARMLESS_TARGET}\s*(?=[,}}])", "", line)
        is_plain = (
            re.fullmatch(r"(?!hydra)[\w.]+", key)
            and "@" not in line.partition("=")[0]
            and not (key in GROUPS and ("/" in value or "$" in value))
            and not (_RISKY_TEXT.search(text) or _RESOLVER.search(text))
        )
        if not (is_plain or _SHIPPED_PLUG_IN.fullmatch(line.replace("'", ""))):
            risks.append(_setting(key, value))
    return risks


def risk_in_file(key: str, path: Path) -> list[Risk]:
    """The risk in a file's content. A file that cannot be read has none."""
    try:
        if not path.is_file():  # A pipe could give one content now, and another later.
            return [_setting(key, str(path))] if path.exists() else []
        status = path.stat()
        digest = _file_digest(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError:
        return []
    return [Risk(key, str(path), digest, path)]


@cache
def _file_digest(path: Path, version: tuple[int, ...]) -> str:
    """Pickled data may be large, so each version of a file is read once."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def own_address() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI")


def risk_in_address(uri: str | None) -> list[Risk]:
    """A remote MLflow server is a risk, since it would be sent this user's token."""
    is_local = not uri or uri.startswith(("/", "file:", "sqlite:"))
    return [] if is_local else [_setting("tracker.uri", uri)]


def remember(risks: Iterable[Risk]) -> None:
    """Trust these from now on. If the list cannot be written, that lasts as long as the process."""
    for risk in risks:
        _trusted_by_this_process.add(risk.digest)
        with suppress(OSError, RuntimeError):
            _trust_list().mkdir(mode=0o700, parents=True, exist_ok=True)
            (_trust_list() / risk.digest).touch()


def untrusted(risks: Iterable[Risk]) -> list[Risk]:
    return [risk for risk in risks if not _is_trusted(risk)]


def require_trust(folder: Path, risks: Collection[Risk], command: str = "") -> None:
    """Refuse a folder that holds any risk that this user has not vouched for."""
    if not (unknown := untrusted(risks)):
        return
    lines = list(dict.fromkeys(f"  {risk.key}: {risk.shown[:200]}" for risk in unknown))
    remedy = f"run `{command} --trust` once" if command else "add --trust once"
    raise UserError(
        f"{folder} names code or hosts that you have not trained with on this account:\n"
        + "\n".join([*lines[:10], *["  ..."] * (len(lines) > 10)])
        + f"\nThey could do anything that you can. If you wrote it or trust its author, "
        f"{remedy}."
    )


def _is_trusted(risk: Risk) -> bool:
    with suppress(OSError, RuntimeError):
        return risk.digest in _trusted_by_this_process or (_trust_list() / risk.digest).exists()
    return False


def _trust_list() -> Path:
    """A folder with an empty file for each hash, so that hosts that share a home need no lock."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local/state") / "gacli/trusted"


def _setting(key: str, value: Any, arguments: Any = None) -> Risk:
    text = json.dumps([re.sub(r"\.\d+", "", key), value, arguments], sort_keys=True, default=str)
    # The prefix keeps a file whose content is this text from passing for the setting.
    return Risk(key, str(value), f"key-{hashlib.sha256(text.encode()).hexdigest()}")


def _sections_with_targets(value: Any, key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and "_target_" in value:
        yield key, value
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _sections_with_targets(item, f"{key}.{name}".lstrip("."))

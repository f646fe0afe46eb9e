"""Turns the shell's arguments into overrides that Hydra's grammar reads, and back."""

import os
import re
from functools import cache
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from gacli.config.keys import known_keys, types_of
from gacli.config.suggestions import suggest_key
from gacli.config.yaml_file import MAX_DEPTH
from gacli.errors import UserError
from gacli.messages import offer

_KEY = re.compile(r"(\+\+|\+|~)?[\w$][\w$./@-]*", re.ASCII)
_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle)\(.*\)", re.DOTALL)
_QUOTED = re.compile(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*\"""", re.DOTALL)
_ITEM = re.compile(rf"(?:{_QUOTED.pattern})(?=,|$)|(?:\[[^]]*]|\$\{{[^}}]*}}|[^,])+", re.DOTALL)
_INTERPOLATION = re.compile(r"\$\{\.*[^\W\d][\w-]*(?:[.:\[][^}]*)?}")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


@cache
def parse(override: str) -> Override:
    return OverridesParser.create().parse_override(override)


def literal(text: str) -> str:
    """Escape text so that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + r"\${", text)


def value_text(override: str) -> str:
    """Return an override's value as plain text, without Hydra's quotes and escapes."""
    value = parse(override).value()
    if not isinstance(value, str):
        return override.partition("=")[2]
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", value)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def from_shell(argument: str, sweeping: bool = False) -> str:
    """Quote a value that is meant as text, such as a path. Hydra's own syntax passes through."""
    key, equals, value = argument.partition("=")
    if not _KEY.fullmatch(key) or not (equals or key.startswith("~")):
        hint = offer(suggest_key(key, known_keys()))
        raise UserError(f"'{argument}' is not an override. Write it as key=value.{hint}")
    if _depth(key, value) > MAX_DEPTH:
        raise UserError(f"{key[:40]} is nested deeper than the limit of {MAX_DEPTH} levels.")
    if _takes_text(key_of(key), value):
        # In a sweep, commas separate values, unless the whole names a file or the sweep's folder.
        whole = not sweeping or key_of(key) == "run_dir" or os.path.lexists(value)
        if whole or not _FUNCTION.fullmatch(value):
            items = [value] if whole else _items(value)
            return f"{key}={','.join(map(_as_text, items))}"
    try:
        parse(argument)
    except HydraException as error:
        if sweeping and "Unknown function" in str(error):
            raise UserError(
                f"Cannot read '{argument}': Hydra has no such function. Write a,b,c, range(a,b), "
                "interval(a,b), or for a log scale tag(log,interval(a,b))."
            ) from error
        if value.startswith(("[", "{", "'", '"')) or _FUNCTION.fullmatch(value):
            raise UserError(
                f"Cannot read '{argument}': {str(error).splitlines()[-1] or 'bad syntax'}. Lists "
                "are written [a,b], mappings {a:1}, and text inside either goes in quotes."
            ) from error
        items = _items(value) if sweeping else [value]
        return f"{key}={','.join(map(_as_text, items))}"
    return argument


def to_shell(override: str) -> str:
    """Return the plainest argument that `from_shell` turns back into this override."""
    plain = f"{override.partition('=')[0]}={value_text(override)}"
    return plain if _takes_text(key_of(plain), "") and from_shell(plain) == override else override


def with_absolute_path(override: str) -> str:
    """Make an override mean the same in any working folder."""
    key, value = key_of(override), parse(override).value()
    if Path not in types_of(key) or not isinstance(value, str) or "${" in value:
        return override
    return f"{key}={quoted(literal(str(Path(value).expanduser().absolute())))}"


def refuse_sweep(override: str) -> None:
    if parse(override).is_sweep_override():
        raise UserError(
            f"{override} gives several values. Add -m to run a job for each, write a list as "
            f"[a,b], or put text in quotes: \"{key_of(override)}='a,b'\"."
        )


def _takes_text(key: str, value: str) -> bool:
    types = types_of(key)
    if types & {tuple, list, dict} and value.startswith(("[", "{")):
        return False
    return bool(types & {str, Path}) and not types & {int, float, bool}


def _items(value: str) -> list[str]:
    return [item[0] for item in _ITEM.finditer(value)] or [value]


def _as_text(value: str) -> str:
    if value == "null":
        return value
    if os.path.lexists(value):
        return quoted(literal(value))
    if _QUOTED.fullmatch(value):
        return value
    # `${seed}` and `${now:%H}` are interpolations, and `a${b` is an odd name.
    return quoted(value if _INTERPOLATION.search(value) else literal(value))


def _depth(key: str, value: str) -> int:
    level = deepest = key.count(".")
    for character in value:
        level += (character in "[{(") - (character in "]})")
        deepest = max(deepest, level)
    return deepest

"""Pydantic's errors, reworded to name the key, the cause and the remedy."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gacli.config.hydra.sources import GROUPS
from gacli.config.keys import choices, fields_of
from gacli.config.schema.root import VARIANTS, Config
from gacli.config.suggestions import suggest_key
from gacli.messages import did_you_mean, misspelt, offer


def explain(
    error: ValidationError,
    schema: type[BaseModel],
    given: Mapping[str, Any] | None = None,
    own_keys: Sequence[str] = (),
) -> str:
    """Return a line for each mistake.

    `given` is the input, which says what option each group has. `own_keys` are the user's own.
    """
    fields = dict(fields_of(schema))
    by_key: dict[str, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_key(detail, fields), []).append(detail)
    lines = []
    for key, details in by_key.items():
        kind, value = details[0]["type"], details[0]["input"]
        if kind in ("extra_forbidden", "invalid_key"):
            lines.append(_unknown(key, value, schema, given or {}, own_keys))
        elif kind == "missing" and key in VARIANTS and schema is Config:
            lines.append(f"No {key} is chosen. Put `- config` first in your defaults list.")
        elif key in GROUPS and isinstance(value, str):
            lines.append(
                f"In a file, choose an option in the defaults list, not with `{key}: {value}`:\n"
                f"  defaults:\n    - config\n    - override /{key}: {value}\n    - _self_"
            )
        elif kind == "missing":
            lines.append(f"{key} is required. Set it with {key}=...")
        elif kind == "value_error" and isinstance(value, dict):
            reason = _reason(details[0])
            lines.append(reason if key in reason else f"{key}: {reason}")
        else:
            words = choices(fields[key]) if key in fields and isinstance(value, str) else []
            hint = (
                did_you_mean(value, [word for word in words if value in word] or words)
                if words
                else ""
            )
            lines.append(f"{key}={_shown(value)}: {_cause(details)}{hint}")
    return "\n".join(lines)


def _key(detail: ErrorDetails, fields: Mapping[str, Any]) -> str:
    """Drop the names of a union's members, which pydantic puts in the location."""
    parts = [str(part) for part in detail["loc"]]
    if detail["type"] not in ("extra_forbidden", "missing") or parts[-1].isdigit():
        for end in range(len(parts), 0, -1):
            if ".".join(parts[:end]) in fields:
                return ".".join(parts[:end])
    return ".".join(part for part in parts if "[" not in part)


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:80]}..."


def _reason(detail: ErrorDetails) -> str:
    return detail["msg"].removeprefix("Value error, ")


def _cause(details: list[ErrorDetails]) -> str:
    if own := [detail for detail in details if detail["type"] == "value_error"]:
        return _reason(own[0])
    wanted = {
        "int_from_float": "a whole number",
        "int_parsing": "a whole number",
        "int_type": "a whole number",
        "float_parsing": "a number",
        "float_type": "a number",
        "bool_parsing": "true or false",
        "bool_type": "true or false",
        "string_type": "text (in a YAML file, put it in quotes)",
        "path_type": "a path (in a YAML file, put it in quotes)",
        "tuple_type": "a list, as in [1,2]",
        "model_type": "a group of keys, set as in group.key=value",
        "byte_size": "a size, as in 500MB",
        "byte_size_unit": "a size, as in 500MB",
    }
    phrases = [
        wanted.get(detail["type"], detail["msg"].removeprefix("Input should be "))
        for detail in details
    ]
    if not details[0]["msg"].startswith("Input should be") and details[0]["type"] not in wanted:
        return f"{phrases[0]}."
    return f"It must be {', or '.join(dict.fromkeys(phrases))}."


def _unknown(
    key: str, value: Any, schema: type[BaseModel], given: Mapping[str, Any], own_keys: Sequence[str]
) -> str:
    known = dict(fields_of(schema))
    if schema is Config and key == "experiment":
        return "An experiment file must start with the line `# @package _global_`."
    # `+sweeps.parallel=2` is reported as the unknown section `sweeps`.
    while isinstance(value, dict) and value:
        inner, value = next(iter(value.items()))
        key = f"{key}.{inner}"
    group = key.partition(".")[0]
    if schema is Config and group in VARIANTS and isinstance(given.get(group), dict):
        chosen = VARIANTS[group].schema_of(given[group])
        assert chosen, "an unknown option is refused before its keys are read"
        own = dict(fields_of(chosen, f"{group}."))
        if key in known:
            names = ", ".join(name.partition(".")[2] for name in own if "_target_" not in name)
            return (
                f"{key} belongs to another {group} than the chosen one, whose keys are {names}. "
                f"If a config file sets it, '~{key}' drops it."
            )
        known = own | {name: field for name, field in known.items() if name.split(".")[0] != group}
    candidates = [*known, *(GROUPS if schema is Config else ())]
    hint = offer(misspelt(key, own_keys) or suggest_key(key, candidates))
    if not hint and not any(name.startswith(f"{group}.") for name in own_keys):
        hint = f" The keys there are {', '.join(_siblings(key, candidates))}."
    if schema is Config and not misspelt(key, [*candidates, *own_keys]):
        hint += f" A key of your own must be used by another, as ${{{key}}}."
    return f"Unknown key '{key}'.{hint}"


def _siblings(key: str, known: list[str]) -> list[str]:
    parent = key.rpartition(".")[0] + "."
    inside = [name.removeprefix(parent) for name in known if name.startswith(parent)] or known
    return list(dict.fromkeys(name.partition(".")[0] for name in inside))

"""Keys and groups of the user's own, which exist to be interpolated.

They are told from misspelt keys by their use: some `${...}` must lead from a key of gacli's to
them. A `Config` holds only the values that they give.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from gacli.config.keys import known_keys
from gacli.config.schema.root import VARIANTS
from gacli.messages import misspelt

Key = tuple[str, ...]

# The key in `${a.b}`, `${.a}`, `${a[0]}` or `${oc.select:a,0}`. In `${a.${b}}` it finds a and b.
_REFERENCE = re.compile(
    r"""(\\*)\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*['"]?)?(\.*)([\w.\[\]-]*+)(?!:)"""
)
# Hydra's other keys repeat the command line, so a `${...}` in them is no use of a key.
_HYDRA_SECTIONS = ("launcher", "sweeper", "run", "sweep")


def find_own_keys(
    composed: Mapping[str, Any], files: Sequence[Mapping[str, Any]], typed: Collection[str]
) -> list[str]:
    """Return the dotted keys that the schema lacks and that are no mistake.

    `composed` is the unresolved config, `files` are the configs that it was merged from, and
    `typed` are the keys on the command line. A key is accepted if it is in use. So is one that a
    file defines, if its group is in use or an override has taken away its use.
    """
    values = dict(_leaves(composed))
    roots = {key: root for key in values if (root := _own_root(key, composed))}
    if not roots:
        return []
    used = _reachable(values, roots)
    defined = [dict(_leaves(file)) for file in files]
    wanted = {roots[key] for key in used}
    for key, value in (item for file in defined for item in file.items()):
        if key[0] != "hydra":
            targets = (_own_root(target, composed) for target in _references(key, value))
            wanted |= {root for root in targets if root and key[: len(root)] != root}

    def is_spare(key: Key) -> bool:
        homes = [file for file in defined if key in file]
        if not homes or roots[key] not in wanted or (key == roots[key] and ".".join(key) in typed):
            return False
        # A near twin of a key in use, from another file, was meant to override it.
        strangers = (one for one in used if one[:-1] == key[:-1] and one not in homes[0])
        return not misspelt(key[-1], [one[-1] for one in strangers])

    refused = {key for key in roots if key not in used and not is_spare(key)}
    flawed = {roots[key] for key in refused}
    accepted = (
        key if root in flawed else root for key, root in roots.items() if key not in refused
    )
    return [".".join(key) for key in dict.fromkeys(accepted)]


def _reachable(values: Mapping[Key, Any], roots: Mapping[Key, Key]) -> set[Key]:
    """Return the own keys that interpolations lead to, starting from the keys of the schema."""
    below: dict[Key, list[Key]] = defaultdict(list)
    for key, root in roots.items():
        # A reference to a whole section, as `${optimizer}`, is no use of a stray key inside it.
        for length in range(len(root), len(key) + 1):
            below[key[:length]].append(key)
    waiting = [
        key
        for key in values
        if key not in roots and (key[0] != "hydra" or key[1] in _HYDRA_SECTIONS)
    ]
    used: set[Key] = set()
    while waiting:
        key = waiting.pop()
        for target in _references(key, values[key]):
            # The target may be a group of keys, or lie inside one key's list.
            holders = (target[:length] for length in range(1, len(target)))
            found = {*below.pop(target, ()), *(one for one in holders if one in roots)} - used
            used |= found
            waiting += found
    return used


def _own_root(key: Key, composed: Mapping[str, Any]) -> Key | None:
    """Return the shortest start of a key that the schema lacks, or None if the key is gacli's."""
    if key[0] == "hydra":
        return None
    if key[0] in VARIANTS and isinstance(section := composed.get(key[0]), Mapping):
        schema = VARIANTS[key[0]].schema_of(section)
        if schema and schema.model_config.get("extra") == "allow":  # A `_target_`'s arguments.
            return None
    for length in range(1, len(key) + 1):
        name = ".".join(key[:length])
        if name in known_keys():
            return None
        if name not in _sections():
            return key[:length]
    return None


@cache
def _sections() -> set[str]:
    return {key[:index] for key in known_keys() for index, mark in enumerate(key) if mark == "."}


def _leaves(keys: Mapping[Any, Any], parent: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in keys.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*parent, str(name)))
        else:
            yield (*parent, str(name)), value


def _references(key: Key, value: Any) -> Iterator[Key]:
    """Yield the absolute keys that a value's interpolations name."""
    if isinstance(value, list | dict):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _references((*key, str(name)), item)
    elif isinstance(value, str):
        for escapes, dots, path in _REFERENCE.findall(value):
            target = (*(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", path))
            if target and len(escapes) % 2 == 0:
                yield target

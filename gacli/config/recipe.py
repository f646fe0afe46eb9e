"""The recipe: the keys that decide the weights."""

import hashlib
import json
from pathlib import Path
from typing import Any

from gacli.config.keys import Setting, members, settings_of
from gacli.config.schema import Config

# The recipe keys that a resume may raise.
LIMITS = ("epochs", "max_steps")


def recipe(config: Config) -> dict[str, Any]:
    """The keys that decide the weights. Files count by their content, so paths are left out."""
    settings = (each for each in settings_of(config) if each.is_recipe and not is_path(each))
    return dotted({each.key: each.value for each in settings})


def recipe_digest(config: Config) -> str:
    """Hash the recipe, with its paths and without its limits.

    Keys at their defaults do not count, so a key that a later release adds changes nothing.
    """
    keys = {
        each.key: each.value
        for each in settings_of(config)
        if each.is_recipe and not each.is_default and each.key not in LIMITS
    }
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:10]


def is_path(setting: Setting) -> bool:
    return Path in members(setting.field.annotation)


def dotted(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested keys into one level, as in `{"model.hidden": 64}`."""
    flat = {}
    for key, value in keys.items():
        nested = isinstance(value, dict) and value
        flat.update(dotted(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat

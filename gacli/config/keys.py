"""The schema and a config as dotted keys, with their types and tags."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from gacli.config.schema.root import VARIANTS, Config
from gacli.config.schema.section import Section
from gacli.config.schema.tags import Kind, Needs, Tag


def members(annotation: Any) -> list[Any]:
    """The members of a union type, without their constraints."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return members(arguments[0])
    if origin in (Union, UnionType):
        return [member for argument in arguments for member in members(argument)]
    return [annotation]


def choices(field: FieldInfo) -> list[str]:
    """The words that a key takes."""
    literals = [member for member in members(field.annotation) if get_origin(member) is Literal]
    words = [str(word) for literal in literals for word in get_args(literal)]
    return words + ["true", "false"] * (bool in members(field.annotation))


def is_section(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type(BaseModel))


def fields_of(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key under a schema, for all built-in options. A key can come more than once."""
    for name, field in schema.model_fields.items():
        key = prefix + (field.alias or name)
        if schema is Config and name in VARIANTS:
            for option in VARIANTS[name].every_schema:
                yield from fields_of(option, f"{key}.")
            continue
        if not is_section(field.annotation):
            yield key, field
        for section in filter(is_section, members(field.annotation)):
            yield from fields_of(section, f"{key}.")


@cache
def known_keys() -> dict[str, list[FieldInfo]]:
    found: dict[str, list[FieldInfo]] = {}
    for key, field in fields_of(Config):
        found.setdefault(key, []).append(field)
    return found


def types_of(key: str) -> set[Any]:
    """The types that a key takes under any option; none for an argument of a user's target."""
    fields = known_keys().get(key, [])
    return {get_origin(each) or each for field in fields for each in members(field.annotation)}


def kind_of(field: FieldInfo) -> Kind | None:
    """Recipe or layout. A section has no kind of its own."""
    return next((tag for tag in field.metadata if isinstance(tag, Kind)), None)


def has_tag(key: str, tag: Tag) -> bool:
    """Whether a key or a group, or the section that holds it, has the tag."""
    top = Config.model_fields.get(key.partition(".")[0])
    return any(field and tag in field.metadata for field in [top, *known_keys().get(key, [])])


@dataclass(frozen=True)
class Setting:
    """One key of a config, with its value."""

    key: str
    value: Any
    """In the form that JSON can hold."""
    is_default: bool
    field: FieldInfo
    section: Section

    @property
    def is_recipe(self) -> bool:
        return kind_of(self.field) is not Kind.LAYOUT

    @property
    def is_omitted(self) -> bool:
        """Whether it is at its default because no override and no config file gives it."""
        return self.is_default and self.key.rpartition(".")[2] not in self.section.model_fields_set


def settings_of(section: Section, prefix: str = "") -> Iterator[Setting]:
    """Every key under a section. The arguments of a user's `_target_` count as recipe."""
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        key, value = field.alias or name, getattr(section, name)
        if is_section(field.annotation):
            yield from settings_of(value, f"{prefix}{key}.")
        else:
            is_default = value == field.get_default(call_default_factory=True)
            yield Setting(prefix + key, values[key], is_default, field, section)
    for key in section.model_extra or ():
        yield Setting(prefix + key, values[key], False, FieldInfo(), section)


def values_tagged(config: Config, tag: Tag) -> dict[str, Any]:
    return {each.key: each.value for each in settings_of(config) if has_tag(each.key, tag)}


def unused_key_warnings(config: Config) -> list[str]:
    """Name each key that is set but does nothing until another one is.

    Such keys are not refused, since a sweep may turn the other key on and off.
    """
    warnings = []
    for setting in settings_of(config):
        for needs in setting.field.metadata:
            if not isinstance(needs, Needs) or setting.is_default:
                continue
            if needs.unless and getattr(setting.section, needs.unless):
                continue
            if not needs.is_met_by(getattr(setting.section, needs.key)):
                other = ".".join([*setting.key.split(".")[:-1], needs.key])
                example = json.dumps(needs.values[0]).strip('"')
                warnings.append(
                    f"{setting.key} does nothing without, for example, {other}={example}."
                )
    return warnings

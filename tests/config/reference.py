"""The tables of docs/configuration.md, from the schema.

To bring the page up to date:  python -m tests.config.reference
"""

import ast
import inspect
import json
import textwrap
from itertools import pairwise
from pathlib import Path

from pydantic_core import to_jsonable_python

from gacli.config.hydra.sources import BUILT_IN, read_mapping
from gacli.config.keys import choices, is_section, kind_of
from gacli.config.schema.root import VARIANTS, Config

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
MARK = "<!-- The tables below come from the schema: python -m tests.config.reference -->\n"


def description(schema, name):
    """The string under the field, in the nearest class that has one."""
    for owner in schema.__mro__:
        if name in inspect.get_annotations(owner):
            body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body
            for field, below in pairwise(body):
                is_field = isinstance(field, ast.AnnAssign) and field.target.id == name
                if is_field and isinstance(below, ast.Expr):
                    return " ".join(below.value.value.split())
    raise AssertionError(f"{schema.__name__}.{name} has no docstring")


def rows(schema, prefix="", chosen_by=None):
    """Each key with its kind, its default and its meaning."""
    for name, field in schema.model_fields.items():
        key = prefix + (field.alias or name)
        is_chooser = key == chosen_by
        if is_section(field.annotation):
            yield from rows(field.annotation, f"{key}.")
            continue
        meaning = description(schema, name)
        words = [word for word in choices(field) if word not in ("true", "false")]
        if not is_chooser and len(words) > 1 and any(f"`{word}`" not in meaning for word in words):
            meaning += f" One of {', '.join(f'`{word}`' for word in words)}."
        default = "required"
        if not field.is_required():
            default = f"`{json.dumps(to_jsonable_python(field.default)).strip(chr(34))}`"
        yield (
            key,
            kind_of(field).value,
            "by option" if is_chooser else default,
            meaning,
        )


def group_rows(group):
    """The same, with the options to which each applies."""
    variants = VARIANTS[group]
    schemas = {}
    for file in sorted((BUILT_IN / group).glob("*.yaml")):
        if file.stem == "csv":  # It is `table` with fewer keys.
            continue
        option = read_mapping(file)
        schemas[f"`{file.stem}`"] = variants.schema_of(option.get(group, option))
    count = len(schemas)
    if variants.custom:
        schemas["your own"] = variants.custom
    options = {}
    for name, schema in schemas.items():
        for row in rows(schema, f"{group}.", f"{group}.{variants.key}"):
            options.setdefault(row, []).append(name)
    first = [key for key, *_ in options]

    def place(item):
        return first.index(item[0][0]), -len(item[1])

    for (key, *cells), names in sorted(options.items(), key=place):
        all_built_in = len(names) == count and "your own" not in names
        applies = (
            "all"
            if len(names) == len(schemas)
            else "built-in"
            if all_built_in
            else ", ".join(names)
        )
        yield key, applies, *cells


def table(title, header, lines):
    cells = [header, ["---"] * len(header), *((f"`{key}`", *rest) for key, *rest in lines)]
    body = "".join(
        f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |\n" for row in cells
    )
    return f"\n### {title}\n\n{body}"


def tables():
    plain = [row for row in rows(Config) if row[0].partition(".")[0] not in VARIANTS]
    sections = {}
    for row in plain:
        section, dot, _ = row[0].partition(".")
        sections.setdefault(f"`{section}`" if dot else "Top level", []).append(row)
    header = ["Key", "Kind", "Default", "Meaning"]
    parts = [table("Top level", header, sections.pop("Top level"))]
    parts += [table(f"`{g}`", ["Key", "Options", *header[1:]], group_rows(g)) for g in VARIANTS]
    return "".join([*parts, *(table(title, header, lines) for title, lines in sections.items())])


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + tables(), "utf-8")

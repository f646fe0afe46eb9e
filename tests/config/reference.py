"""The tables of docs/configuration.md, from the schema.

To bring the page up to date:  python -m tests.config.reference
"""

import ast
import inspect
import json
import textwrap
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from pydantic_core import to_jsonable_python

from gacli.config.hydra.sources import BUILT_IN, read_mapping
from gacli.config.keys import choices, is_section, kind_of
from gacli.config.schema.root import VARIANTS, Config

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
MARK = "<!-- The tables below come from the schema: python -m tests.config.reference -->\n"
# A section with fewer keys stands in the first table, and gets no heading.
FEWEST_KEYS = 4


class Row(NamedTuple):
    key: str
    kind: str
    default: str
    meaning: str
    options: str = ""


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
        yield Row(key, kind_of(field).value, "by option" if is_chooser else default, meaning)


def group_rows(group):
    """The same, with the options to which each applies."""
    variants = VARIANTS[group]
    schemas = {}
    for file in sorted((BUILT_IN / group).glob("*.yaml")):
        if file.stem == "csv":  # It is `table` with fewer keys.
            continue
        option = read_mapping(file)
        schemas[f"`{file.stem}`"] = variants.schema_of(option.get(group, option))
    if variants.custom:
        schemas["your own"] = variants.custom
    options = {}
    for name, schema in schemas.items():
        for row in rows(schema, f"{group}.", f"{group}.{variants.key}"):
            options.setdefault(row, []).append(name)
    for row, names in sorted(options.items(), key=lambda item: -len(item[1])):
        if len(names) == len(schemas):
            yield row
        elif len(others := [name for name in schemas if name not in names]) == 1:
            yield row._replace(options=f"all but {others[0]}")
        else:
            yield row._replace(options=", ".join(names))


def table(title, lines):
    """Rows of one kind and the same options stand together, under a row that names those."""
    bands = {}
    for row in sorted(lines, key=lambda row: row.kind != "recipe"):
        label = row.kind.capitalize() + (f", for {row.options}" if row.options else "")
        bands.setdefault(label, []).append([f"`{row.key}`", row.default, row.meaning])
    cells = [["Key", "Default", "Meaning"], ["---"] * 3]
    for label, band in bands.items():
        cells += [[f"**{label}**"], *band]
    body = "".join(
        f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |\n" for row in cells
    )
    return f"\n### {title}\n\n{body}"


def tables():
    sections = {}
    for row in sorted(rows(Config), key=lambda row: "." in row.key):
        if (section := row.key.partition(".")[0]) not in VARIANTS:
            sections.setdefault(section, []).append(row)
    general = [row for lines in sections.values() if len(lines) < FEWEST_KEYS for row in lines]
    large = {name: lines for name, lines in sections.items() if len(lines) >= FEWEST_KEYS}
    titled = {group: group_rows(group) for group in VARIANTS} | large
    return table("General", general) + "".join(
        table(f"`{name}`", lines) for name, lines in titled.items()
    )


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + tables(), "utf-8")

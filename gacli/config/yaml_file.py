"""The one reader and writer of YAML: configs, saved runs and resource specs."""

import copy
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from gacli.decoding import detect_encoding
from gacli.errors import UserError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 20_000

_LINE_START = re.compile(r"^[ \xa0-]*([\w./]+:[ \xa0]*)?", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 1e-3 as text, 010 as 8, 1:30 as 90 and 2024-01-01 as a date. Nobody means that.
_NUMBERS = {
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in resolvers if tag.endswith(("bool", "null", "merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    raise _problem(f"'{key.value}' is given twice; keep one", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that this reader, or a stock one, would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(f"{_TAG}str", data, None if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
for _kind, _form in _NUMBERS.items():
    for _owner in (_Loader, _Dumper):
        _owner.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_form})$"), [*"-+.0123456789"])


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)


def read_text(path: Path) -> str:
    """Decode a file as any editor saves it, on Windows too."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a YAML file.")
    try:
        text = raw.decode(encoding := detect_encoding(raw)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not {encoding} text. Save the file as UTF-8."
        ) from error
    text = re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")
    # Text pasted from a web page has no-break spaces. Those inside a value stay.
    return _LINE_START.sub(lambda start: start[0].replace("\xa0", " "), text)


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path), path)


def parse_yaml(text: str, path: Path | str) -> Any:
    """`path` names the text in messages."""
    try:
        return copy.deepcopy(_parse(text))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = text.split("\n")[mark.line] if mark else ""
        hint = ""
        if "\t" in line:
            hint = " Use spaces, not tabs."
        elif "escape" in str(error.problem):
            hint = " Put text with backslashes in single quotes."
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{where}: {error.problem}.{hint}") from error
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{path} is not YAML: {reason}. Save it as UTF-8 text.") from error


@lru_cache(maxsize=64)
def _parse(text: str) -> Any:
    """Every composition reads the same options, and parsing them was a quarter of its time."""
    _check_size(text)
    return yaml.load(text, _Loader)


def _check_size(text: str) -> None:
    """Measure the document as aliases would expand it, without expanding them."""
    anchored: dict[str | None, tuple[int, int]] = {}
    open_nodes: list[list[Any]] = []  # each one's anchor, the count before it, and its height
    values = 0
    for event in yaml.parse(text, _Loader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, values, 0])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inner = open_nodes.pop()
            height = inner + 1
            anchored[anchor] = (values - before, height)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == node[0] for node in open_nodes):
                raise _problem(f"*{event.anchor} is used inside itself", event.start_mark)
            size, height = anchored.get(event.anchor, (1, 0))
            values += size
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], height)
        if len(open_nodes) + height > MAX_DEPTH:
            raise _problem(f"nested deeper than the limit of {MAX_DEPTH} levels", event.start_mark)
        if values > MAX_VALUES:
            raise _problem(f"expands past the limit of {MAX_VALUES:,} values", event.start_mark)


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)

"""What the manual shows to users' scripts may be added to, and never dropped.

To record additions:  GACLI_FREEZE=1 pytest tests/interface
"""

import inspect
import json
import os
import re
from pathlib import Path

import gacli as library
from gacli.cli.arguments import COMMANDS
from gacli.config.hydra.loader import Loader
from gacli.config.hydra.sources import GROUPS
from gacli.config.keys import choices, known_keys

SNAPSHOT = Path(__file__).with_name("frozen.json")
METHODS = [
    *("GradientAccumulateModel.wrap", "GradientAccumulateModel.flush"),
    *("GradientAccumulateOptimizer.apply_gradients", "GradientAccumulateOptimizer.apply"),
    "GradientAccumulateOptimizer.flush",
]


def check(part, offered):
    frozen = json.loads(SNAPSHOT.read_text())
    assert not sorted(set(frozen.get(part, ())) - set(offered)), f"dropped from the {part}"
    if os.environ.get("GACLI_FREEZE"):
        SNAPSHOT.write_text(json.dumps(frozen | {part: sorted(set(offered))}, indent=1) + "\n")
    else:
        assert frozen[part]


def test_commands(gacli):
    offered = list(COMMANDS)
    for command in COMMANDS:
        entries = re.findall(r"^  (-.*?)(?:  |$)", gacli(command, "--help").output, re.MULTILINE)
        offered += [
            f"{command} {flag}" for flag in re.findall(r"(?<!\S)--?\w[\w-]*", " ".join(entries))
        ]
    check("commands", offered)


def test_config_keys():
    loader = Loader()
    options = [f"{group}={name}" for group in GROUPS for name in loader.get_group_options(group)]
    words = [
        f"{key}={word}"
        for key, fields in known_keys().items()
        for field in fields
        for word in choices(field)
    ]
    check("config", [*known_keys(), *options, *words])


def test_a_runs_files_and_result(gacli):
    assert gacli("train", "max_steps=2", "jit=false", "run_dir=run").code == 0
    result = json.loads(Path("run/result.json").read_text())
    check("result.json", [*result, *(f"metrics.{name}" for name in result["metrics"])])
    check("run folder", [path.name for path in Path("run").iterdir()])


def signature(name, function):
    """Each parameter with its default, and with its place if it can be passed by place."""
    parameters = inspect.signature(function).parameters.values()
    yield name
    for place, each in enumerate(each for each in parameters if each.name not in ("self", "cls")):
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name}: {each.name} is argument {place}"
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}: {each.name}"
        if each.default is not each.empty:
            yield f"{name}: {each.name}={each.default!r}"


def test_library_signatures():
    offered = []
    for name in library.__all__:
        public = getattr(library, name)
        if name == "Run" or (inspect.isclass(public) and issubclass(public, BaseException)):
            offered.append(name)  # Only gacli makes these.
        else:
            offered += signature(name, public.__init__ if inspect.isclass(public) else public)
    for name in METHODS:
        owner, _, method = name.partition(".")
        offered += signature(name, getattr(getattr(library, owner), method))
    check("library", offered)

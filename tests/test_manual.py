"""Follows the manual. A page's fenced blocks are taken in order, in one empty folder:

```sh run             is run by bash
```python run         is run by Python
```yaml file=NAME     is saved as NAME, whatever its language
"""

import json
import math
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from gacli.cli.arguments import COMMANDS

REPOSITORY = Path(__file__).parents[1]
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md"))]
INTERPRETERS = {"sh": ["bash", "-euxo", "pipefail"], "python": [sys.executable]}
# Files that a command must write, and text that it must print.
WRITES = {
    "train": {"result.json", "model.keras", "report.html"},
    "export": {"saved_model.pb"},
    "onnx": {"model.onnx"},
    "litert": {"model.tflite"},
    "report": {"comparison.html"},
}
PRINTS = {"evaluate": "loss", "export": "output ", "doctor": "TensorFlow", "verify": "PASS"}


def blocks(page):
    """The language, the mark and the text of each fenced block."""
    for token in MarkdownIt().parse(page.read_text("utf-8")):
        if token.type == "fence":
            language, _, mark = token.info.partition(" ")
            yield language, mark, token.content


def named(page):
    return page.name


def interpret(language, text):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    finished = subprocess.run(
        [*INTERPRETERS[language], "-c", text],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, f"{text}\n{finished.stdout}{finished.stderr}"
    return finished.stdout


def gacli_commands(text):
    """Each command's arguments as bash expands them, or none if the block runs anything else."""
    lines = text.replace("\\\n", " ").splitlines()
    if not all(re.fullmatch(r"(gacli [^|<>&;`$]*)?(#.*)?", line) for line in lines):
        return []
    printed = interpret("sh", f"""gacli() {{ printf '%s\\0' "$@"; echo; }}\n{text}""")
    return [line.split("\0")[:-1] for line in printed.splitlines()]


def files():
    return {path for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


def check_command(gacli, arguments):
    before = files()
    finished = gacli(*arguments)
    output, written = finished.output, {path.name for path in files() - before}
    assert finished.code == 0 and output.strip(), f"{arguments}\n{output}"
    assert "Traceback" not in output
    if arguments[0] == "ls" or {"--dry-run", "--cfg"} & set(arguments):
        assert not written
    else:
        kind = next((word for word in arguments if word in ("onnx", "litert")), arguments[0])
        assert written >= WRITES.get(kind, set())
        assert PRINTS.get(arguments[0], "") in output


def check_runs():
    def read(result, name):
        return result.with_name(name).read_text()

    for path in Path().rglob("result.json"):
        result = json.loads(path.read_text())
        assert (result["status"], result["steps"]) == ("finished", result["total_steps"]), path
        assert math.isfinite(result["metrics"]["loss"]), path
        if "mlruns" not in path.parts and "name: mlflow" in read(path, "config.yaml"):
            assert json.loads(read(path, "tracker.json"))["closed_at"], path


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(mark == "run" for _, mark, _ in blocks(page))], ids=named
)
def test_the_commands_run(page, gacli):
    for language, mark, text in blocks(page):
        if mark.startswith("file="):
            file = Path(mark.removeprefix("file="))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
        elif mark == "run":
            # From this process, the commands share one import of TensorFlow.
            commands = gacli_commands(text) if language == "sh" else []
            for arguments in commands:
                check_command(gacli, arguments)
            if not commands:
                interpret(language, text)
            check_runs()


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_marks_commands_and_links_exist(page):
    for language, mark, text in blocks(page):
        is_file = mark.startswith(("file=", "module=", "entry="))  # See test_architecture.py.
        assert not mark or is_file or (mark == "run" and language in INTERPRETERS)
        if language in ("sh", "bash"):
            assert set(re.findall(r"^gacli (\w+)", text, re.MULTILINE)) <= set(COMMANDS)
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), f"{page.name} links to {file}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"


def anchors(page):
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    headings = (text.content for tag, text in pairwise(tokens) if tag.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

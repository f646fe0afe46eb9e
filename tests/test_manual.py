"""Follows the manual. A page's fenced blocks are taken in order, in one empty folder:

```sh run             is run by bash
```python run         is run by Python
```yaml file=NAME     is saved as NAME, whatever its language
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from gacli.cli.arguments import COMMANDS

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
INTERPRETERS = {"sh": ["bash", "-euxo", "pipefail"], "python": [sys.executable]}


def blocks(page):
    """The language, the mark and the text of each fenced block."""
    for token in MarkdownIt().parse(page.read_text("utf-8")):
        if token.type == "fence":
            language, _, mark = token.info.partition(" ")
            yield language, mark, token.content


def named(page):
    return page.name


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(mark == "run" for _, mark, _ in blocks(page))], ids=named
)
def test_the_commands_run(page, tmp_path):
    (folder := tmp_path / "user").mkdir()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, mark, text in blocks(page):
        if mark.startswith("file="):
            file = folder / mark.removeprefix("file=")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, "utf-8")
        elif mark == "run":
            (script := tmp_path / "block").write_text(text, "utf-8")
            finished = subprocess.run(
                [*INTERPRETERS[language], script],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            assert finished.returncode == 0, f"{text}\n{finished.stdout}"


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_marks_commands_and_links_exist(page):
    for language, mark, text in blocks(page):
        assert not mark or mark.startswith("file=") or (mark == "run" and language in INTERPRETERS)
        if language in ("sh", "bash"):
            assert set(re.findall(r"^gacli (\w+)", text, re.MULTILINE)) <= set(COMMANDS)
    for target in re.findall(r"\]\((?!\w+:)([^)#\s]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), f"{page.name} links to {target}"

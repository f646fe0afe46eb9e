import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gacli.cli.completion import complete
from tests.launch.processes import wait_until


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gacli re", ["report", "resume"]),
        ("gacli train accum", ["accum_steps=", "accumulation.", "accumulation="]),
        (
            "gacli train epochs=1 optimizer=ada",
            [f"optimizer=ada{x}" for x in ("factor", "m", "mw")],
        ),
        ("gacli train -m optimizer=sgd,l", ["optimizer=sgd,lion"]),
        ("gacli search optimizer.mom", ["optimizer.momentum="]),
        ("gacli train jit=", ["jit=auto", "jit=false", "jit=true"]),
        ("gacli train --d", ["--dry-run"]),
        ("gacli train run_dir=", []),
        ("gacli resume ep", []),
        ("gacli resume run ep", ["epochs="]),
        ("gacli ls sc", ["schedule"]),
    ],
)
def test_completions(line, expected):
    assert complete(line) == expected


def test_ones_own_options_are_offered(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").touch()
    assert complete(f"gacli train --config-dir {tmp_path} model=m") == ["model=mine", "model=mlp"]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_script_completes_in_bash():
    script = """
        eval "$(gacli -sc install=bash)"
        COMP_WORDBREAKS=' =' COMP_LINE='gacli train strategy=mi epochs=1' COMP_POINT=23
        $(complete -p gacli | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True
    )
    assert done.stdout == b"mirrored \n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "install"),
    [
        ("zsh -f", 'eval "$(gacli -sc install=zsh)"'),
        ("fish --no-config", "gacli -sc install=fish | source"),
    ],
)
def test_tab_completes_in_a_real_shell(tmp_path, shell, install):
    if not (shutil.which("tmux") and shutil.which(shell.split()[0])):
        pytest.skip(f"needs tmux and {shell}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HOME": str(tmp_path)}

    def tmux(*arguments):
        command = ["tmux", "-S", "socket", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    tmux("new-session", "-d", *shell.split())
    try:
        tmux("send-keys", f"{install}; touch ready", "Enter")
        wait_until((tmp_path / "ready").exists, seconds=60)
        tmux("send-keys", "gacli train strategy=mi", "Tab")
        wait_until(lambda: "train strategy=mirrored" in tmux("capture-pane", "-p"), seconds=60)
    finally:
        tmux("kill-server")

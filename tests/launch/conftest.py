import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from gacli.config.compose import compose
from gacli.launch.job import Job, run_job
from gacli.runs.folder import RunFolder
from tests.launch import recipe
from tests.launch.processes import SYSTEM_PATH


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The overrides of the tiny recipe."""
    return recipe.overrides(recipe.write_data(tmp_path_factory.mktemp("data") / "tiny.npz"))


@pytest.fixture(scope="session")
def reference(tiny, tmp_path_factory):
    """That recipe, finished on one device with the whole batch and no interruption."""
    folder = RunFolder(tmp_path_factory.mktemp("reference"))
    outcome = run_job(Job(compose([*tiny, "strategy=one_device"]), folder))
    assert outcome.status == "finished", outcome
    return folder.path


@pytest.fixture
def finished(reference, tmp_path):
    """A copy of it, which a test may change."""
    return shutil.copytree(reference, tmp_path / "run")


@pytest.fixture
def exit_handlers_run(tmp_path, monkeypatch):
    """Call it for the number of workers that have run their `atexit` handlers."""
    folder = tmp_path / "at-exit"
    folder.mkdir()
    monkeypatch.setenv("TOUCH_AT_EXIT", str(folder))
    return lambda: len(list(folder.iterdir()))


@pytest.fixture
def two_hosts():
    """Two network namespaces on one cable, each as the command prefix that enters it."""
    ip = shutil.which("ip", path=SYSTEM_PATH)
    names = [f"gacli-{os.getpid()}-{number}" for number in (1, 2)]
    with ExitStack() as stack:
        for name in names:
            if not ip or subprocess.run([ip, "netns", "add", name], capture_output=True).returncode:
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(subprocess.run, [ip, "netns", "delete", name], check=True)
        steps = [f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for number, name in enumerate(names, start=1):
            steps += [f"-n {name} address add 10.0.0.{number}/24 dev cable"]
            steps += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
        for step in steps:
            subprocess.run([ip, *step.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names]

"""Real `gacli` commands and servers, and waiting for what they do."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
GACLI = [sys.executable, "-m", "gacli"]
SYSTEM_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {condition}"
        time.sleep(0.02)
    return value


def free_ports(count):
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in taken]


def tf_config(addresses, index):
    """With a `chief` task, as cloud services write it."""
    task = {"type": "worker", "index": index - 1} if index else {"type": "chief", "index": 0}
    return json.dumps({"cluster": {"chief": addresses[:1], "worker": addresses[1:]}, "task": task})


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid):
    return [process.pid for process in psutil.Process(pid).children(recursive=True)]


@contextmanager
def running(command, *, cwd=None, **variables):
    """A process in a group of its own, as a shell would start it. It ends with the block."""
    process = subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(command, **variables):
    """A server that gets the chance to end its own helpers."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | variables, **quiet) as server:
        try:
            yield server
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(timeout=20)
            server.kill()


def finish(process):
    """The exit code and the output."""
    output = process.communicate(timeout=300)[0]
    return process.returncode, output


def wait_for_mishap(file, *processes):
    """The id of the training process that has reached its mishap."""
    wait_until(lambda: file.exists() or any(p.poll() is not None for p in processes))
    assert file.exists(), [finish(p) for p in processes if p.poll() is not None]
    return int(file.read_text())

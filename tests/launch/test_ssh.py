"""A resource spec's second node, behind a real sshd with throw-away keys."""

import getpass
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.launch.processes import (
    GACLI,
    ROOT,
    SYSTEM_PATH,
    descendants,
    free_ports,
    is_alive,
    is_listening,
    running,
    serving,
    wait_for_mishap,
    wait_until,
)
from tests.launch.recipe import WIDE, drift, mishap, overrides, result, write_data

pytestmark = pytest.mark.slow

SECRET = "hf_0123456789"
AWKWARD = 'it\'s "$(touch ran)"; `touch ran` & données'


@pytest.fixture
def sshd(tmp_path, monkeypatch):
    """The server and its port. The user's SSH config is one that knows only this server's key."""
    server, client = (shutil.which(name, path=SYSTEM_PATH) for name in ("sshd", "ssh"))
    if not (server and client):
        pytest.skip("needs OpenSSH's server and client")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    for key in ("host_key", "user key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    (port,) = free_ports(1)
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host_key\nPidFile none\n"
        f'AuthorizedKeysFile "{tmp_path}/user key.pub"\nStrictModes no\nPasswordAuthentication no\n'
    )
    (tmp_path / "known_hosts").write_text("second " + (tmp_path / "host_key.pub").read_text())
    (tmp_path / "ssh_config").write_text(
        f"Host localhost\n  HostKeyAlias second\n  UserKnownHostsFile {tmp_path}/known_hosts\n"
        "  AddressFamily inet\n  IdentitiesOnly yes\n"
    )
    # ssh finds ~/.ssh without HOME, so only -F keeps it away from the real one.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ssh").write_text(f'#!/bin/sh\nexec {client} -F {tmp_path}/ssh_config "$@"\n')
    (tmp_path / "bin/ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    with serving([server, "-D", "-f", tmp_path / "sshd_config"]) as process:
        wait_until(lambda: is_listening(port))
        yield process, port


@pytest.fixture
def spec(sshd, tmp_path):
    """Write the spec, and return the override that names it."""

    def write(python_venv="true", **variables):
        chief, second = free_ports(2)
        nodes = [
            {"address": f"localhost:{second}", "cpus": [0], "ssh_config": "group"},
            {"address": f"127.0.0.1:{chief}", "cpus": [0], "chief": True},
        ]
        activate = f"export PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH"
        group = {
            "username": getpass.getuser(),
            "port": sshd[1],
            "key_file": "user key",
            "python_venv": f"{activate}; {python_venv}  # a comment",
            "shared_envs": {"PYTHONPATH": str(ROOT), **variables},
        }
        (tmp_path / "spec.yml").write_text(yaml.dump({"nodes": nodes, "ssh": {"group": group}}))
        return f"strategy.resource_spec={tmp_path}/spec.yml"

    return write


def test_the_chief_starts_restarts_and_labels_a_worker(gacli, spec, reference, tmp_path):
    data = write_data(tmp_path / f"{AWKWARD}.npz")
    plan = mishap("kill", step=7, worker=1, once=tmp_path / "killed")
    cluster = spec("echo activated", MISHAP=plan, SAID=f"{AWKWARD} {SECRET}", HF_TOKEN=SECRET)
    run = gacli("train", *overrides(data), cluster, "run_dir=run", "max_restarts=1")
    assert run.code == 0, run.output
    label = r"\[worker 1 \(localhost:\d+\)\] "
    assert re.search(label + "activated", run.output)
    assert re.search(label + re.escape(f"{AWKWARD} ***"), run.output)
    assert re.search(label + ".*Started server", Path("run/train.log").read_text())
    assert "(1 of 1)" in run.output and result("run")["resumed_from_step"] == 6
    assert drift("run", reference) < 1e-4
    assert not Path("ran").exists()


def test_auto_restarts_every_host_with_the_finer_split(gacli, spec, tiny):
    limited = ["global_batch_size=28", "accum_steps=auto", "memory_limit=48MB"]
    run = gacli("train", *tiny, *WIDE, *limited, spec(), "run_dir=run")
    assert run.code == 0, run.output
    assert (result("run")["accum_steps"], result("run")["workers"]) == (4, 2)


def test_a_killed_chief_takes_its_workers_with_it(spec, sshd, tiny, tmp_path):
    plan = mishap("wait", step=1, worker=1, once=tmp_path / "reached")
    cluster = spec(MISHAP=plan, HF_TOKEN=SECRET)
    with running([*GACLI, "train", *tiny, cluster], cwd=tmp_path) as chief:
        worker = wait_for_mishap(tmp_path / "reached", chief)
        family = descendants(chief.pid) + descendants(sshd[0].pid)
        assert psutil.Process(worker).environ()["HF_TOKEN"] == SECRET
        assert not [pid for pid in family if SECRET in " ".join(psutil.Process(pid).cmdline())]
    assert worker in family
    wait_until(lambda: not any(map(is_alive, family)), seconds=20)


def test_an_unknown_host_key_stops_the_run(gacli, spec, tiny, tmp_path):
    (tmp_path / "known_hosts").write_text("")
    run = gacli("train", *tiny, spec())
    assert run.code == 1
    assert re.search(r"(?s)worker 1 \(localhost:\d+\).*Host key verification failed", run.output)


def test_an_environment_command_that_fails_is_shown(gacli, spec, tiny):
    run = gacli("train", *tiny, spec("source no/such/venv"))
    assert (run.code, "no/such/venv: No such file" in run.output) == (1, True), run.output

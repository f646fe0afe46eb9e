"""Workers that each have a command of their own, and find one another through `TF_CONFIG`."""

import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from gacli.cluster.discovery import find_cluster
from gacli.cluster.worker_request import WorkerRequest
from gacli.config.compose import compose
from gacli.launch.run import run_non_chief
from gacli.launch.signals import Stop
from tests.launch.processes import (
    GACLI,
    descendants,
    finish,
    free_ports,
    is_alive,
    running,
    tf_config,
    wait_for_mishap,
    wait_until,
)
from tests.launch.recipe import WIDE, drift, logged_steps, mishap, result, snapshot, write_data


@pytest.fixture
def addresses(monkeypatch):
    """Two workers' addresses. The `gacli` fixture is the first."""
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]
    monkeypatch.setenv("TF_CONFIG", tf_config(addresses, 0))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return addresses


@pytest.fixture
def second_worker(addresses):
    """Start the other one, from this process too, so that it costs no import."""
    stop = Stop()

    def start(*arguments, overrides=None):
        config = compose(arguments)
        cluster = find_cluster(config.strategy, {"TF_CONFIG": tf_config(addresses, 1)})
        request = WorkerRequest(config=config, cluster=cluster, overrides=overrides)
        return thread.submit(run_non_chief, request, stop)

    with ThreadPoolExecutor(1) as thread:
        yield start
        stop.at_once = True


@pytest.mark.slow
def test_a_worker_without_the_folder_resumes_from_the_chiefs(
    gacli, tiny, reference, second_worker, monkeypatch
):
    with monkeypatch.context() as alone:
        alone.delenv("TF_CONFIG")
        alone.setenv("MISHAP", mishap("terminate", step=5))
        assert gacli("train", *tiny, "run_dir=run").code == 143
    other = second_worker(overrides=("accum_steps=2",))
    assert gacli("resume", "run", "accum_steps=2").code == 0
    assert other.result().status == "finished"
    assert (result("run")["workers"], result("run")["resumed_from_step"]) == (2, 5)
    assert drift("run", reference) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ("seed=1", "seed: 0 on the chief, 1 on worker 1"),
        ("dataset.path=other.npz", "training data"),
        ("strategy.devices=2", "unequal device counts"),
    ],
)
def test_workers_that_differ_refuse_to_start(gacli, tiny, second_worker, difference, named):
    write_data("other.npz", 50)
    other = second_worker(*tiny, difference)
    run = gacli("train", *tiny, "run_dir=run")
    assert (run.code, named in run.output) == (2, True), run.output
    assert (other.result().exit_code, named in other.result().cause) == (2, True)
    assert not Path("run").exists()


@pytest.mark.parametrize(("resume", "code"), [("auto", 0), ("never", 2)])
def test_a_chief_with_nothing_to_train_tells_the_others(
    gacli, tiny, finished, second_worker, resume, code
):
    before = snapshot(finished)
    command = [*tiny, f"run_dir={finished}", f"resume={resume}"]
    other = second_worker(*command)
    assert gacli("train", *command).code == other.result().exit_code == code
    assert code == 0 or "already holds a run" in other.result().cause
    assert snapshot(finished) == before


@pytest.mark.parametrize("place", [0, 1])
def test_a_worker_that_never_arrives_is_named(gacli, tiny, addresses, monkeypatch, place):
    monkeypatch.setenv("TF_CONFIG", tf_config(addresses, place))
    run = gacli("train", *tiny, "strategy.join_timeout_seconds=0.5")
    assert (run.code, f"({addresses[1 - place]}) did not arrive" in run.output) == (1, True)
    assert Path("outputs").exists() == (place == 0)


def test_a_port_that_is_taken_is_named(gacli, tiny, addresses):
    with socket.create_server(("127.0.0.1", int(addresses[0].partition(":")[2]))):
        run = gacli("train", *tiny)
    assert (run.code, f"({addresses[0]}): the port is in use" in run.output) == (2, True)


@pytest.mark.slow
def test_workers_name_one_that_dies_and_restart_together(
    gacli, tiny, reference, addresses, second_worker, tmp_path, monkeypatch
):
    monkeypatch.setenv("MISHAP", mishap("kill", step=3, worker=1, once=tmp_path / "killed"))
    other = second_worker(*tiny, "max_restarts=1")
    run = gacli("train", *tiny, "run_dir=run", "max_restarts=1")
    assert (run.code, f"Worker 1 ({addresses[1]}) died" in run.output) == (0, True), run.output
    assert (other.result().status, result("run")["resumed_from_step"]) == ("finished", 2)
    assert drift("run", reference) < 1e-4


def test_a_malformed_tf_config_exits_2(gacli, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "{'cluster': 1}")
    run = gacli("train")
    assert (run.code, "TF_CONFIG is malformed: it is not JSON" in run.output) == (2, True)
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_all_workers_take_the_split_that_one_of_them_needs(gacli, tiny, second_worker):
    command = [*tiny, *WIDE, "global_batch_size=28", "accum_steps=auto"]
    other = second_worker(*command, "memory_limit=48MB")
    run = gacli("train", *command, "run_dir=run")
    assert (run.code, other.result().status) == (0, "finished"), run.output
    assert (result("run")["accum_steps"], logged_steps("run")) == (4, [1, 2])


@pytest.mark.slow
def test_auto_does_not_wait_long_for_a_worker_that_is_gone(
    gacli, tiny, addresses, second_worker, monkeypatch
):
    monkeypatch.setenv("MISHAP", mishap("raise", step=1, worker=1))
    command = [*tiny, "accum_steps=auto", "strategy.peer_timeout_seconds=4"]
    second_worker(*command)
    run = gacli("train", *command, "run_dir=run")
    assert (run.code, run.output.count("in case it ran out of memory")) == (1, 1), run.output
    assert result("run")["error"].startswith(f"Worker 1 ({addresses[1]}) died")


@pytest.mark.slow
def test_two_hosts_survive_a_cut_cable_and_a_sigterm_without_shared_files(
    two_hosts, tiny, reference, gacli, tmp_path
):
    homes = [tmp_path / "chief", tmp_path / "other"]

    def start(stack, arguments, step):
        commands = []
        for index, (enter, home) in enumerate(zip(two_hosts, homes, strict=True)):
            home.mkdir(exist_ok=True)
            variables = {
                "TF_CONFIG": tf_config(["10.0.0.1:15000", "10.0.0.2:15000"], index),
                "MISHAP": mishap("wait", step=step, worker=1, once=tmp_path / f"at-{step}"),
            }
            command = running([*enter, *GACLI, *arguments], cwd=home, **variables)
            commands.append(stack.enter_context(command))
        return commands, wait_for_mishap(tmp_path / f"at-{step}", *commands)

    def set_cable(state):
        ip = two_hosts[1][0]
        subprocess.run([*two_hosts[1], ip, "link", "set", "cable", state], check=True)

    with ExitStack() as stack:
        commands, _ = start(stack, ["train", *tiny, "run_dir=run"], step=5)
        family = [pid for command in commands for pid in descendants(command.pid)]
        set_cable("down")
        cut = time.monotonic()
        (tmp_path / "at-5.go").touch()
        (chief_code, chief_said), (other_code, other_said) = map(finish, commands)
    assert time.monotonic() - cut < 60
    assert (chief_code, "Worker 1 (10.0.0.2:15000)" in chief_said) == (1, True), chief_said
    assert (other_code, "Worker 0 (10.0.0.1:15000)" in other_said) == (1, True), other_said
    wait_until(lambda: not any(map(is_alive, family)), seconds=30)

    set_cable("up")
    with ExitStack() as stack:
        commands, _ = start(stack, ["resume", "run"], step=7)
        commands[1].send_signal(signal.SIGTERM)
        assert any("Stopping after this step" in line for line in commands[1].stdout)
        (tmp_path / "at-7.go").touch()
        assert [finish(command)[0] for command in commands] == [143, 143]
    assert not list(homes[1].iterdir())
    assert result("chief/run")["resumed_from_step"] == 4

    assert gacli("resume", "chief/run").code == 0
    assert result("chief/run")["resumed_from_step"] >= 7
    assert drift("chief/run", reference) < 1e-4

import subprocess
import sys

import pytest

from tests.launch.processes import ROOT, SYSTEM_PATH, finish, running


@pytest.mark.slow
def test_gradients_cross_the_network_once_a_step_in_packed_messages():
    probe = "unshare --net --map-root-user ip link set lo up"
    if subprocess.run(probe, shell=True, env={"PATH": SYSTEM_PATH}, capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    command = [sys.executable, ROOT / "benchmarks/network.py", "--steps=100", "--accum-steps=8"]
    with running(command, PATH=SYSTEM_PATH) as benchmark:
        code, output = finish(benchmark)
    assert code == 0, output
    shallow, deep = (line.split("|") for line in output.splitlines()[-2:])
    assert 0.95 < float(shallow[4]) < 1.1
    assert int(deep[5]) < 3 * int(shallow[5])

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml


@pytest.mark.slow
def test_the_workers_of_the_compose_file_train_one_run(tmp_path):
    """Each service's command and environment, with loopback ports in place of its network."""
    text = (Path(__file__).parents[1] / "compose.yaml").read_text()
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        for name, free in (("chief", one), ("worker", two)):
            text = text.replace(f"{name}:15000", f"127.0.0.1:{free.getsockname()[1]}")
    services = yaml.safe_load(text)["services"]

    workers = []
    try:
        for name in ("chief", "worker"):
            service = services[name]
            command = [
                word.replace("/outputs", str(tmp_path / name)) for word in service["command"]
            ]
            workers.append(
                subprocess.Popen(
                    [sys.executable, "-m", "gacli", *command, "max_steps=3"],
                    env=os.environ | service["environment"],
                    cwd=tmp_path,
                )
            )
        assert [worker.wait() for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    result = json.loads((tmp_path / "chief" / "compose" / "result.json").read_text())
    assert (result["status"], result["replicas"]) == ("finished", 2)
    # It has no volume, so whatever it wrote would be lost.
    assert not (tmp_path / "worker").exists()

import os
import sys
from dataclasses import dataclass

import pytest

os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def pytest_collection_finish():
    """Devices can be set only before TensorFlow's first use, so tests share one layout."""
    if tf := sys.modules.get("tensorflow"):
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 3
        )


@dataclass
class Finished:
    code: int
    output: str


@pytest.fixture
def gacli(tmp_path, monkeypatch, capfd):
    """Run a command from this process, so that its jobs share one import of TensorFlow."""
    from gacli.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        code = main([str(argument) for argument in arguments])
        return Finished(code, "".join(capfd.readouterr()))

    return run

import gc
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

os.environ.setdefault("NO_GCE_CHECK", "true")
# MLflow, W&B and ONNX Runtime would otherwise report their use and their errors to their makers.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WANDB_X_DISABLE_STATS="true",
    ORT_DISABLE_TELEMETRY="1",
)
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Tracing makes millions of objects, and at the default threshold a quarter of it is collection.
gc.set_threshold(200_000)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Tests leave nothing in the user's cache but the models that they download."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_collection_finish():
    """Devices can be set only before TensorFlow's first use, so tests share one layout."""
    if tf := sys.modules.get("tensorflow"):
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 3
        )


def pytest_runtest_teardown():
    """Collecting TensorFlow's dead graphs would take a third of the time, so they are kept."""
    gc.freeze()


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

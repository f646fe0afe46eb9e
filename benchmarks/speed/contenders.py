"""Who takes part, and how one run of each is made and measured."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.speed.workloads import ACCUM_STEPS, BATCH, Workload
from gacli.cli import main as gacli

REPOSITORY = Path(__file__).parents[2]

# What pip installs into each peer's environment.
ENVIRONMENTS = {
    # timm needs torchvision, which does not import beside the CPU build of PyTorch 2.13.
    "breadth": [
        *("torch==2.14.1", "torchvision==0.29.1", "timm", "monai==1.6.2", "nibabel"),
        *("transformers==5.27.1", "peft==0.22.0", "trl==1.20.0", "sentence-transformers==6.3.0"),
    ],
    # TensorFlow 2.12 asks for any jax, and pip would download dozens to find one that fits.
    "gradient-accumulator": ["gradient-accumulator==0.5.2", "tensorflow==2.12.1", "jax==0.4.6"],
    "lightning": ["torch==2.13.0", "pytorch-lightning==2.6.6", "numpy"],
    "trl": ["torch==2.13.0", "trl==1.20.0", "transformers==5.27.1", "peft==0.22.0"],
}


class Failed(Exception):
    """A contender's run ended with an error."""


@dataclass(frozen=True)
class Gacli:
    """`gacli train`, with its shuffling, metrics, logs and checkpoints on."""

    overrides: tuple[str, ...] = ()
    steps_per_second: dict[str, float] = field(default_factory=dict)

    def run(self, workload: Workload, data: Path, seconds: float) -> dict:
        while True:
            speed = self.steps_per_second.get(workload.name, workload.steps_per_second)
            steps = max(round(speed * seconds), 8)
            measured = self._train(workload, data, steps)
            speed = self.steps_per_second[workload.name] = measured["examples_per_second"] / BATCH
            if steps / speed >= seconds / 2:
                return measured

    def _train(self, workload: Workload, data: Path, steps: int) -> dict:
        settings = ["strategy=one_device", f"accum_steps={ACCUM_STEPS}", *self.overrides]
        last_of_each = {setting.partition("=")[0]: setting for setting in settings}.values()
        with tempfile.TemporaryDirectory() as folder:
            arguments = ["train", "dataset=arrays", f"dataset.path={data}", f"run_dir={folder}"]
            arguments += [*workload.overrides, *last_of_each]
            arguments += [f"global_batch_size={BATCH}", f"max_steps={steps}"]
            # The command trains in a child process, so it needs no process of its own.
            with (
                contextlib.redirect_stdout(output := io.StringIO()),
                contextlib.redirect_stderr(output),
                peak_memory(lambda: psutil.Process().children(recursive=True)) as memory,
            ):
                failed = gacli(arguments)
            if failed >= 128:
                raise KeyboardInterrupt
            if failed:
                raise Failed(output.getvalue())
            result = json.loads(Path(folder, "result.json").read_text())
        return memory | {
            "examples_per_second": result["examples_per_second"],
            "compile_seconds": result["compile_seconds"],
            "device": "gpu" if "GPU" in str(result["devices"]) else "cpu",
            "options": {"jit": result["jit"]},
        }


@dataclass(frozen=True)
class Peer:
    module: str
    arguments: dict = field(default_factory=dict)
    environment: str | None = None
    """A key of ENVIRONMENTS. Keras 3 runs in gacli's own."""
    tuned: bool = False

    def run(self, workload: Workload, data: Path, seconds: float, python: Path, **options) -> dict:
        arguments = {"workload": workload.name, "data": str(data), "seconds": seconds}
        command = [python, "-m", f"benchmarks.speed.{self.module}"]
        command.append(json.dumps(arguments | self.arguments | options))
        pipe = subprocess.PIPE
        with (
            psutil.Popen(command, cwd=REPOSITORY, stdout=pipe, stderr=pipe, text=True) as process,
            peak_memory(lambda: [process]) as memory,
        ):
            output, errors = process.communicate()
        if process.returncode:
            raise Failed(errors)
        return memory | json.loads(output.splitlines()[-1])


CONTENDERS = {
    "gacli": Gacli(),
    "keras": Peer("with_keras"),
    "keras-tuned": Peer("with_keras", tuned=True),
    "ceiling": Peer("with_keras", {"accum_steps": 1}, tuned=True),
    "gacli-optimizer": Gacli(("accumulation=optimizer",)),
    "gacli-whole": Gacli(("accum_steps=1",)),
    "gacli-jit-true": Gacli(("jit=true",)),
    "gacli-jit-false": Gacli(("jit=false",)),
    "lightning": Peer("with_lightning", environment="lightning"),
    "ga-model": Peer("with_keras", {"wrapper": "model"}, "gradient-accumulator"),
    "gacli-mirrored": Gacli(("strategy=mirrored", "strategy.accelerator=cpu")),
    "ga-mirrored": Peer("with_keras", {"wrapper": "optimizer"}, "gradient-accumulator"),
}


def python_of(environment: str | None, cache: Path) -> Path:
    return cache / environment / "bin" / "python" if environment else Path(sys.executable)


def install(environment: str, cache: Path, python: str) -> None:
    subprocess.run([python, "-m", "venv", cache / environment], check=True)
    pip = [python_of(environment, cache), "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, *ENVIRONMENTS[environment]], check=True)


@contextlib.contextmanager
def peak_memory(processes):
    """Sample the private resident memory of the largest process.

    Mapped libraries are left out, because a forked process counts only the pages that it touches.
    """
    peak, done = {"peak_bytes": 0}, threading.Event()

    def sample():
        while not done.wait(0.3):
            for process in processes():
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_info()
                    private = memory.rss - getattr(memory, "shared", 0)
                    peak["peak_bytes"] = max(peak["peak_bytes"], private)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()

"""`gacli doctor`: what this installation has, whether it trains, and why a GPU is missing."""

import os
import platform
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gacli
from gacli.cli import arguments as command_line
from gacli.cluster.host import usable_cores
from gacli.cluster.nvidia import Host, dotted, read_host, why_no_gpu
from gacli.config.compose import compose
from gacli.errors import GacliError
from gacli.launch.process.parent import call_in_child
from gacli.runs.folder import outputs_root


def run(arguments: list[str]) -> int:
    parser = command_line.parser("doctor")
    parser.add_argument("--require-gpu", action="store_true", help="exit 1 if no GPU works")
    options = parser.parse_args(arguments)

    host = read_host()
    found = call_in_child("gacli.strategies.diagnostics:inspect_installation")
    show("Versions", versions(found))
    show("Devices", devices(host, found))
    show("Folders", folders(found))
    # Before the checks, which may crash for these reasons.
    if found["gpu_problems"]:
        show_causes("Why a GPU may fail", found["gpu_problems"])

    # A cluster that the environment describes is left alone: only this host is checked.
    accelerator = "gpu" if found["gpus"] else "cpu"
    config = compose(["strategy=mirrored", f"strategy.accelerator={accelerator}"])
    checks = call_in_child("gacli.strategies.diagnostics:run_checks", config)
    show("Checks", [(name, f"{'ok' if ok else 'FAILED'}: {seen}") for name, ok, seen in checks])

    if not found["gpus"]:
        causes = why_no_gpu(host, found["cuda_build"], found["libraries"])
        show_causes("Why TensorFlow sees no GPU", causes)
        if options.require_gpu:
            raise GacliError("--require-gpu was given, and TensorFlow sees no GPU.")
    if failed := [name for name, ok, _ in checks if not ok]:
        lines = [f"These checks failed: {', '.join(failed)}.", *found["gpu_problems"]]
        raise GacliError("\n".join(lines))
    return 0


def show(title: str, rows: list[tuple[str, str]]) -> None:
    print(title, *(f"  {name:<15} {text}" for name, text in rows), "", sep="\n", flush=True)


def show_causes(title: str, causes: list[str]) -> None:
    print(title, *(f"  - {cause}" for cause in causes), "", sep="\n", flush=True)


def versions(found: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        ("gacli", gacli.__version__),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *found["versions"].items(),
        *([("cuDNN", dotted(found["cudnn"]))] if found["cudnn"] else []),
        ("tfds", version("tensorflow-datasets")),
        ("Hydra", version("hydra-core")),
    ]


def devices(host: Host, found: dict[str, Any]) -> list[tuple[str, str]]:
    libraries = [
        f"{verb} {', '.join(names)}"
        for verb, wanted in (("loaded", True), ("missing", False))
        if (names := [name for name, loads in found["libraries"].items() if loads == wanted])
    ]
    unknown = "not checked" if found["cuda_build"] else "not used by this build of TensorFlow"
    driver = f"{host.driver}, with {'; '.join(host.gpus)}" if host.driver else "none"
    return [
        ("CPU cores", str(usable_cores())),
        ("usable GPUs", "; ".join(found["gpus"]) or "none"),
        ("NVIDIA driver", driver),
        ("CUDA libraries", "; ".join(libraries) or unknown),
        ("strategy=auto", found["auto"]),
    ]


def folders(found: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        ("runs", describe_folder(outputs_root())),
        ("tfds data", describe_folder(Path(found["tfds_folder"]).expanduser())),
        ("gacli", str(Path(gacli.__file__).parent)),
    ]


def describe_folder(path: Path) -> str:
    path = path.absolute()
    # A folder that does not exist yet would be made in its nearest ancestor.
    nearest = next(folder for folder in (path, *path.parents) if os.access(folder, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return f"{path} (NOT writable by user {os.getuid()})"
    return f"{path} ({shutil.disk_usage(nearest).free / 1e9:,.1f} GB free)"

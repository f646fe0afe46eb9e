"""This host's NVIDIA GPUs: listing them, and saying why TensorFlow cannot use them."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gacli.config.extras import install_command

Version = tuple[int, int]

# The first that runs CUDA 12.
OLDEST_DRIVER = 525
# From compute capability 9, most of TensorFlow's kernels come as PTX 8.5, which the driver must
# compile. That takes CUDA 12.5.
PTX_DRIVER, PTX_CUDA = 555, (12, 5)
DRIVERS = f"{OLDEST_DRIVER} or newer, or {PTX_DRIVER} or newer for an H100 or later"
# The one that TensorFlow is built against. It is also the last for compute capability below 7.5.
CUDNN = (9, 10)
GKE_DRIVER = Path("/usr/local/nvidia/lib64")
CONTAINER_MARKS = (Path("/.dockerenv"), Path("/run/.containerenv"))


@dataclass(frozen=True, kw_only=True)
class Host:
    driver: str | None = None
    gpus: tuple[str, ...] = ()
    smi_error: str | None = None
    """What `nvidia-smi` printed, if it failed."""
    in_container: bool = False
    visible_devices: str | None = None


def visible_gpus() -> list[str]:
    """The GPUs as `CUDA_VISIBLE_DEVICES` names them, found without loading CUDA."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA ignores everything from the first invalid id on.
        return [name.strip() for name in listed.partition("-1,")[0].split(",") if _is_id(name)]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    cards = re.split(r"^GPU \d+:", listing, flags=re.MULTILINE)[1:]
    if "UUID: MIG-" not in listing:
        return [str(number) for number in range(len(cards))]
    # A partitioned card lists its own UUID and then those of its slices, which replace it.
    uuids = [re.findall(r"UUID: ([^)]+)", card) for card in cards]
    return [uuid for found in uuids for uuid in found[1:] or found]


def gpus_per_process(gpus: Sequence[str]) -> int:
    """The number of GPUs that one run can use. MIG slices cannot all-reduce with one another."""
    return 1 if any(gpu.startswith("MIG-") for gpu in gpus) else len(gpus)


def _is_id(name: str) -> bool:
    return name.strip() not in ("", "-1", "NoDevFiles")


def may_have_gpus() -> bool:
    return bool(os.environ.get("CUDA_VISIBLE_DEVICES") or shutil.which("nvidia-smi"))


def read_host() -> Host:
    query = ["--query-gpu=driver_version,name,memory.total", "--format=csv,noheader"]
    rows, smi_error = [], None
    try:
        answer = subprocess.run(
            ["nvidia-smi", *query], capture_output=True, text=True, errors="replace", timeout=30
        )
        if answer.returncode:
            smi_error = " ".join((answer.stdout + answer.stderr).split()) or "it failed"
        else:
            rows = [line.partition(", ") for line in answer.stdout.splitlines() if ", " in line]
    except FileNotFoundError:
        pass
    except (OSError, subprocess.TimeoutExpired) as error:
        smi_error = str(error)
    return Host(
        driver=rows[0][0] if rows else None,
        gpus=tuple(gpu for _, _, gpu in rows),
        smi_error=smi_error,
        in_container="KUBERNETES_SERVICE_HOST" in os.environ
        or any(mark.exists() for mark in CONTAINER_MARKS),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def incompatibilities(
    gpu: str, capability: Version, cuda: Version | None, cudnn: Version | None
) -> list[str]:
    """Why a GPU that TensorFlow sees would fail. `cuda` is the newest that the driver supports."""
    card = f"{gpu} (compute capability {dotted(capability)})"
    if capability < (6, 0):
        return [f"TensorFlow has no kernels for {card}. Use a newer GPU, or the CPU."]
    problems = []
    if cuda and cuda < PTX_CUDA and capability >= (9, 0):
        problems.append(
            f"The driver supports CUDA {dotted(cuda)}, which cannot compile TensorFlow's kernels "
            f"for {card}. Upgrade the host's driver to {PTX_DRIVER} or newer."
        )
    if cudnn and (cudnn < CUDNN or (cudnn > CUDNN and capability < (7, 5))):
        fault = "is too old for TensorFlow" if cudnn < CUDNN else f"does not support {card}"
        problems.append(
            f"cuDNN {dotted(cudnn)} {fault}. Take any other cuDNN off LD_LIBRARY_PATH, and install "
            f"{dotted(CUDNN)} with: {install_command('gpu')}"
        )
    return problems


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def why_no_gpu(host: Host, cuda_build: bool, libraries: Mapping[str, bool]) -> list[str]:
    """Every reason why TensorFlow sees no GPU on this host, each with its remedy."""
    causes = []
    if problem := _driver_problem(host):
        causes.append(problem)
    if _hides_every_gpu(host):
        causes.append(
            f"CUDA_VISIBLE_DEVICES='{host.visible_devices}' hides every GPU. Unset it, or list "
            "GPUs that `nvidia-smi -L` shows, numbered from 0."
        )
    if not cuda_build:
        causes.append(
            "This TensorFlow was built without CUDA. Use the GPU image, or on Linux uninstall "
            f"tensorflow-cpu and run: {install_command('gpu')}"
        )
    elif missing := [name for name, loads in libraries.items() if not loads]:
        causes.append(
            f"TensorFlow cannot load {', '.join(missing)}. Install the CUDA wheels with: "
            f"{install_command('gpu')}"
        )
    return causes or [
        "None of the usual causes applies. TensorFlow gives its own under: TF_CPP_MIN_LOG_LEVEL=0 "
        "python -c 'import tensorflow as tf; tf.config.list_physical_devices()'"
    ]


def _driver_problem(host: Host) -> str | None:
    searched = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    if (GKE_DRIVER / "libcuda.so.1").exists() and GKE_DRIVER not in searched:
        return (
            f"The driver is mounted at {GKE_DRIVER}, as on GKE, where TensorFlow does not look. "
            "Add that folder to LD_LIBRARY_PATH."
        )
    if host.smi_error:
        return (
            f"nvidia-smi says: {host.smi_error.rstrip('.')}. Reboot the host if its driver was "
            "just upgraded, and reinstall the driver otherwise."
        )
    if host.driver is None and host.in_container:
        return (
            "This container was given no GPU. Start it with `docker run --gpus all`, which needs "
            "the NVIDIA Container Toolkit on the host; on Kubernetes, request nvidia.com/gpu."
        )
    if host.driver is None:
        return f"No NVIDIA driver was found. If this host has an NVIDIA GPU, install {DRIVERS}."
    major = host.driver.partition(".")[0]
    if major.isdecimal() and int(major) < OLDEST_DRIVER:
        return f"Driver {host.driver} is too old for CUDA 12. Upgrade the host's to {DRIVERS}."
    return None


def _hides_every_gpu(host: Host) -> bool:
    if host.visible_devices is None:
        return False
    # CUDA reads the list up to the first entry that names no GPU.
    first = host.visible_devices.partition(",")[0].strip()
    if first.isdecimal():
        return 0 < len(host.gpus) <= int(first)
    return not first.startswith(("GPU-", "MIG-"))

"""Choosing this process's devices, before TensorFlow first uses one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tensorflow as tf

from gacli.config.batch import counted
from gacli.config.strategy import StrategyConfig
from gacli.errors import UserError
from gacli.runs.events import Notice

MEBIBYTE = 1 << 20
NVIDIA_DRIVER_FILES = (Path("/proc/driver/nvidia/version"), Path("/dev/nvidiactl"))


@dataclass(frozen=True)
class Devices:
    accelerator: Literal["cpu", "gpu"]
    ids: tuple[int, ...]
    notices: tuple[Notice, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """As TensorFlow numbers them once the others are hidden."""
        return tuple(f"{self.accelerator.upper()}:{place}" for place in range(len(self.ids)))

    @property
    def labels(self) -> tuple[str, ...]:
        """As the user numbers them."""
        return tuple(f"{self.accelerator.upper()}:{number}" for number in self.ids)


def choose_devices(strategy: StrategyConfig, gpus: int) -> Devices:
    """Apply the `strategy` keys to a host on which TensorFlow sees `gpus` GPUs."""
    image_needs_gpu = os.environ.get("GACLI_REQUIRE_GPU", "") not in ("", "0")
    if not gpus and strategy.accelerator == "gpu":
        raise UserError(
            "strategy.accelerator=gpu, but TensorFlow sees no GPU. Run `gacli doctor` to find "
            "out why, or set strategy.accelerator=cpu."
        )
    if not gpus and strategy.accelerator == "auto" and image_needs_gpu:
        raise UserError(
            "TensorFlow sees no GPU, and GACLI_REQUIRE_GPU forbids falling back to the CPU. "
            "Start the container with `docker run --gpus all`, run `gacli doctor` to find the "
            "cause, or set strategy.accelerator=cpu."
        )
    if gpus and strategy.accelerator != "cpu":
        return _choose_gpus(strategy, gpus)
    return _choose_cpus(strategy)


def _choose_gpus(strategy: StrategyConfig, gpus: int) -> Devices:
    ids = strategy.device_ids or tuple(range(1 if strategy.name == "one_device" else gpus))
    if max(ids) >= gpus:
        asked = strategy.devices if isinstance(strategy.devices, int) else list(ids)
        raise UserError(
            f"strategy.devices={asked} needs GPU {max(ids)}, but TensorFlow sees "
            f"{counted(gpus, 'GPU')}, numbered from 0. Ask for fewer, check "
            "CUDA_VISIBLE_DEVICES, or set strategy.accelerator=cpu."
        )
    return Devices("gpu", ids)


def _choose_cpus(strategy: StrategyConfig) -> Devices:
    ids = strategy.device_ids or ((0, 1) if strategy.name == "mirrored" else (0,))
    notices = []
    if strategy.accelerator == "auto" and _has_unused_driver():
        text = (
            "This host has an NVIDIA driver, but TensorFlow cannot use a GPU, so this run is on "
            "the CPU. Run `gacli doctor` for the cause, or set strategy.accelerator=cpu."
        )
        notices.append(Notice(text, warning=True))
    if len(ids) > 1:
        lead = "No GPU was found, so the" if strategy.accelerator == "auto" else "The"
        text = f"{lead} replicas are {len(ids)} logical CPU devices: the same result, no faster."
        notices.append(Notice(text))
    return Devices("cpu", ids, tuple(notices))


def _has_unused_driver() -> bool:
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden_on_purpose and any(file.exists() for file in NVIDIA_DRIVER_FILES)


def set_up_devices(strategy: StrategyConfig, memory_limit: int | None) -> Devices:
    """Make the chosen devices the only ones that TensorFlow has."""
    if memory_limit is not None and memory_limit < MEBIBYTE:
        raise UserError(
            f"memory_limit is {memory_limit:,} bytes, and TensorFlow needs at least 1MiB. "
            "Give a unit, as in memory_limit=500MB."
        )
    mebibytes = memory_limit // MEBIBYTE if memory_limit else None
    gpus = tf.config.list_physical_devices("GPU")
    devices = choose_devices(strategy, len(gpus))
    if devices.accelerator == "gpu":
        chosen = [gpus[place] for place in devices.ids]
        tf.config.set_visible_devices(chosen, "GPU")
        for gpu in chosen:
            if mebibytes:
                capped = tf.config.LogicalDeviceConfiguration(memory_limit=mebibytes)
                tf.config.set_logical_device_configuration(gpu, [capped])
            else:
                tf.config.experimental.set_memory_growth(gpu, True)
        return devices
    if mebibytes:
        # Of the CPU's allocators, only this one has a limit.
        os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
        os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = str(mebibytes)
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * len(devices.ids),
    )
    return devices

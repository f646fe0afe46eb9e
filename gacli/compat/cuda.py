"""The CUDA libraries that TensorFlow loads, and what they report.

TensorFlow tries them only once it has found a GPU, and does not say which one failed. Its own
loader is asked here, since that searches the folders of the CUDA wheels and `ctypes` does not.
"""

import ctypes
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

# Each library, and the loader's name for it.
LIBRARIES = {
    "cudart": "CudaRuntime",
    "cublas": "Cublas",
    "cublasLt": "CublasLt",
    "cufft": "Cufft",
    "cusolver": "Cusolver",
    "cusparse": "Cusparse",
    "cudnn": "Cudnn",
    "nccl": "Nccl",
    "nvrtc": "Nvrtc",
}


class _StatusOrHandle(ctypes.Structure):
    """An `absl::StatusOr<void*>`, padded so that it too is returned through memory."""

    _fields_ = (("status", ctypes.c_size_t), ("rest", ctypes.c_void_p * 3))


_OK = 1


def loadable_libraries() -> dict[str, bool]:
    """Whether TensorFlow can load each CUDA library. Empty if it has no loader, as on macOS."""
    if _framework() is None:
        return {}
    preload_nvrtc()
    return {library: _load(name) is not None for library, name in LIBRARIES.items()}


def preload_nvrtc() -> None:
    """Load NVRTC, which cuDNN needs for some kernels but does not look for in its wheel.

    Once it is loaded, both find it by name.
    """
    wheels = (Path(folder, "nvidia/cuda_nvrtc/lib/libnvrtc.so.12") for folder in sys.path)
    if library := next(filter(Path.exists, wheels), None):
        ctypes.CDLL(str(library))


def cudnn_version() -> tuple[int, int] | None:
    cudnn = _load("Cudnn")
    return divmod(cudnn.cudnnGetVersion() // 100, 100) if cudnn else None


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, counting a forward compatibility package."""
    driver, version = _load("CudaDriver"), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return divmod(version.value // 10, 100)


def gpu_uuids(ordinals: Sequence[int]) -> tuple[str, ...]:
    """The GPUs' UUIDs, which are the same in every process. TensorFlow must have listed GPUs."""
    driver, uuids = _load("CudaDriver"), []
    for ordinal in ordinals:
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        if (
            driver is None
            or driver.cuDeviceGet(ctypes.byref(device), ordinal)
            or driver.cuDeviceGetUuid_v2(uuid, device)
        ):
            return ()
        uuids.append(uuid.raw.hex())
    return tuple(uuids)


def gpu_memory(ordinal: int) -> int | None:
    """A GPU's total bytes. TensorFlow must have listed GPUs."""
    driver, device, total = _load("CudaDriver"), ctypes.c_int(), ctypes.c_size_t()
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), ordinal):
        return None
    return None if driver.cuDeviceTotalMem_v2(ctypes.byref(total), device) else total.value


def _framework() -> ctypes.CDLL | None:
    tensorflow = importlib.util.find_spec("tensorflow")
    assert tensorflow and tensorflow.origin
    try:
        framework = ctypes.CDLL(f"{Path(tensorflow.origin).parent}/libtensorflow_framework.so.2")
    except OSError:
        return None
    return framework if hasattr(framework, _symbol("CudaDriver")) else None


def _symbol(name: str) -> str:
    function = f"Get{name}DsoHandle"
    return f"_ZN3tsl8internal9DsoLoader{len(function)}{function}Ev"


def _load(name: str) -> ctypes.CDLL | None:
    if (framework := _framework()) is None:
        return None
    load = framework[_symbol(name)]
    load.restype = _StatusOrHandle
    loaded = load()
    return ctypes.CDLL(name, handle=loaded.rest[0]) if loaded.status == _OK else None

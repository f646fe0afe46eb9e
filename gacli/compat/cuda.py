"""Which CUDA libraries TensorFlow can load.

TensorFlow tries them only once it has found a GPU, and does not say which one failed. Its own
loader is asked here, since that searches the folders of the CUDA wheels and `ctypes` does not.
"""

import ctypes
import importlib.util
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
}


class _StatusOrHandle(ctypes.Structure):
    """An `absl::StatusOr<void*>`, padded so that it too is returned through memory."""

    _fields_ = (("status", ctypes.c_size_t), ("rest", ctypes.c_void_p * 3))


_OK = 1


def loadable_libraries() -> dict[str, bool]:
    """Empty if this TensorFlow has no such loader, as on macOS."""
    tensorflow = importlib.util.find_spec("tensorflow")
    assert tensorflow and tensorflow.origin
    try:
        framework = ctypes.CDLL(f"{Path(tensorflow.origin).parent}/libtensorflow_framework.so.2")
        return {library: _loads(framework, name) for library, name in LIBRARIES.items()}
    except (OSError, AttributeError):
        return {}


def _loads(framework: ctypes.CDLL, name: str) -> bool:
    function = f"Get{name}DsoHandle"
    load = framework[f"_ZN3tsl8internal9DsoLoader{len(function)}{function}Ev"]
    load.restype = _StatusOrHandle
    return load().status == _OK

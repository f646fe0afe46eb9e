"""The recipe decides the weights; the layout decides only speed and memory."""

import importlib
from typing import TYPE_CHECKING, Any

from gacli.errors import Diverged, GacliError, OutOfMemory, UserError, WorkerLost

if TYPE_CHECKING:
    from gacli.api import Interrupted, Run, train
    from gacli.library import (
        AccumBatchNormalization,
        GradientAccumulateModel,
        GradientAccumulateOptimizer,
        SummedLoss,
        adaptive_clip_grad,
        compute_norm,
        replace_batchnorm_layers,
        unitwise_norm,
    )

__version__ = "0.2.0"
__all__ = [
    "AccumBatchNormalization",
    "Diverged",
    "GacliError",
    "GradientAccumulateModel",
    "GradientAccumulateOptimizer",
    "Interrupted",
    "OutOfMemory",
    "Run",
    "SummedLoss",
    "UserError",
    "WorkerLost",
    "adaptive_clip_grad",
    "compute_norm",
    "replace_batchnorm_layers",
    "train",
    "unitwise_norm",
]


def __getattr__(name: str) -> Any:
    # The library imports TensorFlow, which takes seconds that `gacli --help` must not.
    if name in __all__:
        module = "gacli.api" if name in ("Interrupted", "Run", "train") else "gacli.library"
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'gacli' has no attribute '{name}'")

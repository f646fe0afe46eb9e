"""Exact gradient accumulation under a user's own `fit`."""

from gacli.accumulation.batch_loss import SummedLoss
from gacli.accumulation.clipping import adaptive_clip_grad, compute_norm, unitwise_norm
from gacli.accumulation.layers.batch_norm import AccumBatchNormalization, replace_batchnorm_layers
from gacli.library.model import GradientAccumulateModel
from gacli.library.optimizer import GradientAccumulateOptimizer

__all__ = [
    "AccumBatchNormalization",
    "GradientAccumulateModel",
    "GradientAccumulateOptimizer",
    "SummedLoss",
    "adaptive_clip_grad",
    "compute_norm",
    "replace_batchnorm_layers",
    "unitwise_norm",
]

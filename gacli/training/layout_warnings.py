"""Names the layers that tie a recipe to its layout."""

from collections.abc import Sequence

import keras

from gacli.accumulation.trace import ModelTrace
from gacli.compat.layers import all_layers
from gacli.config.schema import Config
from gacli.library import AccumBatchNormalization

GHOST = "Set batch_norm.mode=ghost, or batch_norm.mode=freeze for a pretrained model."
UNSPLIT = "Train on one device with accum_steps=1, or use a layer that treats examples separately."
COVERED_RANDOMNESS = (
    "Draw with Keras's dropout, noise or Random… image layers, outside any loop or conditional, "
    "or augment with dataset.augment."
)


def remedy(layer: keras.Layer, config: Config, trace: ModelTrace) -> str:
    if layer in trace.random_layers:
        return COVERED_RANDOMNESS
    is_batch_norm = isinstance(layer, keras.layers.BatchNormalization)
    return GHOST if is_batch_norm and config.batch_norm.mode == "keep" else UNSPLIT


def layout_warnings(
    config: Config, model: keras.Model, trace: ModelTrace, is_split: bool
) -> list[str]:
    """A sentence for each way in which another layout would train other weights."""
    warnings = []
    if trace.random_layers:
        warnings.append(
            f"The weights depend on the layout: random draws in {_named(trace.random_layers)} "
            f"follow the micro-batch, not the example. {COVERED_RANDOMNESS}"
        )
    pooling = list(trace.stateful_layers)
    if config.batch_norm.mode == "keep":
        layers = all_layers(model)
        pooling += [
            one for one in layers if isinstance(one, AccumBatchNormalization) and one.trainable
        ]
    if pooling and is_split:
        remedies = " ".join(dict.fromkeys(remedy(layer, config, trace) for layer in pooling))
        warnings.append(
            f"The weights depend on the layout: statistics in {_named(pooling)} come from one "
            f"micro-batch at a time. {remedies}"
        )
    return warnings


def _named(layers: Sequence[keras.Layer], most: int = 8) -> str:
    names = ", ".join(f"'{layer.name}' ({type(layer).__name__})" for layer in layers[:most])
    return names + (f" and {len(layers) - most} more" if len(layers) > most else "")

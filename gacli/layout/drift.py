"""Finds the layers and losses whose results change when the batch is split, and refuses them."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras

from gacli.accumulation.probes.layers import Mixing, needs_probe, probe_layers
from gacli.accumulation.trace import ModelTrace
from gacli.data.base import Data
from gacli.errors import UserError
from gacli.layout.traced import SAMPLE_SIZE, TracedModel, sample_batch
from gacli.models.instantiate import describe

WHOLE_BATCH = "Set batch_norm.mode=batch."
UNCUTTABLE = (
    "The whole batch cannot reach batch norm that is called in a loop, a conditional or a "
    "tf.function, or has renorm or a `call` of its own. Call Keras's own layer directly, or train "
    "on one device with accum_steps=1."
)
UNSPLIT = "Train on one device with accum_steps=1, or use a layer that treats examples separately."
MEAN_OR_BATCH_LOSS = "Make it a mean, or return what it needs from the model to task.loss."
COVERED_RANDOMNESS = (
    "Draw with Keras's dropout, noise or Random… image layers, or with keras.random's normal, "
    "uniform, randint or dropout from the layer's own SeedGenerator, outside any loop or "
    "conditional. Or augment with dataset.augment."
)


@dataclass(frozen=True, kw_only=True)
class Drift:
    """The reasons why a split batch would train other weights, each with its remedy."""

    refused: tuple[str, ...]
    """Those that only `allow_drift=true` accepts."""
    chosen: tuple[str, ...]
    """Those that `batch_norm.mode=keep` has asked for."""
    mixes_examples: bool
    """Whether it may matter which examples share a micro-batch."""

    def check_split(self, is_accepted: bool) -> list[str]:
        """Refuse to split the batch unless the drift is accepted, and return the warnings."""
        if self.refused and not is_accepted:
            raise UserError(
                f"This layout would change the weights. {' '.join(self.refused)} To train so "
                "all the same, set allow_drift=true."
            )
        reasons = (*self.refused, *self.chosen)
        return [f"The weights depend on the layout. {reason}" for reason in reasons]


def find_drift(traced: TracedModel, data: Data, mode: str) -> Drift:
    """`mode` is `batch_norm.mode`."""
    trace = traced.trace
    pooling = [*trace.stateful_layers, *(() if mode == "ghost" else traced.forward.ghost_layers)]
    norms = [layer for layer in pooling if isinstance(layer, keras.layers.BatchNormalization)]
    kept = norms if mode == "keep" else []
    handled = trace.cuttable_norms if mode == "batch" else kept
    mixing = [traced.loss_scope.mixing, _probe(traced, data)]
    refused = [_pooled([one for one in pooling if one not in handled], trace, mode), *mixing]
    if trace.random_layers:
        refused.append(
            f"Random draws in {_named(trace.random_layers)} follow the micro-batch, not the "
            f"example. {COVERED_RANDOMNESS}"
        )
    return Drift(
        refused=tuple(filter(None, refused)),
        chosen=tuple(filter(None, [_pooled(kept, trace, mode)])),
        mixes_examples=bool(trace.stateful_layers or any(mixing)),
    )


def remedy(layer: keras.Layer, trace: ModelTrace, mode: str) -> str:
    if layer in trace.random_layers:
        return COVERED_RANDOMNESS
    if not isinstance(layer, keras.layers.BatchNormalization):
        return UNSPLIT
    if getattr(layer, "group_size", None):
        return f"Set batch_norm.mode=ghost and batch_norm.group_size={layer.group_size}."
    return WHOLE_BATCH if mode == "keep" and layer in trace.cuttable_norms else UNCUTTABLE


def describe_mixing(mixing: Mixing, remedy: str) -> str:
    return f"The {mixing}. {MEAN_OR_BATCH_LOSS if mixing.in_added_loss else remedy}"


def _pooled(layers: Sequence[keras.Layer], trace: ModelTrace, mode: str) -> str | None:
    if not layers:
        return None
    remedies = " ".join(dict.fromkeys(remedy(layer, trace, mode) for layer in layers))
    return f"Statistics in {_named(layers)} come from one micro-batch at a time. {remedies}"


def _probe(traced: TracedModel, data: Data) -> str | None:
    """Say why the model's unknown layers cannot be taken to treat examples separately, if so."""
    forward, trace = traced.forward, traced.trace
    if not needs_probe(forward.model, trace):
        return None
    try:
        mixing = probe_layers(forward, trace, sample_batch(data, min(SAMPLE_SIZE, data.train.size)))
    except Exception as error:  # The user's code, or a lack of memory. Training may yet work.
        return (
            "The model's own layers could not be checked for mixing examples, so run `gacli "
            f"verify`. {describe(error)}"
        )
    return None if mixing is None else describe_mixing(mixing, UNSPLIT)


def _named(layers: Sequence[keras.Layer], most: int = 8) -> str:
    names = ", ".join(f"'{layer.name}' ({type(layer).__name__})" for layer in layers[:most])
    return names + (f" and {len(layers) - most} more" if len(layers) > most else "")

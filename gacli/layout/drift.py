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

GHOST = "Set batch_norm.mode=ghost, or batch_norm.mode=freeze for a pretrained model."
UNSPLIT = "Train on one device with accum_steps=1, or use a layer that treats examples separately."
MEAN_OR_BATCH_LOSS = "Make it a mean, or return what it needs from the model to task.loss."
COVERED_RANDOMNESS = (
    "Draw with Keras's dropout, noise or Random… image layers, outside any loop or conditional, "
    "or augment with dataset.augment."
)


@dataclass(frozen=True, kw_only=True)
class Drift:
    """The reasons why a split batch would train other weights, each with its remedy."""

    of_batch_norm: tuple[str, ...]
    of_others: tuple[str, ...]
    mixes_examples: bool
    """Whether it matters which examples share a micro-batch."""

    def check_split(self, is_accepted: bool) -> list[str]:
        """Refuse to split the batch unless the drift is accepted, and return the warnings."""
        if self.of_others and not is_accepted:
            raise UserError(
                f"This layout would change the weights. {' '.join(self.of_others)} To train so "
                "all the same, set allow_drift=true."
            )
        reasons = (*self.of_others, *self.of_batch_norm)
        return [f"The weights depend on the layout. {reason}" for reason in reasons]


def find_drift(traced: TracedModel, data: Data, mode: str) -> Drift:
    """`mode` is `batch_norm.mode`."""
    trace = traced.trace
    pooling = [*trace.stateful_layers, *(traced.forward.ghost_layers if mode == "keep" else ())]
    norms = [layer for layer in pooling if isinstance(layer, keras.layers.BatchNormalization)]
    mixing = [traced.loss_scope.mixing, _probe(traced, data)]
    others = [_pooled([layer for layer in pooling if layer not in norms], trace, mode), *mixing]
    if trace.random_layers:
        others.append(
            f"Random draws in {_named(trace.random_layers)} follow the micro-batch, not the "
            f"example. {COVERED_RANDOMNESS}"
        )
    return Drift(
        of_batch_norm=tuple(filter(None, [_pooled(norms, trace, mode)])),
        of_others=tuple(filter(None, others)),
        mixes_examples=bool(trace.stateful_layers or any(mixing)),
    )


def remedy(layer: keras.Layer, trace: ModelTrace, mode: str) -> str:
    if layer in trace.random_layers:
        return COVERED_RANDOMNESS
    is_batch_norm = isinstance(layer, keras.layers.BatchNormalization)
    return GHOST if is_batch_norm and mode == "keep" else UNSPLIT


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

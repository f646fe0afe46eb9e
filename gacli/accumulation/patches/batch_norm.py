"""Patches that make batch norm independent of the micro-batch: ghost groups, and frozen layers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.layers import ghost_norm
from gacli.accumulation.layers.batch_norm import AccumBatchNormalization
from gacli.accumulation.layers.ghost_norm import BatchNorm
from gacli.accumulation.patches import PassState
from gacli.compat.layers import all_layers
from gacli.compat.variables import swapped


def trained_norms(model: keras.Model) -> list[BatchNorm]:
    """The batch-norm layers that normalise by the batch, and whose arithmetic gacli knows."""
    known = BatchNorm.call, AccumBatchNormalization.call
    return [
        layer
        for layer in all_layers(model)
        if type(layer).call in known and layer.built and layer.trainable
        if not getattr(layer, "renorm", False)
    ]


@dataclass(frozen=True)
class FrozenNorm:
    """Makes the layers use their stored statistics in training too."""

    layers: Sequence[BatchNorm]

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        def call(layer: BatchNorm, inputs: Any, training: Any = None, mask: Any = None) -> Any:
            return BatchNorm.call(layer, inputs, training=False, mask=mask)

        with ExitStack() as stack:
            for layer in self.layers if state.training else ():
                stack.enter_context(swapped(layer, "call", partial(call, layer)))
            yield


@dataclass(frozen=True)
class GhostNorm:
    """Makes the layers normalise fixed groups of examples, without moving their statistics."""

    layers: Sequence[BatchNorm]
    group_size: int | None
    """None takes each `AccumBatchNormalization`'s own."""

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        graph = tf.compat.v1.get_default_graph()

        def call(index: int, inputs: Any, training: Any = None, mask: Any = None) -> Any:
            layer = self.layers[index]
            # Statistics cannot leave a loop or a conditional. `trace_model` reports such a layer.
            if not training or tf.compat.v1.get_default_graph() is not graph:
                return BatchNorm.call(layer, inputs, training=training, mask=mask)
            size = self.group_size or layer.group_size
            outputs, sums = ghost_norm.normalize(layer, inputs, size, mask, state.batch.real)
            state.statistics[index] = state.statistics.get(index, 0.0) + sums
            return outputs

        with ExitStack() as stack:
            for index, layer in enumerate(self.layers if state.training else ()):
                stack.enter_context(swapped(layer, "call", partial(call, index)))
            yield

"""Blocks of one design are traced once, as a function of their inputs, weights and random keys.

Tracing and optimising a deep model's graph then take as long as they do for one block.

A model asks for it by giving each such block a `design`, which is equal where the blocks apply the
same operations. A block takes a list of tensors, of which only the first needs a gradient. It
changes no variable, adds no loss and has no loop, and each of its random layers draws at most once.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.blocks.passes import Passes
from gacli.accumulation.layers.dropout import RandomLayers
from gacli.accumulation.micro_batches import MicroBatch
from gacli.compat.layers import all_layers
from gacli.compat.variables import is_watched, stored_value, swapped
from gacli.structure import LayerBlock, declared_structure


def shared_blocks(model: keras.Model) -> list[keras.Layer]:
    for structure in filter(None, map(declared_structure, all_layers(model))):
        for block in structure.blocks:
            if isinstance(block, LayerBlock) and block.design is not None:
                object.__setattr__(block.layer, "design", block.design)
    return [layer for layer in all_layers(model) if hasattr(layer, "design")]


class SharedTraces:
    """The functions of one pass."""

    def __init__(self, model: keras.Model, random: RandomLayers) -> None:
        self._blocks = shared_blocks(model)
        self._random = random
        self._traces: dict[Hashable, tuple[Passes, list[int]]] = {}
        """With each, the places of the random layers that draw."""

    @contextmanager
    def used_for(self, batch: MicroBatch, draws: Counter[str]) -> Iterator[None]:
        """`draws` is as for `RandomLayers.drawing_for`."""
        batch = batch._replace(x=None, y=None, sample_weight=None)
        with ExitStack() as stack:
            for block in [] if tf.executing_eagerly() else self._blocks:
                call = partial(self._call, block, block.call, batch, draws)
                stack.enter_context(swapped(block, "call", call))
            yield

    def _call(
        self,
        block: keras.Layer,
        stock: Callable,
        batch: MicroBatch,
        draws: Counter[str],
        inputs: list[tf.Tensor],
        training: bool | None = None,
        mask: Any = None,
    ) -> tf.Tensor:
        layers, weights = self._random.names_within(block), block.weights
        drawn_from = None
        if layers:
            keys = tf.stack([self._random.next_key(layer, draws) for layer in layers])
            # TensorFlow would make a copy of the function for each constant that it is given.
            drawn_from = batch, keys * tf.cast(tf.equal(batch.step, batch.step), keys.dtype)
        arguments = list(inputs), [stored_value(weight) for weight in weights], drawn_from
        tensors = [one for one in tf.nest.flatten(arguments) if tf.is_tensor(one)]
        trained = [len(inputs) + place for place, one in enumerate(weights) if one.trainable]
        differentiated = [0, *trained]
        if not any(is_watched(tensors[place]) for place in differentiated):
            differentiated = []

        specs = [tf.TensorSpec(one.shape, one.dtype) for one in tensors]
        key = block.design, _settings(block), training, tuple(specs), tuple(differentiated)
        if key not in self._traces:
            calls: Counter[str] = Counter()
            function = partial(
                self._run, block, partial(stock, training=training), calls, arguments
            )
            passes = Passes(function, specs, differentiated)
            assert max(calls.values(), default=0) <= 1
            self._traces[key] = passes, [layers.index(layer) for layer in calls]
        passes, drawing = self._traces[key]
        draws.update(layers[place] for place in drawing)
        return passes(tensors)

    def _run(
        self,
        block: keras.Layer,
        call: Callable,
        calls: Counter[str],
        arguments: Any,
        tensors: list[tf.Tensor],
    ) -> tf.Tensor:
        """Call the block with `tensors` in place of those in `arguments`."""
        given = iter(tensors)
        inputs, weights, drawn_from = tf.nest.map_structure(
            lambda one: next(given) if tf.is_tensor(one) else one, arguments
        )
        with keras.StatelessScope(zip(block.weights, weights, strict=True)), ExitStack() as stack:
            if drawn_from:
                batch, keys = drawn_from
                named = zip(self._random.names_within(block), tf.unstack(keys), strict=True)
                stack.enter_context(self._random.drawing_for(batch, calls, dict(named)))
            return call(inputs)


def _settings(block: keras.Layer) -> tuple:
    """What may set a block apart after it is built: adapters, and their settings."""

    def numbers(layer: keras.Layer) -> Hashable:
        public = (item for item in vars(layer).items() if not item[0].startswith("_"))
        return frozenset(item for item in public if isinstance(item[1], int | float | None))

    return tuple((type(one), one.compute_dtype, numbers(one)) for one in all_layers(block))

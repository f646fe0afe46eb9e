"""Blocks of one design are traced once, as a function of their inputs, weights and random keys.

Tracing and optimising a deep model's graph then take as long as they do for one block, and so does
compiling it in parts. All the passes and replicas of a step share these functions.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.designs import SharedBlock, shared_blocks
from gacli.accumulation.patches import PassState
from gacli.accumulation.patches.random_draws import RandomDraws
from gacli.accumulation.patches.recompute import Recompute
from gacli.compat.functional import running_part, training_in_effect
from gacli.compat.programs import compiles_parts, kept_with, outermost_graph
from gacli.compat.traced_gradient import TracedGradient
from gacli.compat.variables import inside_xla, is_watched, stored_value, swapped
from gacli.structure import layer_settings


class SharedTraces:
    def __init__(self, model: keras.Model, random: RandomDraws) -> None:
        self._blocks = shared_blocks(model)
        self._random = random

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        with ExitStack() as stack:
            for shared in [] if tf.executing_eagerly() else self._blocks:
                owner, around = shared.block.owner, partial(self._call, shared, state)
                if part := shared.block.part:
                    stack.enter_context(running_part(owner, part, partial(_call_part, around)))
                else:
                    call = partial(_call_layer, around, owner.call)
                    stack.enter_context(swapped(owner, "call", call))
            yield

    def _call(
        self,
        shared: SharedBlock,
        state: PassState,
        stock: Callable[[list[tf.Tensor]], tf.Tensor],
        inputs: list[tf.Tensor],
        training: bool | None,
    ) -> tf.Tensor:
        batch, draws = state.batch._replace(x=None, y=None, sample_weight=None), state.draws
        members = shared.block.members
        layers = [name for member in members for name in self._random.names_within(member)]
        weights = [weight for member in members for weight in member.weights]
        drawn_from = None
        if layers:
            keys = tf.stack([self._random.next_key(layer, draws) for layer in layers])
            # TensorFlow would make a copy of the function for each constant that it is given.
            drawn_from = batch, keys * tf.cast(tf.equal(batch.step, batch.step), keys.dtype)
        values, owner = [stored_value(weight) for weight in weights], shared.block.owner
        arguments = list(inputs), values, drawn_from, state.block_arguments.get(owner)
        tensors = [one for one in tf.nest.flatten(arguments) if tf.is_tensor(one)]
        trained = [len(inputs) + index for index, one in enumerate(weights) if one.trainable]
        differentiated = [*shared.differentiated, *trained]
        if not any(is_watched(tensors[index]) for index in differentiated):
            differentiated = []

        specs = [tf.TensorSpec(one.shape, one.dtype) for one in tensors]
        settings = shared.design, *map(layer_settings, members), training
        key = settings, tuple(specs), tuple(differentiated), self, _circumstances(state)
        traces = kept_with(outermost_graph(), "block_traces", dict[Hashable, Any])
        if key not in traces:
            calls: Counter[str] = Counter()
            hand_over = partial(state.block_arguments.__setitem__, owner)
            function = partial(self._run, stock, weights, layers, calls, arguments, hand_over)
            traced = TracedGradient(function, specs, differentiated)
            hand_over(arguments[-1])
            assert max(calls.values(), default=0) <= 1
            # Beside the trace go the indices of the block's random layers that draw.
            traces[key] = traced, [layers.index(layer) for layer in calls]
        traced, drawing = traces[key]
        draws.update(layers[index] for index in drawing)
        # A compiled program would write out all that it saves, though a recomputation drops it.
        is_recomputed = any(isinstance(one, Recompute) for one in state.patches)
        return traced(tensors, saves=not (is_recomputed and differentiated and compiles_parts()))

    def _run(
        self,
        call: Callable,
        variables: list[keras.Variable],
        layers: list[str],
        calls: Counter[str],
        arguments: Any,
        hand_over: Callable[[Any], None],
        tensors: list[tf.Tensor],
    ) -> tf.Tensor:
        """Call the block with `tensors` in place of those in `arguments`."""
        given = iter(tensors)
        inputs, weights, drawn_from, of_patches = tf.nest.map_structure(
            lambda one: next(given) if tf.is_tensor(one) else one, arguments
        )
        hand_over(of_patches)
        with keras.StatelessScope(zip(variables, weights, strict=True)), ExitStack() as stack:
            if drawn_from:
                batch, keys = drawn_from
                # A GPU can slice uint32, but cannot unstack it.
                named = {layer: keys[index] for index, layer in enumerate(layers)}
                stack.enter_context(self._random.drawing_for(batch, calls, named))
            return call(inputs)


def _call_layer(
    around: Callable, stock: Callable, inputs: Any, training: bool | None = None, mask: Any = None
) -> tf.Tensor:
    return around(partial(stock, training=training), inputs, training)


def _call_part(around: Callable, stock: Callable, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return [around(lambda tensors: stock(tensors)[0], inputs, training_in_effect())]


def _circumstances(state: PassState) -> Hashable:
    """What may differ between two passes of a step, and changes a block's trace."""
    patches = tuple(type(one) for one in state.patches if not isinstance(one, Recompute))
    trim = state.batch.trim
    lengths = trim and (trim.full_length, trim.longest, trim.texts)
    return patches, lengths, state.training, inside_xla(), compiles_parts()

"""Keeps only a block's inputs, and computes its activations again in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from gacli.accumulation.blocks import Block
from gacli.accumulation.patches import PassState
from gacli.compat.functional import running_part
from gacli.compat.layers import logits_behind, mask_of, saved_call_context, with_metadata
from gacli.compat.variables import inside_xla, stored_value, swapped, watching_reads

Wait: TypeAlias = Callable[[tf.Tensor], tf.Tensor]
"""Returns an equal tensor that is not ready until the backward pass needs it."""
Replay: TypeAlias = Callable[[Wait], AbstractContextManager[None]]
"""Within it, layers repeat the pass's draws and normalisation, and change no statistic."""


@dataclass(frozen=True)
class Recompute:
    model: keras.Model
    blocks: Sequence[Block]

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        def whole_layer(layer: keras.Layer, around: Callable) -> Callable:
            inner = layer.call

            def run(inputs: Any) -> Any:
                # A replay patches the layer anew, and `inner` would draw from the pass's old state.
                return (inner if layer.call is call else layer.call)(*inputs[0], **inputs[1])

            def call(*args: Any, **kwargs: Any) -> Any:
                return around(run, (args, kwargs))

            return call

        def around(block: Block, function: Callable, inputs: Any) -> Any:
            if tf.compat.v1.get_default_graph() is not graph:  # In a loop or a conditional.
                return function(inputs)
            return _recomputed(function, inputs, block.layers, weights, self._replay(state))

        graph, weights = tf.compat.v1.get_default_graph(), self.model.trainable_weights
        with ExitStack() as stack:
            for block in self.blocks if state.training and not tf.executing_eagerly() else ():
                owner, run = block.owner, partial(around, block)
                if block.part:
                    stack.enter_context(running_part(owner, block.part, run))
                else:
                    stack.enter_context(swapped(owner, "call", whole_layer(owner, run)))
            yield

    def _replay(self, state: PassState) -> Replay:
        """A replay runs after the pass has ended, so it keeps a copy of the pass's state now."""
        earlier_draws, call_context = state.draws.copy(), saved_call_context()

        @contextmanager
        def replay(wait: Wait) -> Iterator[None]:
            again = replace(
                state,
                # Tie the dropout masks to the backward pass, so they are recomputed and not kept.
                batch=state.batch._replace(step=wait(state.batch.step)),
                patches=[patch for patch in state.patches if patch is not self],
                draws=earlier_draws.copy(),
                statistics={},
            )
            with again.patched(), call_context():
                yield

        return replay


def _recomputed(
    function: Callable[[Any], Any],
    inputs: Any,
    layers: list[keras.Layer],
    trainable: list[keras.Variable],
    replay: Replay,
) -> Any:
    """Call `function(inputs)`, and give it a gradient that calls it again."""
    graph = tf.compat.v1.get_default_graph()
    # Some layers take the mask off their input.
    masks = [mask_of(one) for one in keras.tree.flatten(inputs)]
    variables = {id(one): one for layer in layers for one in layer.variables}
    # These include the seeds of random layers that draw by themselves.
    state = [(one, stored_value(one)) for one in variables.values() if not one.trainable]
    attributes, first = _attributes(layers), graph.num_operations()
    with watching_reads() as was_read, _holding_losses(layers) as losses:
        outputs = function(inputs)
    made = graph.get_operations()[first:]
    # A block may use tensors that are not its arguments, and weights that are not its own.
    sources = _floats_from_outside(made)
    weights = [one for one in trainable if id(one) in variables or was_read(one)]
    results = keras.tree.flatten(outputs) + [loss for _, loss in losses]
    own = set(made)
    indices = [index for index, one in enumerate(results) if _is_float(one) and one.op in own]

    def backward(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
        upstream = tuple(map(tf.convert_to_tensor, upstream))
        wait = _waiting_for(upstream)
        watched = [*sources, *(weight.value for weight in weights)]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            later = [
                with_metadata(wait(one), mask) if _is_float(one) else one
                for one, mask in zip(keras.tree.flatten(inputs), masks, strict=True)
            ]
            with (
                replay(wait),
                _restored(attributes),
                keras.StatelessScope(state),
                _holding_losses(layers) as again,
            ):
                repeated = function(keras.tree.pack_sequence_as(inputs, later))
        repeated = keras.tree.flatten(repeated) + [loss for _, loss in again]
        gradients = tape.gradient([repeated[index] for index in indices], watched, list(upstream))
        return _weights_first(gradients[: len(sources)], gradients[len(sources) :])

    @tf.custom_gradient
    def attach(*_: tf.Tensor) -> tuple[list[tf.Tensor], Callable]:
        return [tf.stop_gradient(results[index]) for index in indices], backward

    for index, one in zip(indices, attach(*sources, *map(stored_value, weights)), strict=True):
        results[index] = with_metadata(one, mask_of(results[index]), logits_behind(results[index]))
    count = len(results) - len(losses)
    for (layer, _), loss in zip(losses, results[count:], strict=True):
        layer.add_loss(loss)
    return keras.tree.pack_sequence_as(outputs, results[:count])


def _attributes(layers: list[keras.Layer]) -> list[tuple[keras.Layer, str, Any]]:
    """The layers' plain attributes, which a caller may have set for this call alone."""
    return [
        (layer, name, value)
        for layer in layers
        for name, value in vars(layer).items()
        if not name.startswith("_") and isinstance(value, int | float | str | tf.Tensor | None)
    ]


@contextmanager
def _restored(attributes: list[tuple[keras.Layer, str, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer, name, value in attributes:
            if vars(layer).get(name) is not value:
                stack.enter_context(swapped(layer, name, value))
        yield


@contextmanager
def _holding_losses(layers: list[keras.Layer]) -> Iterator[list[tuple[keras.Layer, tf.Tensor]]]:
    """Collect the losses that the layers add, since each is one more output of the block."""
    held: list[tuple[keras.Layer, tf.Tensor]] = []

    def hold(layer: keras.Layer, loss: Any) -> None:
        held.extend((layer, one) for one in keras.tree.flatten(loss))

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(swapped(layer, "add_loss", partial(hold, layer)))
        yield held


def _waiting_for(tensors: Sequence[tf.Tensor]) -> Wait:
    """A function that adds a zero, which cannot be computed before `tensors`.

    XLA ignores control dependencies. It would merge a recomputation with the first computation.
    """
    firsts = (tf.reduce_sum(tf.reshape(one, [-1])[:1]) for one in tensors)
    total = tf.add_n([tf.cast(one, tf.float32) for one in firsts])
    never = tf.less(total, total)
    return lambda tensor: tensor + tf.cast(never, tensor.dtype)


def _weights_first(of_inputs: list, of_weights: list) -> list:
    """Hold the inputs' gradients back until the weights' are done, which frees the activations."""
    dense = [one for one in of_weights if isinstance(one, tf.Tensor)]
    wait = _waiting_for(dense) if dense and inside_xla() else tf.identity
    with tf.control_dependencies(dense):
        return [wait(one) if isinstance(one, tf.Tensor) else one for one in of_inputs] + of_weights


def _floats_from_outside(operations: list[tf.Operation]) -> list[tf.Tensor]:
    own = set(operations)
    used = (one for operation in operations for one in operation.inputs if one.op not in own)
    return list({id(one): one for one in used if _is_float(one)}.values())


def _is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating

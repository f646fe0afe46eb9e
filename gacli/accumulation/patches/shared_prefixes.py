"""Runs a decoder's blocks once on the tokens that several texts of a micro-batch start with.

All but attention takes each token alone, so the blocks get the distinct tokens as one long row, and
only attention sees them spread over their texts again. Tokens after a text's last target are left
out, and so are those without a target after the last block's attention.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import keras
import tensorflow as tf

from gacli.accumulation.patches import PassState
from gacli.attention import Pattern
from gacli.compat.functional import Part, nodes_of, running_part
from gacli.compat.layers import all_layers
from gacli.compat.variables import swapped
from gacli.structure import LayerBlock, declared_structure

Texts: TypeAlias = Callable[[Any, Any], tuple[tf.Tensor, tf.Tensor]]
"""From inputs and targets to the tokens, of texts × length, and to which of them have a target."""

# XLA compiles a block for each size, so there a row of tokens is filled up to one of this many.
SIZES_UNDER_XLA = 4


class Packing(NamedTuple):
    """A choice of tokens, which are numbered row after row."""

    kept: tf.Tensor
    """The chosen tokens, as one row."""
    places: tf.Tensor
    """For each token, where in that row its states are. Any place stands for one left out."""

    @classmethod
    def of(cls, is_kept: tf.Tensor, multiple: tf.Tensor | int) -> Self:
        flat = tf.reshape(is_kept, [-1])
        kept = tf.cast(tf.where(flat)[:, 0], tf.int32)
        size = tf.maximum(-(-tf.size(kept) // multiple), 1) * multiple
        places = tf.maximum(tf.cumsum(tf.cast(flat, tf.int32)) - 1, 0)
        filled = tf.pad(kept, [(0, size - tf.size(kept))])
        return cls(filled[None], tf.reshape(places, tf.shape(is_kept)))


def packings(tokens: tf.Tensor, has_target: tf.Tensor, jit: bool) -> tuple[Packing, Packing]:
    """The distinct tokens that a target follows from, and those of them that have a target."""
    rows, length = tf.unstack(tf.shape(tokens))
    positions = tf.range(length)
    ends = tf.reduce_max(tf.where(has_target, positions + 1, 0), axis=1)
    differences = tf.where(tokens[:, None] == tokens, length, positions)
    in_common = tf.minimum(tf.reduce_min(differences, axis=2), ends)
    # A token is computed in the first text that is the same up to it, and that needs it.
    others = tf.where(positions[:, None] < in_common[:, None], tf.range(rows), rows - 1)
    owners = tf.reduce_min(others, axis=2)

    multiple = -(-rows * length // SIZES_UNDER_XLA) if jit else 1
    is_own = (owners == tf.range(rows)[:, None]) & (positions < ends[:, None])
    kept, own_places = Packing.of(is_own, multiple)
    places = tf.gather(tf.reshape(own_places, [-1]), owners * length + positions)
    targets = tf.math.unsorted_segment_sum(tf.cast(has_target, tf.int32), places, tf.size(kept))
    return Packing(kept, places), Packing.of(targets[None] > 0, multiple)


def causal_stack(model: keras.Model) -> tuple[keras.Model, list[keras.Model]] | None:
    """The decoder in `model` and its blocks, if it has declared that tokens can be shared."""
    for owner in all_layers(model):
        if (structure := declared_structure(owner)) and structure.is_causal:
            return owner, [one.layer for one in structure.blocks if isinstance(one, LayerBlock)]
    return None


class SharedPrefixes:
    """A patch for a pass without random draws, whose outputs are read only at the targets."""

    def __init__(self, model: keras.Model, texts: Texts, jit: bool) -> None:
        stack = causal_stack(model)
        assert stack
        (self._decoder, self._blocks), self._texts, self._jit = stack, texts, jit
        calls = [node for node in nodes_of(self._decoder) if node.operation in self._blocks]
        self._stack = Part.of(self._decoder, calls)
        attentions = [
            next(node for node in nodes_of(block) if Pattern.of(node.operation))
            for block in self._blocks
        ]
        self._attentions = [node.operation for node in attentions]
        last = self._blocks[-1]
        self._tail = Part.between(last, attentions[-1].outputs[0], last.outputs[0])

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        given, last = state.block_arguments, self._blocks[-1]
        if not given.get(last):  # A recomputation has those of its pass.
            tokens, has_target = self._texts(state.batch.x, state.batch.y)
            # A rehearsal runs copies of one text, and has to take the memory of different ones.
            rows = tf.cast(tf.range(tf.shape(tokens)[0]), tokens.dtype)
            tokens = tf.where(state.batch.step < 0, rows[:, None], tokens)
            distinct, targeted = packings(tokens, has_target, self._jit)
            given |= dict.fromkeys(self._blocks, (distinct,)) | {last: (distinct, targeted)}

        def stack(run: Callable, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            distinct, targeted = given[last]
            [states] = run([_taken(one, distinct.kept) for one in inputs])
            return [_taken(states, tf.gather(targeted.places[0], distinct.places))]

        def attend(block: keras.Model, call: Callable, inputs: Any, **options: Any) -> tf.Tensor:
            kept, places = given[block][0]
            spread = {name: _taken(one, places) for name, one in inputs.items()}
            return _taken(call(spread, **options), kept)

        def tail(run: Callable, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            return run([_taken(one, given[last][1].kept) for one in inputs])

        with ExitStack() as patches:
            patches.enter_context(running_part(self._decoder, self._stack, stack))
            patches.enter_context(running_part(last, self._tail, tail))
            for block, layer in zip(self._blocks, self._attentions, strict=True):
                patches.enter_context(swapped(layer, "call", partial(attend, block, layer.call)))
            yield


def _taken(values: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    """The values of these tokens. Along the first axis, the gradient would be a sparse one."""
    row = tf.reshape(values, [1, -1, *values.shape[2:]])
    return tf.squeeze(tf.gather(row, tokens, axis=1), 0)

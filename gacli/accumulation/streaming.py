"""Lends each block the weights that are in a file, for the time of its call."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.patches import PassState
from gacli.compat.deferred import lent
from gacli.compat.layers import all_layers
from gacli.compat.variables import swapped
from gacli.stored import fetch, in_files, size_in_bytes, source_of
from gacli.stored.head import HEAD_PART_VALUES
from gacli.structure import LayerBlock, declared_structure


@dataclass(frozen=True)
class StreamedWeights:
    """A patch that belongs inside `Recompute`, whose second call then reads the weights again."""

    model: keras.Model

    def applied(self, state: PassState) -> AbstractContextManager[None]:
        return streaming(self.model)


@contextmanager
def streaming(model: keras.Model) -> Iterator[None]:
    """Within this, each of the model's blocks fetches its weights once its inputs are there."""
    with ExitStack() as stack:
        for block in streamed_blocks(model):
            call = partial(_call, block.call, in_files(block.weights))
            stack.enter_context(swapped(block, "call", call))
        yield


def streamed_blocks(model: keras.Model) -> list[keras.Layer]:
    structures = filter(None, map(declared_structure, all_layers(model)))
    blocks = (block for structure in structures for block in structure.blocks)
    return [
        one.layer for one in blocks if isinstance(one, LayerBlock) and in_files(one.layer.weights)
    ]


def freed_bytes(model: keras.Model) -> int:
    """What streaming saves: all that is in files, less the most that is held of it at once."""
    blocks = [in_files(block.weights) for block in streamed_blocks(model)]
    if not blocks:
        return 0
    matrix = max(size_in_bytes([weight]) for block in blocks for weight in block)
    table = max(math.prod(weight.shape) for weight in in_files(model.variables))
    # One block or part of the head is in use, and on a GPU the next arrives, a matrix at a time.
    held = max(2 * max(map(size_in_bytes, blocks)) + matrix, 3 * 4 * min(table, HEAD_PART_VALUES))
    return max(size_in_bytes(in_files(model.variables)) - held, 0)


def _call(call: Callable, weights: list[keras.Variable], inputs: Any, **options: Any) -> Any:
    sources = list(filter(None, map(source_of, weights)))
    with lent(weights, fetch(sources, after=tf.nest.flatten(inputs)[0])):
        return call(inputs, **options)

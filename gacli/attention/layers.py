"""Finds a model's attention, and makes it run in blocks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras.layers import MultiHeadAttention

from gacli.attention.blocks import Dropout, attend_in_blocks
from gacli.attention.pattern import Pattern
from gacli.compat.attention import computing_attention, is_plain_self_attention
from gacli.compat.functional import graph_of, nodes_of
from gacli.compat.layers import all_layers
from gacli.compat.variables import swapped

Draws: TypeAlias = Callable[[keras.layers.Dropout, list[Any]], Dropout | None]
"""Gives what a layer would draw for weights of this shape, if it can be had a part at a time."""


def block_size() -> int:
    """The most tokens in a block. A CPU's blocks fit its cache, and a GPU's keep it busy."""
    return 1024 if tf.config.get_visible_devices("GPU") else 256


def keeping_all(layer: keras.layers.Dropout, shape: list[Any]) -> Dropout:
    """The draws for a training pass that is run only for the shapes of its outputs."""
    return lambda rows, indices: tf.ones([rows, *map(tf.size, indices)])


@contextmanager
def in_blocks(
    model: keras.Layer,
    size: int | None = None,
    *,
    longest: int | None = None,
    draws: Draws = lambda layer, shape: None,
) -> Iterator[None]:
    """Within it, the model's self-attention takes blocks of `size` tokens at a time.

    Texts that are known to fit in one block keep the stock form, which is faster for them.
    `longest` is the most tokens that they will have, whatever a traced graph's shapes say.
    """
    in_use = _InBlocks(size or block_size(), longest, draws)
    with ExitStack() as stack:
        for layer in all_layers(model):
            if pattern := Pattern.of(layer):
                call = partial(in_use.call_model, layer, pattern, layer.call)
                stack.enter_context(swapped(layer, "call", call))
            elif type(layer) is MultiHeadAttention:
                call = partial(in_use.call_layer, layer, layer.call)
                stack.enter_context(swapped(layer, "call", call))
        yield


def in_checkpoint_order(model: keras.Model) -> list[keras.Variable]:
    """The model's variables as a checkpoint numbers them.

    An encoder's attention has its dropout's seed before the weights of the values there.
    """
    variables = model.variables
    graphs = filter(None, map(graph_of, all_layers(model)))
    for node in (node for graph in graphs for node in nodes_of(graph)):
        if Pattern.of(node.operation) and node.operation.variables:
            source = node.parent_nodes[-1].operation  # The values come last, by their name.
            if type(source) is keras.layers.EinsumDense:
                ids = list(map(id, variables))
                seed = variables.pop(ids.index(id(node.operation.variables[0])))
                variables.insert(ids.index(id(source.variables[0])), seed)
    return variables


@dataclass(frozen=True)
class _InBlocks:
    size: int
    longest: int | None
    draws: Draws

    def call_model(
        self,
        model: keras.Model,
        pattern: Pattern,
        stock: Callable,
        inputs: dict[str, tf.Tensor],
        training: bool | None = None,
        mask: Any = None,
    ) -> tf.Tensor:
        """The call of a model that `attend` made."""
        if attend := self._attention(model, inputs["query"].shape[2:4], inputs["key"], training):
            return attend(**inputs, pattern=pattern)
        return stock(inputs, training=training)

    def call_layer(
        self, layer: MultiHeadAttention, stock: Callable, *arguments: Any, **options: Any
    ) -> Any:
        """The call of Keras's own layer, which keeps its projections."""
        if not is_plain_self_attention(layer, arguments, options):
            return stock(*arguments, **options)
        inputs, training = (*arguments, options.get("query"))[0], options.get("training")
        if not (attend := self._attention(layer, (layer.num_heads, 1), inputs, training)):
            return stock(*arguments, **options)
        pattern = Pattern(causal=bool(options.pop("use_causal_mask", False)))

        def compute(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
            scaled = tf.expand_dims(query * layer.key_dim**-0.5, 3)
            return tf.squeeze(attend(scaled, key, value, pattern), 3)

        with computing_attention(layer, compute):
            return stock(*arguments, **options)

    def _attention(
        self, owner: keras.Layer, heads: Any, by_token: tf.Tensor, training: bool | None
    ) -> Callable[..., tf.Tensor] | None:
        """`attend_in_blocks` with the owner's dropout, or None where the stock form has to run."""
        longest = self.longest or by_token.shape[1]
        if (longest and longest <= self.size) or by_token.dtype == tf.float64:
            return None
        dropout = None
        layers = (one for one in all_layers(owner) if isinstance(one, keras.layers.Dropout))
        if training and (layer := next((one for one in layers if one.rate), None)):
            rows, length = keras.ops.shape(by_token)[:2]
            if not (dropout := self.draws(layer, [rows, heads[0], length, heads[1], length])):
                return None
        return partial(attend_in_blocks, most_tokens=self.size, dropout=dropout)

"""Runs a decoder on many growing texts at once, with a key-value cache that is updated in place."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gacli.compat.function_names import portable
from gacli.models.pretrained.decoder import Block, Decoder
from gacli.models.pretrained.family import Symbol
from gacli.models.pretrained.layers import Layers
from gacli.stored import in_files, raising_read_errors, read_ahead
from gacli.structure import layer_settings

MOST_TEXTS = 64
MOST_CACHE_BYTES = 2**30
"""Further texts wait once the cache is this large. One text alone may pass it."""
CHUNK_TOKENS = 512
"""The most tokens that go through a block at once, which keeps attention's memory linear."""
GROWTH_TOKENS = 32
"""The cache is copied only when the longest text passes a multiple of this."""


class Chunk(NamedTuple):
    """Tokens that go through a block together, and the consecutive rows of the cache they fill."""

    tokens: Any
    """It has a row for each row of the cache, or one row that all of them start with."""
    positions: Any
    rows: Any
    is_long: Any = None
    """A column that says which texts are past the family's `short_text_limit`."""


class CachedDecoder:
    """Gives each text's next logits, and runs the model only on tokens that it has not seen.

    The texts fill the first rows of the cache, so a block reads them as a slice, which copies
    nothing. Each block runs on all chunks before the next, so its weights are needed only once.
    """

    def __init__(self, family: Decoder, model: keras.Model) -> None:
        config = family.config
        self._family, self._limit = family, config.max_position_embeddings
        self._make = Layers(made=family.modules(model), drops=False)
        self._short_limit = family.short_text_limit or self._limit
        programs: dict[Hashable, Callable] = {}
        self._blocks = [self._block(index, programs) for index in range(config.num_hidden_layers)]
        self._cache = [variable for block in self._blocks for variable in block.cache]
        groups = [block.weights for block in self._blocks]
        # Reading a variable takes 0.1 ms, so weights that are in memory are read only once.
        self._held = None if any(map(in_files, groups)) else list(read_ahead(groups))
        self._lengths: dict[Hashable, int] = {}
        """How many tokens of each text the cache holds, in the order of its rows."""
        self._rows = self._capacity = 0
        ids, vectors = tf.TensorSpec((None, None), tf.int32), (None, 1, config.hidden_size)
        self._embed = _traced(partial(family.embed, self._make), [ids, ids])
        self._logits = _traced(partial(family.logits, self._make), [tf.TensorSpec(vectors)])

    def has_room(self, texts: int, length: int) -> bool:
        """Whether to go on with this many texts at once, if they may grow to this length."""
        token = sum(one.shape[1] * one.shape[3] * one.dtype.size for one in self._cache)
        return texts <= MOST_TEXTS and texts * min(length, self._limit) * token <= MOST_CACHE_BYTES

    @raising_read_errors()
    def __call__(self, texts: Mapping[Hashable, Sequence[int]]) -> np.ndarray:
        """A row of logits for each text. A key's text may have grown by a token since last time.

        Of a text that is longer than the model reads, the last tokens count.
        """
        texts = {key: text[-self._limit :] for key, text in texts.items()}
        old = self._keep({key for key, text in texts.items() if self._grew(key, text)})
        new = sorted(texts.keys() - set(old), key=lambda key: -len(texts[key]))
        self._lengths = {key: len(texts[key]) for key in (*old, *new)}
        self._resize(kept=len(old))

        lengths, prompts = np.array([*self._lengths.values()]), [texts[key] for key in new]
        is_long = lengths > self._short_limit
        long = int(is_long[len(old) :].sum())  # These share no opening with the others.
        chunks = list(_prompt_chunks(prompts[:long], first_row=len(old)))
        chunks += _prompt_chunks(prompts[long:], first_row=len(old) + long)
        if old:
            last = [[texts[key][-1]] for key in old], [[len(texts[key]) - 1] for key in old]
            tokens, positions = np.array(last, np.int32)
            chunks.append(Chunk(tokens, positions, np.arange(len(old), dtype=np.int32)))
        chunks = [
            one._replace(is_long=is_long[one.rows[: len(one.tokens)], None]) for one in chunks
        ]
        tensors = tf.nest.map_structure(tf.constant, chunks)
        states = [self._embed(chunk.tokens, chunk.positions) for chunk in tensors]
        weights = self._held or read_ahead(block.weights for block in self._blocks)
        for block, values in zip(self._blocks, weights, strict=True):
            pairs = zip(states, tensors, strict=True)
            states = [block.program(x, chunk, values, block.cache) for x, chunk in pairs]

        ends: dict[int, np.ndarray] = {}
        for chunk, state in zip(chunks, map(np.asarray, states), strict=True):
            rows, columns = np.nonzero(chunk.positions == lengths[chunk.rows, None] - 1)
            ends |= {chunk.rows[i]: state[i, j] for i, j in zip(rows, columns, strict=True)}
        row_of = {key: row for row, key in enumerate(self._lengths)}
        last_states = tf.constant(np.array([[ends[row_of[key]]] for key in texts], np.float32))
        return self._logits(last_states).numpy()[:, 0]

    def _grew(self, key: Hashable, text: Sequence[int]) -> bool:
        """A text that has just become long needs all its keys anew."""
        return self._lengths.get(key) == len(text) - 1 != self._short_limit

    def _keep(self, kept: set[Hashable]) -> list[Hashable]:
        """Move the last rows into those of texts that have ended, and return each row's key."""
        keys = list(self._lengths)
        free = [row for row, key in enumerate(keys[: len(kept)]) if key not in kept]
        moved = [row for row in range(len(kept), len(keys)) if keys[row] in kept]
        for target, source in zip(free, moved, strict=True):
            keys[target] = keys[source]
        for variable in self._cache if moved else ():
            variable.scatter_update(tf.IndexedSlices(variable.sparse_read(moved), free))
        return keys[: len(kept)]

    def _resize(self, kept: int) -> None:
        rows = len(self._lengths)
        capacity = GROWTH_TOKENS * math.ceil(max(self._lengths.values()) / GROWTH_TOKENS)
        if rows <= self._rows and capacity == self._capacity:
            return
        for variable in self._cache:
            values = variable.read_value_no_copy()[:kept, :, :capacity]
            added = [rows - kept, 0, capacity - values.shape[2], 0]
            variable.assign(tf.pad(values, [(0, count) for count in added]))
        self._rows, self._capacity = rows, capacity

    def _block(self, index: int, programs: dict[Hashable, Callable]) -> "_CachedBlock":
        """Blocks that apply the same operations share one of the `programs`."""
        family, config, name = self._family, self._family.config, self._family.block_name(index)
        layers = [one for key, one in self._make.made.items() if key.startswith(f"{name}.")]
        weights = [weight for layer in layers for weight in layer.weights]
        dtype = next(one for one in layers if one in self._make.linear_layers).compute_dtype
        shape = (None, config.key_heads, None, config.head_size)
        empty = tf.zeros([size or 0 for size in shape], dtype)
        cache = [tf.Variable(empty, trainable=False, shape=shape) for _ in range(2)]

        design, shapes = family.design(index), [(one.shape, one.dtype) for one in weights]
        settings = family.window(index), family.rope(index), *map(layer_settings, layers), *shapes
        key = index if design is None else (design, settings)
        if key not in programs:
            ids = tf.TensorSpec((None, None), tf.int32)
            programs[key] = _traced(
                partial(self._run_block, index, weights),
                [
                    tf.TensorSpec((None, None, config.hidden_size)),
                    Chunk(
                        ids, ids, tf.TensorSpec([None], tf.int32), tf.TensorSpec((None, 1), tf.bool)
                    ),
                    [tf.TensorSpec(*one) for one in shapes],
                    cache,
                ],
            )
        return _CachedBlock(programs[key], weights, cache)

    def _run_block(
        self,
        index: int,
        weights: list[keras.Variable],
        x: tf.Tensor,
        chunk: Chunk,
        values: list[tf.Tensor],
        cache: list[tf.Variable],
    ) -> tf.Tensor:
        family = self._family
        # A family's code is written for symbols, whose operators mix types as tensors' do not.
        states, positions = keras.Input(x.shape[1:]), keras.Input((None,), dtype="int32")
        is_long = keras.Input((1,), dtype="bool")
        block = Block(
            index=index,
            name=family.block_name(index),
            rotation=family.rotation(family.rope(index), positions, is_long),
            cache=_CachedAttention(partial(_attend, family, index, chunk, cache)),
        )
        outputs = family.block(self._make, block, states)
        inputs = {states: x, positions: chunk.positions} if block.rotation else {states: x}
        inputs |= {is_long: chunk.is_long} if family.short_text_limit else {}
        with keras.StatelessScope(zip(weights, values, strict=True)):
            return keras.Function(list(inputs), outputs)(list(inputs.values()))


@dataclass(frozen=True)
class _CachedBlock:
    program: Callable
    weights: list[keras.Variable]
    cache: list[tf.Variable]
    """The keys and the values, of texts × key heads × tokens × head size."""


class _CachedAttention(keras.Operation):
    """Puts a function of tensors into the graph of a block's symbols."""

    def __init__(self, attend: Callable[..., tf.Tensor]) -> None:
        super().__init__()
        self._attend = attend

    def call(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        return self._attend(query, key, value)

    def compute_output_spec(self, query: Symbol, key: Symbol, value: Symbol) -> Symbol:
        return keras.KerasTensor((*query.shape[:2], math.prod(query.shape[2:])), value.dtype)


def _attend(
    family: Decoder,
    index: int,
    chunk: Chunk,
    cache: list[tf.Variable],
    query: tf.Tensor,
    *new: tf.Tensor,
) -> tf.Tensor:
    """Write the new keys and values into the cache, and attend to what it then holds."""
    texts, tokens = tf.unstack(tf.shape(chunk.positions))
    (heads, size), key_heads, first = query.shape[2:], cache[0].shape[1], chunk.rows[0]
    parts = chunk.rows[:, None, None], tf.range(key_heads), chunk.positions[..., None]
    shape = [tf.size(chunk.rows), tokens, key_heads]
    places = tf.stack([tf.broadcast_to(part, shape) for part in parts], axis=-1)
    for variable, added in zip(cache, new, strict=True):
        variable.scatter_nd_update(places, tf.broadcast_to(added, [*shape, size]))
    # A plain read copies a variable that has been updated in place.
    keys, values = (variable.read_value_no_copy()[first : first + texts] for variable in cache)

    grouped = tf.reshape(query * family.attention_scale(index), [texts, tokens, key_heads, -1])
    queries = tf.reshape(tf.transpose(grouped, [0, 2, 1, 3]), [texts, key_heads, -1, size])
    scores = tf.cast(tf.matmul(queries, keys, transpose_b=True), tf.float32)
    if cap := family.attention_cap(index):
        scores = cap * tf.tanh(scores / cap)
    positions = tf.repeat(chunk.positions, heads // key_heads, axis=1)
    behind = positions[:, None, :, None] - tf.range(tf.shape(keys)[2])
    is_seen = (behind >= 0) & (behind < (family.window(index) or tf.int32.max))
    weights = tf.nn.softmax(tf.where(is_seen, scores, -math.inf))
    attended = tf.matmul(tf.cast(weights, values.dtype), values)
    by_token = tf.transpose(tf.reshape(attended, [texts, key_heads, tokens, -1]), [0, 2, 1, 3])
    return tf.reshape(by_token, [texts, tokens, heads * size])


def _prompt_chunks(prompts: list[Sequence[int]], first_row: int) -> Iterator[Chunk]:
    """Cut prompts, longest first, into chunks. The tokens that open all of them come once."""
    rows = np.arange(first_row, first_row + len(prompts), dtype=np.int32)
    # Each keeps its last token, whose logits are wanted.
    columns = map(set, zip(*(prompt[:-1] for prompt in prompts), strict=False))
    shared = [one.pop() for one in itertools.takewhile(lambda one: len(one) == 1, columns)]
    shared = shared if len(prompts) > 1 else []
    yield from _chunks([shared], rows, start=0)
    done = 0
    while done < len(prompts):
        # A chunk takes the next prompts that it would pad by less than a quarter.
        tails = [prompt[len(shared) :] for prompt in prompts[done:]]
        width = len(tails[0])
        group = [one for one in tails if 4 * len(one) > 3 * width][: CHUNK_TOKENS // width or 1]
        yield from _chunks(group, rows[done : done + len(group)], start=len(shared))
        done += len(group)


def _chunks(texts: list[Sequence[int]], rows: np.ndarray, start: int) -> Iterator[Chunk]:
    """Padding lies past its text's end, where no token looks and later ones overwrite it."""
    tokens = np.array([*itertools.zip_longest(*texts, fillvalue=0)], np.int32)
    tokens = tokens.reshape(-1, len(texts)).T
    positions = np.indices(tokens.shape, np.int32)[1] + np.int32(start)
    for offset in range(0, tokens.shape[1], CHUNK_TOKENS):
        columns = slice(offset, offset + CHUNK_TOKENS)
        yield Chunk(tokens[:, columns], positions[:, columns], rows)


def _traced(function: Callable, arguments: list[Any]) -> Callable:
    traced = tf.function(lambda *given: function(*given), autograph=False)
    concrete = traced.get_concrete_function(*arguments)
    program = portable(concrete, with_onednn=True)

    def call(*given: Any) -> tf.Tensor:
        flat = (getattr(one, "handle", one) for one in tf.nest.flatten(given))
        return program.call_flat(*flat, *concrete.captured_inputs)[0]

    return call

"""Attention in blocks during a pass, with the dropout that the stock form would draw."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.patches import PassState
from gacli.accumulation.patches.random_draws import RandomDraws
from gacli.attention import in_blocks
from gacli.attention.blocks import Dropout


@dataclass(frozen=True)
class BlockedAttention:
    model: keras.Model
    random: RandomDraws
    size: int | None = None
    """The most tokens in a block. By default it suits the device."""

    def applied(self, state: PassState) -> AbstractContextManager[None]:
        trim = state.batch.trim
        longest = (trim.longest or trim.full_length) if trim else None
        return in_blocks(self.model, self.size, longest=longest, draws=self._draws)

    def _draws(self, layer: keras.layers.Dropout, shape: list[Any]) -> Dropout | None:
        if (stream := self.random.stream_of(layer.seed_generator, shape)) is None:
            return None

        def factors(rows: tf.Tensor, indices: Sequence[tf.Tensor]) -> tf.Tensor:
            kept = stream.chance([rows, *shape[1:]], 1 - layer.rate, indices)
            return tf.cast(kept, tf.float32) * (1 / (1 - layer.rate))

        return factors

"""Computes the log-probabilities of DPO's reference model, once."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from gacli.data.base import Data, Split
from gacli.data.splits import chunks
from gacli.strategies.context import DistributedContext
from gacli.tasks.rewards import Rewards


def fill_reference(
    rewards: Rewards,
    reference: keras.Model,
    data: Data,
    splits: Sequence[Split],
    dist: DistributedContext,
    trims: bool = False,
) -> None:
    """Fill the table's rows for `splits`. All workers must call it, and each takes a part.

    Pairs go through the model one at a time, so that no split changes even the rounding.
    """

    @tf.function(autograph=False)
    def score(pair: dict[str, tf.Tensor], length: tf.Tensor | None) -> tf.Tensor:
        if length is not None:
            pair = pair | {key: pair[key][..., :length] for key in ("tokens", "targets")}
        return rewards.log_probabilities(reference, data.to_model_input(pair))[0]

    own = []
    for split in splits:
        for indices in chunks(np.arange(dist.rank, split.size, dist.workers)):
            pairs, _, _ = split.fetch(tf.constant(indices, tf.int64))
            for index, row in enumerate(pairs["row"].numpy().tolist()):
                pair = {key: values[index : index + 1] for key, values in pairs.items()}
                length = None
                if trims and split.padding:
                    length = tf.constant(split.padding.lengths[indices[index]].max(), tf.int32)
                own.append((row, score(pair, length).numpy().tolist()))
    assert rewards.table is not None
    table = np.zeros(rewards.table.shape, np.float32)
    for part in dist.all_gather(own):
        for row, values in part:
            table[row] = values
    rewards.table.assign(table)

"""Decides whether a run may trim its texts' padding, and sort its examples to do so."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.batch_loss import SummedLoss
from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.probes import close, full_float32
from gacli.accumulation.probes.layers import rounding_of
from gacli.accumulation.trimming import Trimming
from gacli.compat.layers import all_layers
from gacli.compat.variables import as_single_device
from gacli.config.schema import Config
from gacli.data.base import Data
from gacli.errors import UserError
from gacli.models.instantiate import describe
from gacli.structure import declared_structure


class TrimmingChoice(NamedTuple):
    trimming: Trimming | None = None
    notice: str | None = None


def choose_trimming(
    config: Config,
    data: Data,
    forward: Forward,
    metrics: Sequence[keras.Metric],
    accelerator: str,
    mixes_examples: bool,
    ignores_padding: bool = False,
) -> TrimmingChoice:
    """With `mixes_examples`, the weights depend on which examples share a micro-batch.

    With `ignores_padding`, the model is known to, and is not probed.
    """
    padding = data.train.padding
    if config.trim_padding is False or (padding is None and config.trim_padding == "auto"):
        return TrimmingChoice()
    if padding is None:
        raise UserError(
            "trim_padding=true needs texts whose lengths gacli knows, as with dataset=text, chat, "
            "preferences or pairs. Remove it."
        )
    if padding.lengths.max(axis=1).min() >= padding.length:
        return TrimmingChoice()

    in_targets = padding.in_targets
    sorts = not (mixes_examples or forward.ghost_layers or config.examples_per_group > 1)
    sorts &= not config.noise_scale  # That estimate needs micro-batches that are random samples.
    longest = max(int(split.padding.lengths.max()) for split in data.splits if split.padding)
    trimming = Trimming(
        full_length=padding.length, in_targets=in_targets, sorts=sorts, longest=longest
    )
    structures = filter(None, map(declared_structure, all_layers(forward.model)))
    is_known = ignores_padding or any(structure.ignores_padding for structure in structures)
    reason = None
    if accelerator == "tpu":
        reason = "a TPU needs one shape for the whole step"
    elif config.dataset.augment.function:
        reason = "dataset.augment.function may change a text's length"
    elif in_targets and forward.losses.couples_examples:
        reason = "a loss over the whole batch needs every example's tokens in one shape"
    elif not is_known or config.task.loss or config.task.metrics:
        reason = _why_padding_matters(forward, metrics, data, trimming)
    if reason and config.trim_padding is True:
        raise UserError(f"trim_padding=true cannot be used: {reason}. Set trim_padding=auto.")
    if reason:
        return TrimmingChoice(notice=f"Texts stay padded to {padding.length:,} tokens: {reason}.")

    # An example's texts can run apart if nothing sees their outputs before the whole batch is in.
    is_summed = any(isinstance(loss, SummedLoss) for loss in forward.losses.objects)
    if sorts and forward.losses.couples_examples and not (is_summed or config.task.metrics):
        trimming = replace(trimming, texts=data.inputs_per_example or 1)
    return TrimmingChoice(trimming)


def _why_padding_matters(
    forward: Forward, metrics: Sequence[keras.Metric], data: Data, trimming: Trimming
) -> str | None:
    """Run two short examples padded and trimmed, as in training, and say what differs.

    The trace has an unknown length, as the step's will. No variable changes.
    """
    assert data.train.padding
    sizes = np.maximum(data.train.padding.lengths.max(axis=1), 1)
    short = np.argsort(sizes, kind="stable")[: np.count_nonzero(sizes < trimming.full_length)]
    indices = short[[0, len(short) // 4]]
    x, y, weight = data.train.fetch(tf.constant(indices, tf.int64))
    stored = (x, y) if weight is None else (x, y, weight)

    @tf.function(autograph=False, input_signature=[tf.TensorSpec([None], tf.int32)] * 2)
    def run(rows: tf.Tensor, length: tf.Tensor) -> dict[str, Any]:
        (x, y, *weight), trim = trimming.take(stored, rows, length[0])
        inputs, step = data.to_model_input(x), tf.zeros((), tf.int64)
        batch = MicroBatch(inputs, y, weight[0] if weight else None, step, rows, trim=trim)
        with keras.StatelessScope(_perturbed(forward.model), collect_losses=True):
            predictions, terms, statistics = forward(batch, training=True)
        states = []
        for metric in metrics:
            blank = [tf.zeros(variable.shape, variable.dtype) for variable in metric.variables]
            states.append(metric.stateless_update_state(blank, y, predictions, sample_weight=None))
        return {
            "the model's outputs change": (predictions, statistics),
            "the loss changes": [(term.total, term.count, term.sums) for term in terms],
            "a metric changes": states,
        }

    def agree(padded: np.ndarray, trimmed: np.ndarray) -> bool:
        if padded.shape != trimmed.shape and trimming.in_targets:
            is_real = np.arange(trimmed.shape[1]) < sizes[indices, None]
            padded, trimmed = padded[:, : trimmed.shape[1]][is_real], trimmed[is_real]
        return close(padded, trimmed, rounding_of(forward.model))

    try:
        with as_single_device(forward.variables), full_float32():
            padded, trimmed = (
                tf.nest.map_structure(np.asarray, run([0, 1], [length]))
                for length in (trimming.full_length, int(sizes[indices].max()))
            )
        for change in padded:
            if not all(
                map(agree, tf.nest.flatten(padded[change]), tf.nest.flatten(trimmed[change]))
            ):
                return f"{change} with the amount of padding"
    except Exception as error:  # The user's code, or a layer that is built for one length.
        return f"the model fails on shorter texts ({describe(error)[:160].rstrip('.')})"
    return None


def _perturbed(model: keras.Model) -> list[tuple[keras.Variable, tf.Tensor]]:
    """Draw other values for the weights, since zeros can hide the padding at first."""

    def moved(index: int, weight: keras.Variable) -> tf.Tensor:
        value = tf.convert_to_tensor(weight.value)
        spread = tf.math.reduce_std(value)
        noise = tf.random.stateless_normal(tf.shape(value), [index, 0], dtype=value.dtype)
        return value + noise * tf.where(spread > 0, spread / 2, 0.1)

    return [(weight, moved(index, weight)) for index, weight in enumerate(model.trainable_weights)]

"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), with partners from the global batch.

Targets are not blended. The loss is taken on both, each in its share, which for cross-entropy is
the same. So class weights, ignored labels and a user's own loss all work unchanged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gacli.accumulation.micro_batches import MicroBatch, Partner
from gacli.config.schema.augment import AugmentConfig
from gacli.data.base import Examples
from gacli.pipeline.augment.images import aligned, images_in, is_per_pixel, pixels_in


class Mix(NamedTuple):
    """How examples are mixed: a row for each, with a blend, a box or neither."""

    partner_positions: Any
    blends: Any
    """The partner's share in a mixup."""
    boxes: Any
    """Where CutMix pastes the partner: top, left, bottom and right, as shares of the sides."""


def draw_for_step(config: AugmentConfig, seed: int, step: int, examples: int) -> Mix:
    """Draw the mix of a whole global batch. Each example is the partner of exactly one other."""
    # RandomState's streams are frozen, so a run resumes alike after a NumPy upgrade.
    random = np.random.RandomState([seed, step])
    circle, partners = random.permutation(examples), np.empty(examples, np.int32)
    partners[circle] = np.roll(circle, 1)
    is_mixed = random.uniform(size=examples) < config.mix_probability
    cutmix_chance = bool(config.cutmix) / (bool(config.cutmix) + bool(config.mixup))
    is_cut = random.uniform(size=examples) < cutmix_chance
    alphas = np.where(is_cut, config.cutmix, config.mixup)
    shares = random.beta(alphas, alphas) * is_mixed
    # As in the paper, the centre is anywhere, and the image's edges may cut the box short.
    centres, reach = random.uniform(size=(examples, 2)), np.sqrt(shares * is_cut)[:, None] / 2
    boxes = np.hstack([centres - reach, centres + reach])
    return Mix(partners, np.float32(shares * ~is_cut), np.float32(boxes))


def draw(
    config: AugmentConfig,
    seed: int,
    examples_in: Callable[[int], int],
    steps: tf.Tensor,
    positions: tf.Tensor,
) -> Mix:
    """Return the rows of the mix for these steps and positions, in the input pipeline."""

    def rows(steps: np.ndarray, positions: np.ndarray) -> Mix:
        count = len(steps)
        mix = Mix(np.empty(count, "i4"), np.empty(count, "f4"), np.empty((count, 4), "f4"))
        for step in np.unique(steps).tolist():
            whole = draw_for_step(config, seed, step, examples_in(step))
            for column, values in zip(mix, whole, strict=True):
                column[steps == step] = values[positions[steps == step]]
        return mix

    types = [tf.int32, tf.float32, tf.float32]
    columns = tf.numpy_function(rows, [steps, positions], types, stateful=False)
    return Mix(*map(tf.ensure_shape, columns, [[None], [None], [None, 4]]))


def paired(own: Examples, partner: Examples, mix: Mix) -> Examples:
    """Pack examples with their partners. The mix goes with the targets, which are counted alone."""
    weights = None if own[2] is None else (own[2], partner[2])
    return (own[0], partner[0]), (own[1], partner[1], mix), weights


def unpaired(batch: MicroBatch) -> tuple[MicroBatch, MicroBatch, Mix]:
    *targets, mix = batch.y
    own, partner = (
        batch._replace(x=x, y=y, sample_weight=weight)
        for x, y, weight in zip(batch.x, targets, batch.sample_weight or [None] * 2, strict=True)
    )
    return own, partner._replace(positions=mix.partner_positions), mix


def keeps_two_targets(config: AugmentConfig, inputs: Any, targets: Any) -> bool:
    """Return whether a mixed example has two targets. CutMix pastes masks, which leaves one."""
    all_masks = all(is_per_pixel(part, inputs) for part in tf.nest.flatten(targets))
    return config.mixes and bool(config.mixup or not all_masks)


def mixed(config: AugmentConfig, own: MicroBatch, partner: MicroBatch, mix: Mix) -> MicroBatch:
    """Mix each example with its partner. `y` gets the target of the larger share, for metrics."""
    share = mix.blends
    if config.cutmix:
        pasted = tf.cast(pixels_in(mix.boxes, images_in(own.x)[0]), tf.float32)
        share += tf.reduce_mean(pasted, axis=list(range(1, pasted.shape.rank)))
    images = set(map(id, images_in(own.x))) if config.cutmix else set()

    def paste(ours: tf.Tensor, theirs: tf.Tensor) -> tf.Tensor:
        return tf.where(pixels_in(mix.boxes, ours), theirs, ours)

    def mix_inputs(ours: tf.Tensor, theirs: tf.Tensor) -> tf.Tensor:
        if id(ours) not in images:
            return ours + aligned(share, ours) * (theirs - ours)
        return paste(ours + aligned(mix.blends, ours) * (theirs - ours), theirs)

    def targets(larger: bool) -> Any:
        def choose(ours: tf.Tensor | None, theirs: tf.Tensor | None) -> tf.Tensor | None:
            if ours is None:
                return None
            takes_theirs = share > 0.5 if larger else share <= 0.5
            if config.cutmix and is_per_pixel(ours, own.x):
                ours, takes_theirs = paste(ours, theirs), takes_theirs & (mix.blends > 0)
            return tf.where(aligned(takes_theirs, ours), theirs, ours)

        return tf.nest.map_structure(
            choose, (own.y, own.sample_weight), (partner.y, partner.sample_weight)
        )

    y, weight = targets(larger=True)
    batch = own._replace(x=tf.nest.map_structure(mix_inputs, own.x, partner.x), y=y)
    if not keeps_two_targets(config, own.x, own.y):
        # A weight for a whole mask stays with the example that it was pasted into.
        return batch._replace(sample_weight=weight) if is_per_pixel(weight, own.x) else batch
    other_y, other_weight = targets(larger=False)
    lesser = Partner(other_y, other_weight, share=tf.minimum(share, 1 - share))
    return batch._replace(sample_weight=weight, partner=lesser)

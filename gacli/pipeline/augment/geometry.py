"""Flips, crops and rotation. Masks and weights for each pixel move with their images."""

import math
from collections.abc import Callable

import tensorflow as tf

from gacli.accumulation.layers.rng import ExampleRng
from gacli.accumulation.micro_batches import MicroBatch
from gacli.config.schema.augment import AugmentConfig
from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.pipeline.augment.images import aligned, map_images, map_per_pixel, random_box

MOST_CROP_RATIO = 4 / 3


def flipped_and_shifted(config: AugmentConfig, seed: int, batch: MicroBatch) -> MicroBatch:
    """Apply `flip` and `crop_padding`. They move whole pixels, so images may have any type."""
    if not (config.flip or config.crop_padding):
        return batch
    rows, padding = tf.size(batch.positions), config.crop_padding
    mirrored = ExampleRng(seed, "flip", batch.step, batch.positions).chance([rows, 1], 0.5)
    fractions = ExampleRng(seed, "crop", batch.step, batch.positions).uniform([rows, 2])
    offsets = tf.minimum(tf.cast(fractions * (2 * padding + 1), tf.int32), 2 * padding)

    def moved(pixels: tf.Tensor, filler: int) -> tf.Tensor:
        shape, dtype = pixels.shape, pixels.dtype
        lines, columns = (tf.tile(tf.range(size)[None], [rows, 1]) for size in shape[1:3])
        if config.flip:
            columns = tf.where(mirrored, shape[2] - 1 - columns, columns)
        if dtype.is_integer and dtype.size <= 2:  # A GPU cannot gather these. float32 holds them.
            pixels = tf.cast(pixels, tf.float32)
        if padding:
            border = [[0, 0], [padding] * 2, [padding] * 2] + [[0, 0]] * (shape.rank - 3)
            padded = tf.pad(pixels, border, constant_values=filler)
            pixels = tf.gather(padded, lines + offsets[:, :1], axis=1, batch_dims=1)
            columns += offsets[:, 1:]
        pixels = tf.gather(pixels, columns, axis=2, batch_dims=1)
        return tf.ensure_shape(tf.cast(pixels, dtype), shape)

    return _moving_all(moved, batch)


def warped(config: AugmentConfig, seed: int, batch: MicroBatch) -> MicroBatch:
    """Apply `resized_crop` and then `rotation`, as one resampling."""
    if not (config.crop_areas or config.rotation):
        return batch
    rows, most = tf.size(batch.positions), math.radians(config.rotation)
    draws = ExampleRng(seed, "resized crop", batch.step, batch.positions).uniform([rows, 4])
    boxes = random_box(draws, config.crop_areas or (1, 1), MOST_CROP_RATIO)
    angles = ExampleRng(seed, "rotation", batch.step, batch.positions).uniform([rows], -most, most)
    return _moving_all(lambda pixels, filler: resampled(pixels, boxes, angles, filler), batch)


def resampled(pixels: tf.Tensor, boxes: tf.Tensor, angles: tf.Tensor, filler: int) -> tf.Tensor:
    """Enlarge each box to the full size and turn it anticlockwise. Only floats are interpolated.

    It is written as gathers, since XLA lacks TensorFlow's projective transform.
    """
    height, width = pixels.shape[1:3]
    down = (tf.range(height, dtype=tf.float32) + (1 - height) / 2)[:, None]
    across = tf.range(width, dtype=tf.float32) + (1 - width) / 2
    cos, sin = tf.cos(angles)[:, None, None], tf.sin(angles)[:, None, None]
    top, left, bottom, right = tf.split(tf.reshape(boxes, [-1, 4, 1]), 4, axis=1)
    # Where each pixel's centre comes from. The first pixel of the source spans 0 to 1.
    line = (top + bottom) * (height / 2) + (bottom - top) * (cos * down + sin * across)
    column = (left + right) * (width / 2) + (right - left) * (cos * across - sin * down)
    flat = tf.reshape(tf.cast(pixels, tf.float32), [-1, height * width, *pixels.shape[3:]])

    def at(line: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
        line = tf.cast(tf.clip_by_value(line, 0, height - 1), tf.int64)
        column = tf.cast(tf.clip_by_value(column, 0, width - 1), tf.int64)
        return tf.gather(flat, line * width + column, axis=1, batch_dims=1)

    def blend(first: tf.Tensor, second: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        return first + (second - first) * aligned(share, first)

    if pixels.dtype.is_floating:
        above, before = tf.floor(line - 0.5), tf.floor(column - 0.5)
        upper, lower = (
            blend(at(one, before), at(one, before + 1), column - 0.5 - before)
            for one in (above, above + 1)
        )
        values = blend(upper, lower, line - 0.5 - above)
    else:
        values = at(line, column)
    inside = (line >= 0) & (line <= height) & (column >= 0) & (column <= width)
    values = tf.where(aligned(inside, values), values, float(filler))
    return tf.ensure_shape(tf.cast(values, pixels.dtype), pixels.shape)


def _moving_all(move: Callable[[tf.Tensor, int], tf.Tensor], batch: MicroBatch) -> MicroBatch:
    """Move images, masks and weights alike. `move` takes pixels, and a value for the outside."""
    return batch._replace(
        x=map_images(lambda images: move(images, 0), batch.x),
        y=map_per_pixel(lambda masks: move(masks, IGNORED_LABEL), batch.y, batch.x),
        sample_weight=map_per_pixel(lambda weights: move(weights, 0), batch.sample_weight, batch.x),
    )

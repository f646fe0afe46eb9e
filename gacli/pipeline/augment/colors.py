"""Colour jitter and erasing, which leave the targets as they are."""

import math

import tensorflow as tf

from gacli.accumulation.layers.rng import ExampleRng
from gacli.accumulation.micro_batches import MicroBatch
from gacli.config.schema.augment import AugmentConfig
from gacli.pipeline.augment.images import aligned, map_images, pixels_in, random_box

LUMA = (0.299, 0.587, 0.114)
# torchvision's defaults.
ERASED_AREAS, MOST_ERASED_RATIO = (0.02, 0.33), 3.3


def recolored(config: AugmentConfig, seed: int, batch: MicroBatch, white: int | None) -> MicroBatch:
    """Jitter and erase each image. If `white` is known, the values stay between 0 and it."""

    def uniform(stream: str, count: int, low: float = 0.0, high: float = 1.0) -> tf.Tensor:
        draws = ExampleRng(seed, stream, batch.step, batch.positions)
        return draws.uniform([tf.size(batch.positions), count], low, high)

    def recolor(images: tf.Tensor) -> tf.Tensor:
        if strength := config.color_jitter:
            images = jittered(images, uniform("color jitter", 3, 1 - strength, 1 + strength))
        if config.hue:
            images = hue_shifted(images, uniform("hue", 1, -config.hue, config.hue))
        if white and (config.color_jitter or config.hue):
            images = tf.clip_by_value(images, 0, white)
        if config.erasing:
            boxes = random_box(uniform("erased box", 4), ERASED_AREAS, MOST_ERASED_RATIO)
            chosen = aligned(uniform("erasing", 1) < config.erasing, images)
            images = tf.where(chosen & pixels_in(boxes, images), 0.0, images)
        return images

    return batch._replace(x=map_images(recolor, batch.x))


def jittered(images: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Scale each image's brightness, contrast and saturation by its row of three factors."""
    brightness, contrast, saturation = (aligned(factors[:, index], images) for index in range(3))
    grey = images
    if images.shape[3:] == [3]:
        grey = tf.reduce_sum(images * LUMA, axis=-1, keepdims=True)
    mean = tf.reduce_mean(grey, axis=list(range(1, images.shape.rank)), keepdims=True)
    return brightness * (mean + contrast * (grey - mean + saturation * (images - grey)))


def hue_shifted(images: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    """Rotate the colours about the axis of greys. A third of a turn makes red green."""
    angles = aligned(2 * math.pi * turns, images)
    red, green, blue = tf.unstack(images, 3, axis=-1)
    sideways = tf.stack([blue - green, red - blue, green - red], axis=-1) / math.sqrt(3)
    grey = tf.reduce_mean(images, axis=-1, keepdims=True)
    return grey + tf.cos(angles) * (images - grey) + tf.sin(angles) * sideways

"""A picture of a few examples for the report: each image, its mask, and the model's prediction."""

import colorsys

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from gacli.data.base import Data
from gacli.data.masks.scheme import COLOUR, Scheme, to_colours
from gacli.models.spec import Problem
from gacli.runs.overlays import Overlays
from gacli.tasks.head import Head

EXAMPLES = 6
TILE_PIXELS = 160
GAP_PIXELS = 2
OPACITY = 0.6
IGNORED_COLOUR = (128, 128, 128)


def draw_overlays(head: Head, problem: Problem, model: keras.Model, data: Data) -> Overlays | None:
    """Draw a few examples with their masks and predictions, if the inputs are flat images."""
    split, classes = data.validation or data.train, problem.classes or 0
    indices = np.unique(np.linspace(0, split.size - 1, EXAMPLES).astype(np.int64))
    colours = np.vstack([_class_colours(Scheme.of(data.info), classes), IGNORED_COLOUR])
    columns, shown = [], set()
    for index in indices:
        x, truth, _ = split.fetch(tf.constant([index]))
        if tf.nest.is_nested(x) or truth.shape.rank != 3:
            return None
        logits = head.logits(model(data.to_model_input(x), training=False))[0, ..., :classes]
        masks = [truth[0].numpy().clip(-1, classes), logits.numpy().argmax(axis=-1)]
        image = as_picture(x[0].numpy())
        tinted = [(1 - OPACITY) * image + OPACITY * colours[mask] for mask in masks]
        columns.append(np.vstack([_tile(pixels) for pixels in (image, *tinted)]))
        shown.update(np.unique(masks).tolist())
    names = [*problem.names_of(classes), "ignored"]
    legend = {
        names[index]: "#" + bytes(colours[index].tolist()).hex()
        for index in sorted(shown, key=lambda index: index % len(names))
    }
    grid = np.hstack(columns)[:-GAP_PIXELS, :-GAP_PIXELS]
    return Overlays.of(grid, legend, "validation" if data.validation else "training")


def _class_colours(scheme: Scheme, classes: int) -> np.ndarray:
    """Return the masks' own colours if they have any, else black and then distant hues."""
    own = scheme.palette or scheme.values
    if len(own) == classes and max(own) >= COLOUR:
        return to_colours(np.array(own))
    hues = [
        colorsys.hsv_to_rgb(index * 0.618 % 1, 0.9, 1 - index // 5 % 2 * 0.4)
        for index in range(classes - 1)
    ]
    return (np.array([(0, 0, 0), *hues]) * 255).astype(np.uint8)


def as_picture(x: np.ndarray) -> np.ndarray:
    """Return three channels in [0, 255]. Any type but bytes is stretched to that range."""
    pixels = np.atleast_3d(x).astype(np.float32)
    pixels = pixels if pixels.shape[-1] == 3 else pixels[..., [0, 0, 0]]
    return pixels if x.dtype == np.uint8 else (pixels - pixels.min()) * 255 / (np.ptp(pixels) or 1)


def _tile(pixels: np.ndarray) -> np.ndarray:
    """Scale an image to the tile's size, with a white gap below and on the right."""
    image, scale = Image.fromarray(pixels.astype(np.uint8)), TILE_PIXELS / max(pixels.shape[:2])
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)
    gaps = [(0, GAP_PIXELS), (0, GAP_PIXELS), (0, 0)]
    return np.pad(np.asarray(image), gaps, constant_values=255)

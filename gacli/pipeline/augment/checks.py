"""Refuses augmentation that does not suit the data or the loss."""

import keras
import tensorflow as tf

from gacli.accumulation.batch_loss import in_dtype_of
from gacli.accumulation.forward import Forward
from gacli.accumulation.objective import has_own_call
from gacli.compat.compiled import loss_calls
from gacli.compat.layers import call_model
from gacli.compat.variables import as_single_device
from gacli.config.schema.augment import AugmentConfig
from gacli.data.base import Data
from gacli.errors import UserError
from gacli.pipeline.augment.images import images_in, is_per_pixel

MOVES = "flip crop_padding resized_crop rotation"


def check_augmentable(config: AugmentConfig, data_spec: tuple) -> None:
    x, y, *weight = data_spec
    images = images_in(x)
    masks = [part for part in tf.nest.flatten(y) if is_per_pixel(part, x)]

    def refuse(keys: str, reason: str) -> None:
        if used := config.in_use(keys):
            raise UserError(f"{used[0]} {reason} Leave it off, or use dataset.augment.function.")

    if not images:
        refuse(
            f"{MOVES} color_jitter hue erasing cutmix",
            "needs images, of shape (height, width) or (height, width, channels), and these "
            "inputs are not.",
        )
    for inputs, keys in (
        (images, "color_jitter hue erasing"),
        (tf.nest.flatten(x), "mixup cutmix"),
    ):
        if any(part.dtype not in (tf.uint8, tf.float32) for part in inputs):
            refuse(keys, "needs bytes or floats, and these inputs hold tokens or other integers.")
    if any(image.shape[3:] != [3] for image in images):
        refuse("hue", "needs images with three channels, and these have another number.")
    if any(not mask.dtype.is_integer for mask in masks):
        refuse(
            "crop_padding rotation",
            "moves masks of classes with their images, but these targets are numbers for each "
            "pixel, which have no value for padding.",
        )
    if masks and any(part.shape.rank == 2 for part in weight):
        refuse(f"{MOVES} cutmix", "cannot move weights for each line of an image.")


def check_mixable(config: AugmentConfig, forward: Forward, data: Data) -> None:
    """Refuse a loss that cannot weigh an example's two targets row by row."""
    if forward.losses.couples_examples or not _scores_each_row(forward, data):
        raise UserError(
            f"{config.in_use('mixup cutmix')[0]} gives each example two targets, so it needs a "
            "loss with a value for each example, and this one has one for the batch. Leave it "
            "off, or change task.loss. For masks, dataset.augment.cutmix alone suits any loss."
        )


def _scores_each_row(forward: Forward, data: Data) -> bool:
    x, y, _ = data.train.fetch(tf.zeros(1, tf.int64))
    with as_single_device(forward.variables), keras.StatelessScope():
        predictions = call_model(forward.model, data.to_model_input(x), training=False)
        return all(
            not has_own_call(call.loss)
            and call.loss.call(*in_dtype_of(call.loss, (call.targets, call.predictions))).shape.rank
            for call in loss_calls(forward.compiled, y, predictions, None)
        )

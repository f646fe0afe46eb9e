"""`gacli preview`: training examples as text and as a picture, read without building the model."""

from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gacli.assembly.build import allow_imports, load_data, summary
from gacli.config.schema import Config
from gacli.config.schema.section import Target
from gacli.config.schema.tasks import IGNORED_LABEL
from gacli.data.arrays import ArrayCodec
from gacli.data.codec import Codec, codec_for
from gacli.data.targets import NextTokens, TargetCodec
from gacli.data.text import TextCodec
from gacli.inference.preview_picture import draw_examples
from gacli.messages import counted
from gacli.models.build import own_tokenizer
from gacli.runs.events import Notice
from gacli.tasks import make_task

# A heading, and pieces of text with whether each is trained on. Plain types, since the process
# that prints them does not import TensorFlow.
Shown = tuple[str, list[tuple[str, bool]]]


def preview(
    config: Config, count: int, pictured: int
) -> tuple[list[Notice], list[Shown], bytes | None]:
    """What a run would say of the data, its first examples in their stored order, and a PNG."""
    tf.config.set_visible_devices([], "GPU")  # A run may be using their memory.
    allow_imports(config)
    data, task = load_data(config), make_task(config.task)
    codec: Codec = ArrayCodec(data.info)
    if not isinstance(config.dataset, Target):
        codec = codec_for(data.info, own_tokenizer(config.model, task.embeds))

    shown = []
    for index in range(min(count, data.train.size)):
        inputs, targets, weights = data.train.fetch(tf.constant([index], tf.int64))
        inputs, targets = tf.nest.map_structure(
            lambda batch: batch[0].numpy(), (data.to_model_input(inputs), targets)
        )
        heading = f"Example {index + 1} of {data.train.size:,}"
        if weights is not None:
            heading += f", weight {np.array2string(weights[0].numpy(), threshold=8)}"
        if not data.inputs_per_example:
            shown.append(_show(heading, inputs, targets, codec, task.targets))
        for place in range(data.inputs_per_example or 0):
            name = f"{heading}, {task.targets.input_name(place)}"
            shown.append(_show(name, inputs[place], targets[place], codec, task.targets))
    notices = [Notice(text) for text in (summary(config, data), *data.notices)]
    notices += [Notice(text, warning=True) for text in data.warnings]
    caption = partial(task.targets.preview, info=data.info)
    return notices, shown, draw_examples(config, data, pictured, caption)


def _show(heading: str, inputs: Any, targets: Any, codec: Codec, reader: TargetCodec) -> Shown:
    if isinstance(codec, TextCodec) and isinstance(reader, NextTokens):
        trained = int(np.sum(targets != IGNORED_LABEL))
        return f"{heading}: {counted(trained, 'trained token')}", codec.preview_trained(
            inputs, targets
        )
    text = f"input:  {codec.preview(inputs)}\ntarget: {reader.preview(targets, codec.info)}"
    return heading, [(text, False)]

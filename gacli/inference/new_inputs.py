"""Runs a trained model on new inputs, in the sorted and trimmed batches that training has."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.patches import PassState
from gacli.accumulation.patches.fast_layers import fast_layers
from gacli.accumulation.patches.random_draws import RandomDraws
from gacli.accumulation.trimming import Trimming
from gacli.compat.layers import call_model
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.data.base import Examples, NewInputs, Padding, Split, bytes_to_floats
from gacli.data.splits import chunks, from_reader
from gacli.layout.inference import batches_like_run, inference_splitter
from gacli.layout.traced import early_patches
from gacli.models.pretrained.family import NativeFamily
from gacli.scoring.evaluator import rows_by_batch
from gacli.stored import in_files, keeping_read_errors, raising_read_errors, size_in_bytes
from gacli.strategies.context import DistributedContext
from gacli.tasks.base import TrainedModel

# A batch is read, sorted and written at once. The micro-batches decide the model's memory.
BATCH_BYTES, MOST_IN_BATCH = 16 * 2**20, 16_384
# Fewer texts, so that progress shows. They are still enough to sort.
MOST_TEXTS = 1024


def forward_of(config: Config, trained: TrainedModel) -> Callable[[MicroBatch], Any]:
    """The model's pass over stored inputs, with the layers in their fast forms."""
    model, to_floats = trained.model, bytes_to_floats(trained.info.pixel_range)
    accelerator = DistributedContext.alone().accelerator
    patches = fast_layers(model, accelerator) if config.fast_layers else []
    patches += early_patches(config, model, RandomDraws(model, config.seed))

    def forward(batch: MicroBatch) -> Any:
        with PassState(batch=batch, training=False, patches=patches).patched():
            return call_model(model, to_floats(batch.x), False)

    return forward


def run_on(
    config: Config,
    trained: TrainedModel,
    result: Mapping[str, Any],
    forward: Callable[[MicroBatch], Any],
    inputs: NewInputs,
    decode: Callable[[Any], Any],
) -> Iterator[Any]:
    """Yield what `decode` makes of the outputs, batch after batch. `result` is the run's."""
    if not inputs.names:
        return
    info, model, dist = trained.info, trained.model, DistributedContext.alone()
    is_text = info.pad_id is not None and not tf.nest.is_nested(trained.example)
    trims = result.get("trim_padding") or isinstance(trained.family, NativeFamily)
    padding = trimming = None
    if is_text and trims and config.trim_padding is not False:
        inputs, padding = _tokenized(inputs, info.pad_id or 0, info.input_shape[-1])
        longest = int(padding.lengths.max())
        trimming = Trimming(
            full_length=padding.length, in_targets=False, sorts=True, longest=longest
        )

    def rows(batch: MicroBatch) -> Any:
        outputs = forward(batch)
        if padding and len(trained.outputs.shape) > 1:  # Micro-batches differ in length.
            outputs = tf.pad(outputs, [(0, 0), (0, padding.length - tf.shape(outputs)[1]), (0, 0)])
            outputs.set_shape([None, *trained.outputs.shape])
        return decode(outputs)

    plan = _plan(config, trained, result, padding)
    split = replace(_as_split(inputs), padding=padding)
    splitter = inference_splitter(config, model, plan, trimming, dist.accelerator)
    with raising_read_errors():
        yield from rows_by_batch(split, rows, model.variables, splitter, plan, dist)


def _plan(
    config: Config, trained: TrainedModel, result: Mapping[str, Any], padding: Padding | None
) -> BatchPlan:
    """Micro-batches are as large as those that the run could train on."""
    outputs = trained.outputs.named.values() or [trained.outputs]
    size = size_in_bytes(tf.nest.flatten(trained.example))
    size += tf.float32.size * sum(math.prod(one.shape) for one in outputs)
    most = MOST_TEXTS if trained.info.vocabulary_size else MOST_IN_BATCH
    micro, batch = trained.micro_batch_size, min(BATCH_BYTES // size, most)
    if in_files(trained.model.variables):  # A whole batch's activations wait between blocks.
        batch = config.global_batch_size or micro
    tokens = (result.get("micro_batch_tokens") or micro * padding.length) if padding else None
    return batches_like_run(max(batch, micro), micro, tokens, padding)


def _as_split(inputs: NewInputs) -> Split:
    @keeping_read_errors()
    def read(indices: np.ndarray) -> Examples:
        x = tf.nest.map_structure(np.asarray, inputs.read(indices))
        return x, np.zeros(len(indices), np.int32), None

    indices = np.arange(len(inputs.names))
    return from_reader(read, indices, "", cache=False, threads=os.cpu_count() or 1)


def _tokenized(inputs: NewInputs, pad_id: int, length: int) -> tuple[NewInputs, Padding]:
    """Tokenize each text once, for its length, and keep it without its padding."""
    texts: list[np.ndarray] = []
    for indices in chunks(np.arange(len(inputs.names))):
        rows = inputs.read(indices)
        # A pair's segment ids lie under its tokens.
        is_real = rows.reshape(len(rows), -1, length)[:, 0] != pad_id
        ends = np.where(is_real, np.arange(1, length + 1), 1).max(axis=1)
        texts += [row[..., :end].copy() for row, end in zip(rows, ends, strict=True)]

    def read(indices: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(indices), *texts[0].shape[:-1], length), texts[0].dtype)
        rows.reshape(len(rows), -1, length)[:, 0] = pad_id
        for row, text in zip(rows, (texts[index] for index in indices), strict=True):
            row[..., : text.shape[-1]] = text
        return rows

    lengths = np.array([[text.shape[-1]] for text in texts])
    return inputs._replace(read=read), Padding(length=length, lengths=lengths)

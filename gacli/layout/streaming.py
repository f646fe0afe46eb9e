"""Decides whether a frozen base stays in its files, and where values then wait between blocks."""

import keras
import tensorflow as tf

from gacli.accumulation.stages.store import default_folder
from gacli.accumulation.streaming import streamed_blocks
from gacli.cluster.host import host_memory
from gacli.compat import cuda
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.layout.memory import PLANNED_SHARE, MemoryPlanner
from gacli.layout.stages import IN_WORDS, Place, StagePlan, room_off_device
from gacli.messages import readable_size
from gacli.stored import hold, in_files, size_in_bytes

# Beside each block's input: the last block's output, the final norm's, and their gradients.
_MORE_STATES = 6
# A trained weight's gradient, their sum and Adam's two moments.
_COPIES_OF_TRAINED = 4


def check_streaming(config: Config, model: keras.Model, accelerator: str) -> bool:
    """Whether the model can stream. If it cannot, refuse `stream_weights=true` with the cause."""
    cause = None
    if not config.lora.is_on:
        cause = "only a base under LoRA can stay in its files. Set lora.rank"
    elif not in_files(model.variables):
        cause = (
            "only the published safetensors of a language model that gacli builds itself can stay "
            "in their files. Set model=hub with such a preset, and model.pretrained=true"
        )
    elif config.recompute is False:
        cause = "a streamed block is always computed again. Remove recompute=false"
    elif accelerator == "tpu":
        cause = "a TPU's program cannot read files. Use a GPU"
    if cause and config.stream_weights is True:
        raise UserError(f"stream_weights=true: {cause}, or remove stream_weights.")
    return cause is None and config.stream_weights is not False


def weights_overflow(memory: MemoryPlanner) -> bool:
    """Whether the weights and their optimizer alone are too much for any worker. All must ask."""
    forward = memory.traced.forward
    needed = size_in_bytes(forward.variables) + _COPIES_OF_TRAINED * size_in_bytes(forward.weights)
    return any(memory.dist.all_gather(needed > PLANNED_SHARE * memory.available()))


def hold_or_stream(config: Config, model: keras.Model, beside: keras.Model | None = None) -> None:
    """For a model that only runs, on one device: load its base, unless it is to be streamed."""
    on_gpu = tf.config.get_visible_devices("GPU")
    available = config.memory_limit or (on_gpu and cuda.gpu_memory(0)) or host_memory() // 2
    needed = size_in_bytes([*model.variables, *(beside.variables if beside else ())])
    fits = needed <= PLANNED_SHARE * available
    if config.stream_weights is False or (config.stream_weights == "auto" and fits):
        hold(model.variables)


def plan_streaming(memory: MemoryPlanner, batches: BatchPlan, is_retry: bool) -> StagePlan:
    """Find room for each block's input, which waits for the backward pass for a whole share."""
    config, data = memory.config, memory.data
    blocks = streamed_blocks(memory.traced.forward.model)
    width = tf.nest.flatten(blocks[0].input)[0].shape[-1]
    padding = data.train.padding
    tokens = padding.lengths.shape[1] * padding.length if padding else data.info.input_shape[0]
    if padding and memory.trimming:
        tokens = padding.lengths.shape[1] * int(padding.lengths.max())
    examples = min(batches.share_size, data.train.size)
    size = examples * tokens * width * tf.float32.size * (len(blocks) + _MORE_STATES)

    place: Place = "disk"
    if config.activation_store != "auto":
        place = config.activation_store
    # The planner may have given all but its reserve to a micro-batch.
    elif size <= (1 - PLANNED_SHARE) * memory.available() and not is_retry:
        place = "device"
    elif memory.dist.accelerator != "cpu" and size <= room_off_device(memory, "host"):
        place = "host"
    if place != "device" and size > (room := room_off_device(memory, place)):
        raise UserError(
            f"With streamed weights, {readable_size(size)} of activations wait on each replica, "
            f"and there is room for {readable_size(int(room))} {IN_WORDS[place]}. Set "
            "activation_store=disk with a larger disk in activation_dir, or use more replicas."
        )
    folder = config.activation_dir or default_folder()
    return StagePlan(place=place, segments=(), size=size, cuts=len(blocks), folder=folder)


def streaming_remark(model: keras.Model, plan: StagePlan) -> str:
    size = readable_size(size_in_bytes(in_files(model.variables)))
    return (
        f"{size} of frozen weights stay in their files, and are read a block at a time "
        f"(stream_weights=true). Up to {readable_size(plan.size)} of activations wait {plan.where}."
    )

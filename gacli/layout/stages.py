"""Plans the stages of batch norm over the whole batch: where their values wait, and which do."""

import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import tensorflow as tf

from gacli.accumulation.stages.sizes import leanest_segments, measure_stages, peak_size
from gacli.accumulation.stages.store import Store, default_folder, make_store
from gacli.cluster.host import host_memory
from gacli.config.batch import BatchPlan
from gacli.errors import UserError
from gacli.layout.memory import PLANNED_SHARE, MemoryPlanner
from gacli.messages import counted, readable_size

Place = Literal["device", "host", "disk"]
IN_WORDS = {"device": "on the device", "host": "in host memory", "disk": "on disk"}


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    place: Place
    segments: tuple[int, ...]
    """The levels at which activations are kept for the backward pass; if none, every cut."""
    size: int
    """The most bytes that wait on a replica."""
    cuts: int
    folder: Path

    @cached_property
    def store(self) -> Store | None:
        return make_store(self.place, self.folder)

    @property
    def where(self) -> str:
        where = f"in {self.folder}" if self.place == "disk" else IN_WORDS[self.place]
        return f"{where} (activation_store={self.place})"

    def describe(self) -> str:
        kept = f", keeping {len(self.segments)} of the cuts" if self.segments else ""
        return (
            f"The pass has {counted(self.cuts, 'cut')}, and about {readable_size(self.size)} wait "
            f"{self.where}{kept}."
        )


def plan_stages(
    memory: MemoryPlanner, batches: BatchPlan, *, recompute: bool | None, is_retry: bool
) -> StagePlan:
    """Choose the fastest plan that fits, among those that the user's keys allow.

    `recompute` says whether to keep only some cuts, or is None to do so if needed. After a lack of
    memory, `is_retry` keeps `auto` off the device.
    """
    config, dist = memory.config, memory.dist
    traced = memory.traced
    one = tf.nest.map_structure(lambda x: tf.zeros([1, *x.shape[1:]], x.dtype), traced.spec[0])
    stored, largest_stage, cuts = measure_stages(traced.forward, traced.trace.cuttable_norms, one)
    examples = min(batches.share_size, memory.data.train.size)
    folder = config.activation_dir or default_folder()

    def room(place: Place) -> float:
        if place != "device":
            return room_off_device(memory, place)
        estimate = memory.estimate()
        # A stage's backward pass holds its activations, their gradients and temporaries.
        working = 3 * largest_stage * min(batches.micro_batch_size, examples)
        return PLANNED_SHARE * memory.available() - estimate.fixed - estimate.optimizer - working

    some = leanest_segments(stored)
    choices = [(), some] if recompute is None else [some if recompute else ()]
    # A CPU's device memory is the host's, and `memory_limit` is meant for both.
    in_memory: list[Place] = ["device"] if dist.accelerator == "cpu" else ["device", "host"]
    tiers: list[list[Place]] = [in_memory[is_retry:], ["disk"]]
    if config.activation_store != "auto":
        tiers = [[config.activation_store]]
    # Another forward pass costs more than a copy to the host, and less than one to disk.
    for places in tiers:
        for segments in choices:
            size = examples * peak_size(stored, segments)
            for place in places:
                if size <= room(place):
                    return StagePlan(
                        place=place, segments=segments, size=size, cuts=cuts, folder=folder
                    )
    remedy = "Set activation_store=auto"
    if place == "disk":
        remedy = f"Set activation_dir to a disk with more room than {folder}"
    raise UserError(
        f"Batch norm over the whole batch stores {readable_size(size)} on each replica, and there "
        f"is room for {readable_size(max(int(room(place)), 0))} {IN_WORDS[place]}. {remedy}, use "
        "more replicas, or choose another recipe with batch_norm.mode=ghost."
    )


def room_off_device(memory: MemoryPlanner, place: Place) -> float:
    """The bytes that one replica may store in host memory or on disk."""
    config = memory.config
    sharers = len(memory.dist.devices) * (config.strategy.workers or 1)
    if place == "host":
        return host_memory() / (2 * sharers)
    return PLANNED_SHARE * _free_space(config.activation_dir or default_folder()) / sharers


def _free_space(folder: Path) -> int:
    if not os.access(folder, os.W_OK) or not folder.is_dir():
        raise UserError(
            f"Activations cannot be stored in {folder}, which is no folder that this user may "
            "write to. Set activation_dir to one on a local disk."
        )
    return shutil.disk_usage(folder).free

"""Prepares a pretrained decoder's step, whose graph holds thousands of variables."""

from collections.abc import Callable

import keras

from gacli.accumulation.blocks.shared_trace import shared_blocks
from gacli.compat.control_flow import bodies_as_functions
from gacli.pipeline.heap import release_freed_memory
from gacli.strategies.context import DistributedContext


def warm_up(
    run_no_steps: Callable[[], object], model: keras.Model, dist: DistributedContext
) -> None:
    """On one CPU, trace and optimise the graph in half the time, and free what that took."""
    if dist.accelerator == "cpu" and dist.replicas == 1 and shared_blocks(model):
        with bodies_as_functions():
            run_no_steps()
        release_freed_memory()

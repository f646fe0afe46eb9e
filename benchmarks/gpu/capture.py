"""Builds a job's real step by the rules for a GPU, and replays it."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

import gacli.attention.layers
from benchmarks.gpu.cases import Case
from benchmarks.gpu.replay import Program, Replay, hollow, hollow_array
from gacli.accumulation.stages.store import HostStore
from gacli.assembly.build import assemble
from gacli.assembly.optimizer import resolve_learning_rate
from gacli.compat import onednn
from gacli.config.batch import plan_batches
from gacli.config.compose import compose
from gacli.layout.memory import MemoryPlanner
from gacli.layout.plan import plan_layout
from gacli.stored import Source, StoredArray
from gacli.strategies.context import DistributedContext
from gacli.training.build_step import build_step, compile_for_fit
from gacli.training.runner import StepRunner

COMMON = "max_steps=1 dataset.validation_fraction=0 memory_limit=80GB"


@dataclass(frozen=True)
class Capture:
    programs: list[Program]
    variables: int
    """The bytes of all that the step reads from variables or writes to them."""
    most_live: int
    """The most bytes of other tensors outside any program."""
    estimate: int | None
    """The planner's figure, for a job that is large enough for it to matter."""


def capture(case: Case, folder: Path) -> Capture:
    """Write the case's programs into `folder`. Its files must be in the working folder."""
    config = compose(f"{COMMON} {case.keys}".split())
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    dist = DistributedContext(strategy=strategy, accelerator="gpu", devices=("CPU:0",))
    keras.config.set_dtype_policy(config.precision)
    estimates: list[int] = []

    def planner(*arguments: Any) -> MemoryPlanner:
        """Ask when `accum_steps=auto` would, which is before the base is loaded."""
        made, streams = MemoryPlanner(*arguments), config.stream_weights is True
        if config.micro_batch_size and case.shape != "tiny":
            savings = streams or config.recompute is True, False, streams
            estimates.append(made.estimate().total(config.micro_batch_size, *savings))
        return made

    with as_on_a_gpu(case.is_hollow):
        with strategy.scope():
            assembly, batches = assemble(config), plan_batches(config, 1)
            config, _ = resolve_learning_rate(config, assembly)
            compiled = compile_for_fit(config, assembly, batches)
            with mock.patch("gacli.layout.plan.MemoryPlanner", planner):
                layout = plan_layout(config, assembly, compiled, batches, dist)
            step, pipeline, _ = build_step(config, assembly, layout, lambda text: None)
        assert layout.jit, layout.refused_by_xla

        runner = StepRunner(layout, step, pipeline, assembly.data.train, print)
        with mock.patch.object(runner, "_call_graph"):
            runner._compile(0, 1)
        arguments = next(pipeline.blocks()), tf.constant(0), tf.constant(1)
        function = runner._graph.get_concrete_function(*arguments)
        replay = Replay(folder, case.is_hollow)
        replay.run(function, arguments)
    stored = layout.stages.size if layout.stages and layout.stages.place == "device" else 0
    estimate = estimates[0] + stored if estimates else None
    programs = list(replay.programs.values())
    return Capture(programs, bytes_of_variables(function), replay.most_live, estimate)


def as_on_a_gpu(is_hollow: bool) -> ExitStack:
    """Take a GPU's size of attention's blocks and, if `is_hollow`, read and copy no tensor."""

    def read_source(source: Source, after: Any = None) -> tf.Tensor:
        if tf.executing_eagerly():
            return hollow(source.shape, tf.as_dtype(source.dtype))
        return stock_read(source, after)

    stack, stock_read, size = ExitStack(), Source.read, gacli.attention.layers.block_size
    with mock.patch.object(tf.config, "get_visible_devices", return_value=["GPU"]):
        patches = [(gacli.attention.layers, "block_size", mock.Mock(return_value=size()))]
    patches.append((onednn, "takes_products", mock.Mock(return_value=False)))
    if is_hollow:
        patches += [
            (StoredArray, "read", lambda array: hollow_array(array.shape, array.dtype)),
            (StoredArray, "digest", b""),
            (Source, "read", read_source),
            (HostStore, "put", lambda store, key, array: store._arrays.update({key: array})),
        ]
    for patch in patches:
        stack.enter_context(mock.patch.object(*patch))
    return stack


def bytes_of_variables(function: Any) -> int:
    handles = {id(one): one for one in function.captured_inputs if one.dtype == tf.resource}
    specs = (one._handle_data.shape_and_type[0] for one in handles.values())
    return sum(
        tf.TensorShape(one.shape).num_elements() * tf.as_dtype(one.dtype).size for one in specs
    )

"""Feeds the step with blocks of data, and runs several steps in one graph call."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from gacli.accumulation.step import Step
from gacli.accumulation.update import StepOutcome, StepReport
from gacli.assembly.variables import snapshot
from gacli.config.schema import Config
from gacli.pipeline.blocks import InputPipeline
from gacli.pipeline.heap import collecting_rarely
from gacli.strategies.context import DistributedContext
from gacli.training.compilation import (
    is_xla_refusal,
    refuse_if_xla_is_required,
)
from gacli.training.rehearsal import REHEARSAL_STEP
from gacli.training.warm_up import warm_up


class StepLoop:
    """`rehearsal` gives a block to try the step on first. `xla_obstacle` is why XLA is off."""

    def __init__(
        self,
        config: Config,
        dist: DistributedContext,
        step: Step,
        pipeline: InputPipeline,
        *,
        rehearsal: InputPipeline | None,
        xla_obstacle: str | None,
        notify: Callable[[str], None],
    ) -> None:
        self._config, self._dist, self._step, self._pipeline = config, dist, step, pipeline
        self._rehearsal, self._xla_obstacle, self._notify = rehearsal, xla_obstacle, notify
        self._graph: Callable | None = None
        self._blocks: Iterator[Any] | None = None
        self._block: Any = None
        self._next_in_block = 0

    def run(self, steps: range) -> tuple[list[StepReport], float]:
        """Run the next steps, or up to one that diverges. Also returns the wait for input."""
        if self._blocks is None:
            self._rehearse()
            self._blocks = self._pipeline.blocks(steps.start)
        reports: list[StepReport] = []
        input_seconds, per_block = 0.0, self._pipeline.steps_per_block
        while len(reports) < len(steps):
            start = self._next_in_block
            if start == 0:
                asked = time.monotonic()
                self._block = next(self._blocks)
                input_seconds += time.monotonic() - asked
            stop = min(start + len(steps) - len(reports), per_block)
            reports += self._call_graph(start, stop) if self._graph else self._compile(start, stop)
            self._next_in_block = stop % per_block
            if reports[-1].outcome == StepOutcome.DIVERGED:
                break
        return reports, input_seconds

    def close(self) -> None:
        """End the input pipeline's threads now, and not when the garbage collector runs."""
        self._blocks = iter(())

    def _rehearse(self) -> None:
        """Run the costliest micro-batch through the step's own graph, and undo its effects."""
        if self._rehearsal:
            state = [variable for metric in self._step.metrics for variable in metric.variables]
            restore = snapshot([*state, *self._step.trace.pass_state], self._dist.strategy)
            self._block = next(self._rehearsal.blocks(REHEARSAL_STEP))
            self._compile(0, 1)
            restore()

    @collecting_rarely()
    def _compile(self, start: int, stop: int) -> list[StepReport]:
        """Trace the graph and make the first call. If XLA refuses it, do so again without XLA."""
        # With nothing to all-reduce, XLA can compile whole steps, and the loop over them too.
        fused = self._step.splitter.pad and self._dist.replicas == 1
        self._graph = tf.function(self._loop_over_steps, jit_compile=fused or None, autograph=False)
        # Forward passes may have run by the time XLA refuses another replica's, or the update.
        state = [variable for metric in self._step.metrics for variable in metric.variables]
        restore = snapshot(
            state + self._step.forward.compiled.non_trainable_variables, self._dist.strategy
        )
        try:
            if not self._step.splitter.jit:
                warm_up(
                    partial(self._call_graph, start, start), self._step.forward.compiled, self._dist
                )
            reports = self._call_graph(start, stop)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not (self._step.splitter.jit and is_xla_refusal(error)):
                raise
            self._xla_obstacle = "this model"
            refuse_if_xla_is_required(self._config, self._xla_obstacle)
            self._step.splitter = replace(self._step.splitter, jit=False, pad=False)
            restore()
            return self._compile(start, stop)
        if self._xla_obstacle:
            self._notify(f"XLA cannot compile {self._xla_obstacle}, so the step runs without.")
        return reports

    def _call_graph(self, start: int, stop: int) -> list[StepReport]:
        assert self._graph
        done, rows = self._graph(self._block, tf.constant(start), tf.constant(stop))
        return [StepReport(*row) for row in rows.numpy()[start : int(done)].tolist()]

    def _loop_over_steps(
        self, blocks: Any, start: tf.Tensor, stop: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns where in the block it ended, and a row for each step's report."""
        strategy = self._dist.strategy

        def one_step(index: tf.Tensor, _: tf.Tensor, rows: tf.Tensor) -> tuple:
            reports = strategy.run(lambda block: self._step(block.share(index)), (blocks,))
            report = strategy.experimental_local_results(reports)[0]
            rows = tf.tensor_scatter_nd_update(rows, [[index]], [tf.stack(report)])
            return index + 1, report.outcome == float(StepOutcome.DIVERGED), rows

        with self._step.splitter.placed("CPU:0"):
            blank = tf.zeros([self._pipeline.steps_per_block, len(StepReport._fields)])
            done, _, rows = tf.while_loop(
                lambda index, diverged, _: (index < stop) & ~diverged,
                one_step,
                (start, False, blank),
                parallel_iterations=1,
            )
        return done, rows

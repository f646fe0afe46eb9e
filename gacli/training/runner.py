"""Feeds the step with blocks of data, and runs several steps in one graph call."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.designs import shared_blocks
from gacli.accumulation.step import Step
from gacli.accumulation.update import StepOutcome, StepReport
from gacli.assembly.variables import snapshot
from gacli.compat.programs import compiled
from gacli.compat.runtime import bodies_as_functions
from gacli.config.batch import ceil_div
from gacli.data.base import Split
from gacli.errors import GacliError
from gacli.layout.plan import Layout
from gacli.layout.token_plan import TokenCount
from gacli.layout.xla import is_xla_refusal
from gacli.pipeline.blocks import InputPipeline
from gacli.pipeline.cutting import Cutter, Shape
from gacli.pipeline.example_order import ExampleOrder
from gacli.pipeline.heap import collecting_rarely, release_freed_memory
from gacli.stored import raising_read_errors
from gacli.strategies.context import DistributedContext

# `Step` applies no update at a step before the first.
REHEARSAL_STEP = -1


class StepRunner:
    """Runs `step` on `pipeline`. If XLA refuses it, `layout` and `step` become those without."""

    def __init__(
        self,
        layout: Layout,
        step: Step,
        pipeline: InputPipeline,
        train: Split,
        notify: Callable[[str], None],
    ) -> None:
        self.layout, self.step = layout, step
        self._dist, self._pipeline, self._train, self._notify = layout.dist, pipeline, train, notify
        self._graph: Callable | None = None
        self._blocks: Iterator[Any] | None = None
        self._block: Any = None
        self._next_in_block = 0
        self._compiled_shapes: set[Shape] = set()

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

    def tokens_of(self, steps: range) -> tuple[TokenCount, bool]:
        """Count the tokens of steps that have just run, and say if XLA compiled a new shape."""
        tokens = self.layout.tokens.count(steps) if self.layout.tokens else TokenCount()
        is_new = self.layout.jit and not tokens.shapes <= self._compiled_shapes
        self._compiled_shapes |= tokens.shapes
        return tokens, is_new

    def close(self) -> None:
        """End the input pipeline's threads now, and not when the garbage collector runs."""
        self._blocks = iter(())

    def _rehearse(self) -> None:
        """Run the costliest micro-batch and undo it, so that a lack of memory shows early."""
        layout = self.layout
        if layout.auto and layout.auto.may_not_fit and layout.cutter:
            restore = self._snapshot(self.step.trace.pass_state)
            pipeline = _rehearsal(self._train, layout.order, self._dist, layout.cutter)
            self._block = next(pipeline.blocks(REHEARSAL_STEP))
            self._compile(0, 1)
            restore()

    @collecting_rarely()
    def _compile(self, start: int, stop: int) -> list[StepReport]:
        """Trace the graph and make the first call. If XLA refuses it, do so again without XLA."""
        # With nothing to all-reduce, XLA can compile whole steps, and the loop over them too.
        fused = self.step.splitter.pad and self._dist.replicas == 1

        def steps(*arguments: Any) -> tuple[tf.Tensor, tf.Tensor]:
            loop = partial(self._loop_over_steps, *arguments)
            return compiled(loop) if fused else loop()

        self._graph = tf.function(steps, autograph=False)
        # Forward passes may have run by the time XLA refuses another replica's, or the update.
        restore = self._snapshot(self.step.forward.compiled.non_trainable_variables)
        try:
            self._warm_up(start)
            reports = self._call_graph(start, stop)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not (self.layout.jit and is_xla_refusal(error)):
                raise
            self.layout = layout = self.layout.without_xla("this model")
            splitter = layout.splitter(self._pipeline)
            self.step = replace(self.step, forward=layout.forward, splitter=splitter)
            restore()
            reports = self._compile(start, stop)
            # An error that is not XLA's own has come again by now.
            self._notify(layout.xla_notice or "")
        return reports

    def _warm_up(self, start: int) -> None:
        """Trace and optimise a deep model's graph with no step, and give back what that took."""
        layout = self.layout
        is_alone = layout.dist.accelerator == "cpu" and layout.dist.replicas == 1
        if layout.stream_weights:  # Each of its many loops would be optimised apart as a function.
            self._call_graph(start, start)
        elif is_alone and not self.step.splitter.jit and shared_blocks(self.step.forward.model):
            with bodies_as_functions():  # This halves the time for thousands of variables.
                self._call_graph(start, start)
            release_freed_memory()

    def _snapshot(self, variables: Sequence[keras.Variable]) -> Callable[[], None]:
        of_metrics = [variable for metric in self.step.metrics for variable in metric.variables]
        return snapshot([*of_metrics, *variables], self._dist.strategy)

    def _call_graph(self, start: int, stop: int) -> list[StepReport]:
        assert self._graph
        try:
            with raising_read_errors():
                done, rows = self._graph(self._block, tf.constant(start), tf.constant(stop))
        except tf.errors.OpError as error:
            store = self.layout.stages.store if self.layout.stages else None
            if store and store.failure:
                advice = (
                    "The checkpoints are whole, so resume, with another activation_dir if need be."
                )
                raise GacliError(f"{store.failure} {advice}") from error
            raise
        if self.layout.stream_weights:  # Memory is short, and the update has freed much of it.
            release_freed_memory()
        return [StepReport(*row) for row in rows.numpy()[start : int(done)].tolist()]

    def _loop_over_steps(
        self, blocks: Any, start: tf.Tensor, stop: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns where in the block it ended, and a row for each step's report."""
        strategy = self._dist.strategy

        def one_step(index: tf.Tensor, _: tf.Tensor, rows: tf.Tensor) -> tuple:
            reports = strategy.run(lambda block: self.step(block.share(index)), (blocks,))
            report = strategy.experimental_local_results(reports)[0]
            rows = tf.tensor_scatter_nd_update(rows, [[index]], [tf.stack(report)])
            return index + 1, report.outcome == float(StepOutcome.DIVERGED), rows

        with self.step.splitter.placed("CPU:0"):
            blank = tf.zeros([self._pipeline.steps_per_block, len(StepReport._fields)])
            done, _, rows = tf.while_loop(
                lambda index, diverged, _: (index < stop) & ~diverged,
                one_step,
                (start, False, blank),
                parallel_iterations=1,
            )
        return done, rows


def _rehearsal(
    split: Split, order: ExampleOrder, dist: DistributedContext, cutter: Cutter
) -> InputPipeline:
    """Input that gives each replica one micro-batch full of the longest example."""
    lengths, plan = cutter.lengths.max(axis=1), order.plan
    copies = min(plan.most_examples if cutter.sorts else plan.micro_batch_size, order.size)
    if plan.micro_batch_tokens:
        row = max(int(lengths.max()), 1) * cutter.texts_per_row
        copies = min(copies, plan.micro_batch_tokens // row)
    longest = _Copies(**vars(order), example=int(lengths.argmax()), copies=copies)
    if cutter.sorts:  # The cutter may end a micro-batch sooner, and a second would show no more.
        share = cutter.shares(longest, REHEARSAL_STEP)[0]
        examples = ceil_div(share.shapes[0].rows * cutter.texts_per_row, cutter.lengths.shape[1])
        longest = replace(longest, copies=min(copies, examples))
    return InputPipeline(split, longest, dist, cutter=cutter)


@dataclass(frozen=True, kw_only=True)
class _Copies(ExampleOrder):
    example: int
    copies: int

    def indices(self, step: int, replica: int) -> np.ndarray:
        return self.at(step, np.arange(self.copies if step == REHEARSAL_STEP else 0))

    def at(self, step: int, positions: np.ndarray) -> np.ndarray:
        return np.full(len(positions), self.example, np.int64)

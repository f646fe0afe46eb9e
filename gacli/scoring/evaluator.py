"""The one pass of a model over a split, for scores and for outputs alike."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.micro_batches import MicroBatch, Share, Splitter
from gacli.accumulation.scoring import Scorer
from gacli.accumulation.stages.splitter import StagedSplitter
from gacli.accumulation.summary import Summary, empty_summary, summarise_share
from gacli.assembly.build import Assembly
from gacli.assembly.variables import snapshot
from gacli.compat.variables import as_single_device
from gacli.config.batch import BatchPlan
from gacli.data.base import Split
from gacli.data.cases.patches import CaseSplit
from gacli.data.codec import Notify
from gacli.layout.token_plan import make_cutter
from gacli.pipeline.blocks import Block, InputPipeline
from gacli.pipeline.example_order import ExampleOrder
from gacli.runs.progress import Progress
from gacli.scoring.cases import CaseScorer
from gacli.stored import raising_read_errors
from gacli.strategies.context import DistributedContext
from gacli.tasks.metrics import metric_results


class SplitPass:
    """Calls a function on each replica's share of each batch of a split, in the stored order.

    Shares are cut as in training, so texts are sorted and trimmed wherever training's are.
    """

    def __init__(
        self,
        split: Split,
        plan: BatchPlan,
        dist: DistributedContext,
        splitter: Splitter,
        make_function: Callable[[Splitter], Callable[[Share], Any]],
        by_batch: bool,
    ) -> None:
        """Without `by_batch`, a call may get several global batches as one long share."""
        self.steps, self._strategy = plan.steps_per_epoch(split.size), dist.strategy
        order = ExampleOrder(size=split.size, plan=plan, steps_per_epoch=self.steps, seed=None)
        trimming = splitter.trimming if split.padding else None
        cutter = None
        if trimming and split.padding:
            cutter = make_cutter(trimming, split.padding, dist.accelerator)
        pipeline = InputPipeline(split, order, dist, whole_blocks=True, cutter=cutter)
        self._function = make_function(
            replace(
                splitter,
                share_size=pipeline.share_size,
                micro_batch_size=pipeline.micro_batch_size,
                pad=splitter.pad and not pipeline.stays_on_host,
                # Compiling each shape would take longer than it saves on a forward pass alone.
                jit=splitter.jit and not trimming,
                in_parts=splitter.in_parts and not trimming,
                trimming=trimming,
                inputs_on_host=pipeline.stays_on_host,
            )
        )
        # In stages, the activations of all the examples of a call wait at once.
        self._by_batch = by_batch or bool(trimming) or isinstance(splitter, StagedSplitter)
        self._pipeline, self._size, self._batch_size = pipeline, split.size, plan.global_batch_size
        self.blocks = pipeline.blocks()
        self.graph = tf.function(self._run_block, autograph=False)

    def __iter__(self) -> Iterator[Any]:
        return self.results()

    def results(self, announce: Notify = lambda text: None) -> Iterator[Any]:
        """Yield the first replica's results as arrays, so that they do not pile up on a device."""
        steps, pipeline = iter(range(self.steps)), self._pipeline
        progress = Progress(announce, self._size)
        for block in itertools.islice(self.blocks, pipeline.blocks_per_epoch):
            in_block = len(list(itertools.islice(steps, pipeline.steps_per_block)))
            for index in map(tf.constant, range(in_block)) if self._by_batch else [None]:
                with raising_read_errors():
                    results = tf.nest.map_structure(np.asarray, self.graph(block, index))
                progress.advance(self._batch_size * (1 if self._by_batch else in_block))
                yield results

    def close(self) -> None:
        """End the input pipeline's threads now, and not when the garbage collector runs."""
        self.blocks = iter(())

    def _run_block(self, blocks: Any, index: tf.Tensor | None) -> Any:
        """Run the global batch at `index` in the block or, without one, all of the block."""

        def on_replica(block: Block) -> Any:
            if index is not None:
                return self._function(block.share(index))
            whole = block.share(tf.constant(0))._replace(examples=tf.reduce_sum(block.examples))
            return self._function(whole)

        results = self._strategy.run(on_replica, (blocks,))
        return self._strategy.experimental_local_results(results)[0]


class Evaluator:
    """Runs a model over splits on the run's layout. All workers must make the same calls.

    A metric that the scorer has beyond those of `assembly` is updated, and is left to the caller.
    """

    def __init__(
        self,
        assembly: Assembly,
        scorer: Scorer,
        plan: BatchPlan,
        dist: DistributedContext,
        announce: Notify = lambda text: None,
    ) -> None:
        """`announce` is told how far a long scoring has come."""
        self._announce = announce
        self.assembly, self.scorer, self.plan, self.dist = assembly, scorer, plan, dist
        self.cases = CaseScorer(assembly, scorer, plan, dist)
        self._passes: list[tuple[Split, bool, SplitPass]] = []

    def prepare_task(
        self,
        notify: Notify,
        load_start: Callable[[bool], keras.Model] | None = None,
        splits: Sequence[Split] = (),
    ) -> None:
        """Let the task compute what it needs of the starting model, by default the present one."""
        assembly = self.assembly
        load_start = load_start or (lambda _: assembly.saved_model)
        assembly.task.prepare(
            assembly.model, load_start, splits or assembly.data.splits, self.apply, notify
        )

    def score(self, split: Split) -> dict[str, float]:
        """The loss and the metrics. The metrics' running sums are put back afterwards."""
        return self.score_and_keep(split, keeps_outputs=False)[0]

    def score_and_keep(
        self, split: Split, keeps_outputs: bool = True
    ) -> tuple[dict[str, float], Sequence[Any]]:
        """The same scores, and the targets and the outputs of every example."""
        if isinstance(split, CaseSplit):
            return self.cases.score(split, announce=self._announce).figures, ()
        scorer, score_whole_set = self.scorer, self.assembly.score_whole_set
        run = self.scoring_pass(split, keeps_outputs or bool(score_whole_set))
        with fresh_metrics(self.assembly.metrics, self.dist.strategy):
            sums, kept = zip(*run.results(self._announce), strict=True)
            scores = {"loss": scorer.loss(sums, run.steps)} | metric_results(self.assembly.metrics)
            whole = self.assembly.task.whole_set(split, concatenated(kept), self._kept)
        return scores | (score_whole_set(*whole) if score_whole_set else {}), whole

    def _kept(self, split: Split) -> Sequence[Any]:
        return concatenated(kept for _, kept in self.scoring_pass(split, keeps_outputs=True))

    def scoring_pass(self, split: Split, keeps_outputs: bool) -> SplitPass:
        """The pass is kept, so that each validation uses the first one's trace."""
        for known, keeps, run in self._passes:
            if known is split and keeps == keeps_outputs:
                return run
        keep = partial(self.assembly.task.keep, self.assembly.outputs)
        scorer = replace(self.scorer, keeps_outputs=keeps_outputs, keep=keep)
        run = SplitPass(
            split,
            self.plan,
            self.dist,
            # The outputs that are kept must have no padded rows.
            replace(scorer.splitter, pad=scorer.splitter.pad and not keeps_outputs),
            lambda splitter: replace(scorer, splitter=splitter),
            scorer.by_batch,
        )
        self._passes.append((split, keeps_outputs, run))
        return run

    def apply(self, split: Split, function: Callable[[Any], Any], spec: Any = None) -> Any:
        """The rows that `function` gives for the model's inputs, for the whole split."""
        return concatenated(self.batches(split, lambda batch: function(batch.x), spec))

    def batches(
        self, split: Split, function: Callable[[MicroBatch], Any], spec: Any = None
    ) -> Iterator[Any]:
        """Yield the rows that `function` gives, for one global batch after another.

        A nest of `TensorSpec`s for the rows saves a second trace of `function`.
        """
        scorer = self.scorer
        return rows_by_batch(
            split,
            lambda batch: function(scorer.prepare(batch, False)),
            scorer.forward.variables,
            scorer.splitter,
            self.plan,
            self.dist,
            spec,
        )

    def outputs(self, batch: MicroBatch) -> Any:
        """The model's outputs for a micro-batch, for use in a function given to `batches`."""
        return self.scorer.forward.outputs(batch, training=False)[0]

    def close(self) -> None:
        while self._passes:
            self._passes.pop()[-1].close()


def rows_by_batch(
    split: Split,
    function: Callable[[MicroBatch], Any],
    variables: Sequence[keras.Variable],
    splitter: Splitter,
    plan: BatchPlan,
    dist: DistributedContext,
    spec: Any = None,
) -> Iterator[Any]:
    """`Evaluator.batches`, for a `function` of the stored examples that reads `variables`."""

    def summarise(batch: MicroBatch) -> Summary:
        return Summary(tf.zeros(()), function(batch), batch.positions)

    known = spec and Summary(tf.TensorSpec(()), spec, tf.TensorSpec([None], tf.int32))

    def rows_on(splitter: Splitter) -> Callable[[Share], Any]:
        def rows(share: Share) -> Any:
            with as_single_device(variables):
                empty = empty_summary(share, summarise, known)
                local = summarise_share(splitter, share, summarise, empty)
            return local.across_replicas(splitter.share_size).rows

        return rows

    # Such a pass runs once, so compiling it would not pay.
    plain = replace(splitter, jit=False, pad=False)
    with closing(SplitPass(split, plan, dist, plain, rows_on, by_batch=True)) as run:
        yield from run


@contextmanager
def fresh_metrics(
    metrics: Sequence[keras.Metric], strategy: tf.distribute.Strategy
) -> Iterator[None]:
    """Reset the metrics, and put their running sums back afterwards."""
    restore = snapshot([variable for metric in metrics for variable in metric.variables], strategy)
    for metric in metrics:
        metric.reset_state()
    yield
    restore()


def subset(split: Split, indices: np.ndarray) -> Split:
    """The examples at `indices`, for one pass."""
    if len(indices) == split.size:
        return split
    return Split(
        size=len(indices),
        fetch=lambda rows: split.fetch(tf.gather(indices.astype(np.int64), rows)),
        fingerprint=split.fingerprint,
        padding=split.padding and replace(split.padding, lengths=split.padding.lengths[indices]),
    )


def concatenated(batches: Iterable[Any]) -> Any:
    """Join nests of arrays that have a row for each example."""
    return tf.nest.map_structure(lambda *pieces: np.concatenate(pieces), *batches)

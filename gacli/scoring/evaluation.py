"""Scores a model on every example of a split, for validation and for `gacli evaluate`."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.scoring import Scored, Scorer
from gacli.assembly.variables import snapshot
from gacli.config.batch import BatchPlan
from gacli.data.base import Split
from gacli.pipeline.blocks import Block, InputPipeline
from gacli.pipeline.example_order import ExampleOrder
from gacli.pipeline.token_plan import make_cutter
from gacli.strategies.context import DistributedContext
from gacli.tasks.base import WholeSetScorer
from gacli.tasks.metrics import metric_results


class Evaluator:
    def __init__(
        self,
        scorer: Scorer,
        split: Split,
        plan: BatchPlan,
        dist: DistributedContext,
        score_whole_set: WholeSetScorer | None = None,
    ) -> None:
        self._strategy, self._score_whole_set = dist.strategy, score_whole_set
        self._steps = plan.steps_per_epoch(split.size)
        order = ExampleOrder(size=split.size, plan=plan, steps_per_epoch=self._steps, seed=None)
        trimming, padding = scorer.splitter.trimming, split.padding
        cutter = make_cutter(trimming, padding, dist.accelerator) if trimming and padding else None
        pipeline = InputPipeline(split, order, dist, whole_blocks=True, cutter=cutter)
        splitter = replace(
            scorer.splitter,
            share_size=pipeline.share_size,
            micro_batch_size=pipeline.micro_batch_size,
            # The outputs that are kept must have no padded rows.
            pad=scorer.splitter.pad and not (pipeline.stays_on_host or score_whole_set),
            # Compiling each shape would take longer than it saves on a forward pass alone.
            jit=scorer.splitter.jit and not trimming,
            inputs_on_host=pipeline.stays_on_host,
        )
        self._scorer = replace(scorer, splitter=splitter, keeps_outputs=bool(score_whole_set))
        self._blocks, self._blocks_per_pass = pipeline.blocks(), pipeline.blocks_per_epoch
        self._steps_per_block = pipeline.steps_per_block
        self._score = tf.function(self._score_block, autograph=False)

    def run(self) -> dict[str, float]:
        """The loss and the metrics, which must start from a reset. All workers must call it."""
        # Each batch's results leave the device before the next batch is scored.
        on_host = (tf.nest.map_structure(np.asarray, scored) for scored in self._score_all())
        sums, kept = zip(*on_host, strict=True)
        loss = self._scorer.loss(sums, self._steps)
        scores = {"loss": loss} | metric_results(self._scorer.metrics)
        if self._score_whole_set:
            whole = tf.nest.map_structure(lambda *pieces: np.concatenate(pieces), *kept)
            scores |= self._score_whole_set(*whole)
        return scores

    def close(self) -> None:
        """End the input pipeline's threads now, and not when the garbage collector runs."""
        self._blocks = iter(())

    def _score_all(self) -> Iterator[Scored]:
        steps = iter(range(self._steps))
        for block in itertools.islice(self._blocks, self._blocks_per_pass):
            if self._scorer.by_batch or self._scorer.splitter.trimming:
                for index, _ in enumerate(itertools.islice(steps, self._steps_per_block)):
                    yield self._score(block, tf.constant(index))
            else:
                yield self._score(block)

    def _score_block(self, blocks: Any, index: tf.Tensor | None = None) -> Scored:
        """Score the global batch at `index` in the block or, without one, all of the block."""

        def on_replica(block: Block) -> Scored:
            if index is not None:
                return self._scorer(block.share(index))
            # No update separates the steps here, so the whole block is one long share.
            whole = block.share(tf.constant(0))._replace(examples=tf.reduce_sum(block.examples))
            return self._scorer(whole)

        scored = self._strategy.run(on_replica, (blocks,))
        return self._strategy.experimental_local_results(scored)[0]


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

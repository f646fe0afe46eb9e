"""Scores whole cases by sliding windows, against their masks as the files have them.

Each worker takes its own cases, and its replicas share their windows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.batch_loss import SummedLoss
from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.scoring import Scorer
from gacli.assembly.build import Assembly
from gacli.assembly.variables import weights_digest
from gacli.compat.variables import as_single_device
from gacli.config.batch import BatchPlan
from gacli.data.base import Split
from gacli.data.cases.patches import Case, CaseSplit
from gacli.data.cases.slabs import slabs_of
from gacli.data.codec import Notify
from gacli.runs.case_scores import CaseScores, write_case_scores
from gacli.runs.files import replacing, writing
from gacli.runs.folder import RunFolder
from gacli.runs.progress import Progress
from gacli.strategies.context import DistributedContext
from gacli.tasks.head import find_head
from gacli.tasks.metrics import metric_results
from gacli.tasks.segmentation.dice import class_dice, mean_over_cases, voxel_counts
from gacli.tasks.segmentation.overlays import EXAMPLES, Column, case_columns, draw_columns
from gacli.tasks.segmentation.windows import SlidingWindows, likeliest


@dataclass(frozen=True)
class SplitScores:
    figures: dict[str, float]
    by_case: CaseScores
    columns: list[Column]
    """Slices of this worker's first cases, for the report."""
    weights: str
    """A digest of the weights that were scored."""


class CaseScorer:
    """All workers must make the same calls.

    A metric that the scorer has beyond those of `assembly` is updated, and is left to the caller.
    """

    def __init__(
        self, assembly: Assembly, scorer: Scorer, plan: BatchPlan, dist: DistributedContext
    ) -> None:
        self._assembly, self._scorer, self._dist = assembly, scorer, dist
        self._replicas, self._micro_batch_size = (
            dist.replicas // dist.workers,
            plan.micro_batch_size,
        )
        self._graph: Any = None
        self._latest: dict[int, SplitScores] = {}

    def by_case(self, split: Split) -> CaseScores | None:
        """Return each case's Dice from the split's last scoring, if it has cases."""
        return self._latest[id(split)].by_case if id(split) in self._latest else None

    def score(
        self, split: CaseSplit, most: int | None = None, announce: Notify = lambda text: None
    ) -> SplitScores:
        assembly, dist, cases = self._assembly, self._dist, split.cases[:most]
        # Training's running sums stay as they are.
        states = [[tf.zeros(v.shape, v.dtype) for v in one.variables] for one in assembly.metrics]
        scored: list[tuple[int, float, list[float]]] = []
        columns: list[Column] = []
        own = range(dist.rank, len(cases), dist.workers)
        for index in Progress(announce, len(own)).over(own):
            loss, truth, predicted = self._score_case(split, cases[index], states)
            dice = []
            if predicted is not None:
                pairs = zip(slabs_of(truth), slabs_of(predicted), strict=True)
                counts = sum(voxel_counts(*pair, assembly.problem.classes or 0) for pair in pairs)
                dice = class_dice(np.asarray(counts)).tolist()
                if len(columns) < EXAMPLES:
                    views = max(1, EXAMPLES // len(cases))
                    columns += case_columns(cases[index], truth, predicted, views)
            scored.append((index, loss, dice))

        flat = [np.asarray(one).tolist() for state in states for one in state]
        of_workers, sums = zip(*dist.all_gather([scored, flat]), strict=True)
        _, losses, rows = zip(
            *sorted(tuple(one) for part in of_workers for one in part), strict=True
        )
        names = assembly.problem.names_of(len(rows[0]))
        figures = {"loss": float(np.mean(losses))} | self._metric_results(sums)
        self._latest[id(split)] = scores = SplitScores(
            figures=figures | (mean_over_cases(np.array(rows), names) if names else {}),
            by_case=CaseScores.of(names, [case.name for case in cases], rows),
            columns=columns[:EXAMPLES],
            weights=weights_digest(assembly.model.trainable_weights),
        )
        return scores

    def write(self, folder: RunFolder) -> None:
        """Write each held-out case's Dice, and the report's picture, once the run has ended."""
        assembly, data = self._assembly, self._assembly.data
        if not isinstance(split := data.validation or data.train, CaseSplit):
            return
        scores = self._latest.get(id(split))
        if not scores or scores.weights != weights_digest(assembly.model.trainable_weights):
            # Training cases serve only the picture, and each takes as long as dozens of patches.
            scores = self.score(split, None if data.validation else 1)
        if not (self._dist.is_chief and scores.columns):
            return
        tables = {"validation": scores.by_case} if data.validation else {}
        tables |= {"test": self._latest[id(data.test)].by_case} if data.test else {}
        picture = draw_columns(scores.columns, assembly.problem, data)
        with writing(folder.path), replacing(folder.overlays) as scratch:
            scratch.write_bytes(picture.png)
            if tables:
                write_case_scores(tables, folder.cases)

    def _score_case(
        self, split: CaseSplit, case: Case, states: list[Any]
    ) -> tuple[float, np.ndarray, np.ndarray | None]:
        """Update the metrics, and return the case's loss, its classes and the predicted ones."""
        assembly, (output,) = self._assembly, self._assembly.outputs
        head, truth = find_head(output.spec, output.problem), case.stored.read("truth")
        windows = SlidingWindows(
            model=self._apply,
            input_shape=assembly.problem.input_shape,
            window=split.window,
            overlap=split.overlap,
            batch_size=self._replicas * self._micro_batch_size,
        )
        rank, end = len(assembly.problem.target_shape), 0
        loss, predicted = _CaseLoss(assembly.loss), []
        for slab in windows(case.slabs(), case.stored.shape, truth.shape):
            labels = truth[end : (end := end + len(slab))]
            y = tf.constant(labels.reshape(-1, *labels.shape[-rank:]).astype(np.int32))
            outputs = tf.constant(slab.reshape(*y.shape, *output.spec.shape[rank:]))
            loss.add(y, outputs)
            for index, metric in enumerate(assembly.metrics):
                states[index] = metric.stateless_update_state(states[index], y, outputs, None)
            for metric in self._scorer.metrics[len(assembly.metrics) :]:
                metric.update_state(y, outputs)
            if head:
                predicted.append(likeliest(head, slab, output.problem.classes or 0))
        return loss.result(), truth, np.concatenate(predicted) if head else None

    def _metric_results(self, of_workers: Sequence[list[Any]]) -> dict[str, float]:
        metrics = self._assembly.metrics
        variables = [variable for metric in metrics for variable in metric.variables]
        totals = [
            np.sum(values, axis=0, dtype=variable.dtype)
            for variable, *values in zip(variables, *of_workers, strict=True)
        ]
        with keras.StatelessScope(list(zip(variables, totals, strict=True))):
            return metric_results(metrics)

    def _apply(self, windows: np.ndarray) -> np.ndarray:
        if not self._graph:
            spec = tf.TensorSpec((None, *windows.shape[1:]), windows.dtype)
            signature = [[spec] * self._replicas]
            self._graph = tf.function(self._on_replicas, signature, autograph=False)
        # A replica that is left without a window repeats the first, whose outputs are cut off.
        shares = [
            one if len(one) else windows[:1] for one in np.array_split(windows, self._replicas)
        ]
        return np.concatenate(self._graph(shares))[: len(windows)]

    def _on_replicas(self, shares: list[tf.Tensor]) -> Any:
        scorer, strategy, remaining = self._scorer, self._dist.strategy, iter(shares)

        def on_replica(x: tf.Tensor) -> tf.Tensor:
            batch = MicroBatch(x, None, None, tf.zeros((), tf.int64), tf.range(tf.shape(x)[0]))
            with as_single_device(scorer.forward.variables):
                outputs = scorer.splitter.compiled(
                    lambda: scorer.forward.outputs(scorer.prepare(batch, False), training=False)[0]
                )
            return tf.cast(outputs, tf.float32)

        spread = strategy.experimental_distribute_values_from_function(lambda _: next(remaining))
        return strategy.experimental_local_results(strategy.run(on_replica, (spread,)))


class _CaseLoss:
    """A summed loss over a whole case. Any other is averaged over the slabs, by their voxels."""

    def __init__(self, loss: keras.Loss) -> None:
        self._loss = loss
        self._parts: list[Any] = []

    def add(self, y: tf.Tensor, outputs: tf.Tensor) -> None:
        if isinstance(self._loss, SummedLoss):
            self._parts.append(self._loss.summarise(tf.cast(y, self._loss.dtype), outputs))
        else:
            counted = int(tf.math.count_nonzero(y >= 0))
            self._parts.append((float(tf.reduce_mean(self._loss(y, outputs))), counted))

    def result(self) -> float:
        if isinstance(self._loss, SummedLoss):
            summary = tf.nest.map_structure(
                lambda *parts: tf.add_n([tf.cast(part, tf.float32) for part in parts]), *self._parts
            )
            return float(self._loss.loss(summary))
        total = sum(value * count for value, count in self._parts if count)
        return total / max(1, sum(count for _, count in self._parts))

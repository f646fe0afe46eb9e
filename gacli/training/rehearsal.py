"""The costliest micro-batch that trimming can make, so that a lack of memory shows at the start."""

from dataclasses import dataclass

import numpy as np

from gacli.data.base import Split
from gacli.pipeline.blocks import InputPipeline
from gacli.pipeline.cutting import Cutter
from gacli.pipeline.example_order import ExampleOrder
from gacli.strategies.context import DistributedContext

# `Step` applies no update at a step before the first.
REHEARSAL_STEP = -1


def rehearsal(
    split: Split, order: ExampleOrder, dist: DistributedContext, cutter: Cutter
) -> InputPipeline:
    """At `REHEARSAL_STEP`, each replica gets one micro-batch full of the longest example."""
    lengths, plan = cutter.lengths.max(axis=1), order.plan
    copies = min(plan.most_examples if cutter.sorts else plan.micro_batch_size, order.size)
    if plan.micro_batch_tokens:
        row = max(int(lengths.max()), 1) * cutter.texts_per_row
        copies = min(copies, plan.micro_batch_tokens // row)
    longest = _Copies(**vars(order), example=int(lengths.argmax()), copies=copies)
    return InputPipeline(split, longest, dist, cutter=cutter)


@dataclass(frozen=True, kw_only=True)
class _Copies(ExampleOrder):
    example: int
    copies: int

    def indices(self, step: int, replica: int) -> np.ndarray:
        return self.at(step, np.arange(self.copies if step == REHEARSAL_STEP else 0))

    def at(self, step: int, positions: np.ndarray) -> np.ndarray:
        return np.full(len(positions), self.example, np.int64)

"""Which examples each replica gets at each step."""

import functools
from dataclasses import dataclass

import numpy as np

from gacli.config.batch import BatchPlan


@functools.lru_cache(maxsize=2)
def permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    """Sort the indices by a hash of each.

    NumPy does not promise that its generators will give the same numbers in later versions, and a
    run must resume in the same order for good.
    """
    start = _splitmix(np.array([seed << 32 | epoch], np.uint64))
    return np.argsort(_splitmix(start + np.arange(size, dtype=np.uint64) * _GOLDEN_RATIO))


_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def _splitmix(bits: np.ndarray) -> np.ndarray:
    """A bijection, so no two indices tie."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


@dataclass(frozen=True, kw_only=True)
class ExampleOrder:
    size: int
    plan: BatchPlan
    steps_per_epoch: int
    seed: int | None
    """None keeps the stored order."""
    total_steps: int | None = None

    def indices(self, step: int, replica: int) -> np.ndarray:
        """The replica's share of this step, counted from 0. Past the last step there is none."""
        is_past = self.total_steps is not None and step >= self.total_steps
        end, share = 0 if is_past else self.examples_in(step), self.plan.share_size
        return self.at(step, np.arange(replica * share, min((replica + 1) * share, end)))

    def at(self, step: int, positions: np.ndarray) -> np.ndarray:
        """The examples at these positions in the step's global batch."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        places = batch * self.plan.global_batch_size + positions
        return places if self.seed is None else permutation(self.size, self.seed, epoch)[places]

    def examples_in(self, step: int) -> int:
        """The size of the batch at this step, counted from 0."""
        batch = self.plan.global_batch_size
        return max(0, min(batch, self.size - step % self.steps_per_epoch * batch))

"""Which examples each replica gets at each step."""

from dataclasses import dataclass

import numpy as np

from gacli.config.batch import BatchPlan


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
class Order:
    size: int
    plan: BatchPlan
    steps_per_epoch: int
    seed: int | None
    """None keeps the stored order."""
    total_steps: int | None = None

    def shares(self, epoch: int, replicas: range, from_step: int = 0) -> tuple[np.ndarray, ...]:
        """A row for each step of the epoch and each of these replicas.

        The columns are the share's indices, its step, its first position in the global batch, and
        how many of the indices count. Past the last step none does, so nothing is read ahead.
        """
        batch, share = self.plan.global_batch_size, self.plan.share_size
        first = epoch * self.steps_per_epoch
        steps = np.arange(max(first, from_step), first + self.steps_per_epoch).repeat(len(replicas))
        positions = np.resize(np.array(replicas) * share, len(steps))
        batch_starts = (steps - first) * batch
        examples = np.clip(np.minimum(batch, self.size - batch_starts) - positions, 0, share)
        if self.total_steps is not None:
            examples[steps >= self.total_steps] = 0

        places = np.minimum((batch_starts + positions)[:, None] + np.arange(share), self.size - 1)
        indices = places if self.seed is None else permutation(self.size, self.seed, epoch)[places]
        return indices, steps, positions.astype(np.int32), examples.astype(np.int32)

    def examples_in(self, step: int) -> int:
        """The size of the batch at this step, counted from 0."""
        batch = self.plan.global_batch_size
        return min(batch, self.size - step % self.steps_per_epoch * batch)

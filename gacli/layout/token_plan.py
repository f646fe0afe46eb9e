"""How a run's texts become micro-batches, and how many tokens that makes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gacli.accumulation.forward import Forward
from gacli.accumulation.trimming import Trimming
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.data.base import Data, Padding
from gacli.errors import UserError
from gacli.messages import counted
from gacli.pipeline.cutting import OVERHEAD_TOKENS, Cutter, Shape
from gacli.pipeline.example_order import ExampleOrder
from gacli.strategies.context import DistributedContext

# Untrimmed, XLA compiles whole steps at one shape, which is worth about this share of the work.
LEAST_SAVING_UNDER_XLA = 0.1
TWO_PASSES = 4 / 3


class TokenCount(NamedTuple):
    real: int = 0
    padded: int = 0
    """All the tokens that the model ran on."""
    shapes: frozenset[Shape] = frozenset()
    """The shapes of the trimmed micro-batches."""


def with_example_tokens(plan: BatchPlan, data: Data) -> BatchPlan:
    """Tell the plan what an example holds, so that it can apply `micro_batch_tokens`."""
    if padding := data.train.padding:
        return replace(plan, example_tokens=padding.length * padding.lengths.shape[1])
    if plan.micro_batch_tokens:
        raise UserError(
            "micro_batch_tokens needs texts whose lengths gacli knows, as with dataset=text, chat, "
            "preferences or pairs. Set micro_batch_size instead."
        )
    return plan


def make_cutter(trimming: Trimming, padding: Padding, accelerator: str) -> Cutter:
    return Cutter(
        lengths=padding.lengths,
        sorts=trimming.sorts,
        by_text=trimming.texts > 1,
        overhead=OVERHEAD_TOKENS[accelerator],
    )


class TokenPlan:
    """Takes as much of the allowed `trimming` as saves work on a sample of the steps.

    All workers must make one.
    """

    def __init__(
        self,
        config: Config,
        data: Data,
        order: ExampleOrder,
        trimming: Trimming | None,
        forward: Forward,
        dist: DistributedContext,
        jit: bool,
    ) -> None:
        assert data.train.padding
        self._data, self._padding, self._order, self._jit = data, data.train.padding, order, jit
        self._accelerator = dist.accelerator
        plan = order.plan
        if trimming and trimming.sorts and plan.micro_batch_size == plan.share_size:
            whole = replace(trimming, sorts=False, texts=1)
            split_cost = self._cost(trimming) * (
                TWO_PASSES if forward.losses.couples_examples else 1
            )
            if config.accumulation.name == "none" or self._cost(whole) <= split_cost:
                trimming = whole
        self.trimming = trimming
        self.cutter = self._cutter(trimming) if trimming else None
        if self.cutter and jit and config.trim_padding == "auto" and not plan.micro_batch_tokens:
            sample = self.cutter.sample(order)
            untrimmed = [shape._replace(length=self._padding.length) for shape in sample]
            padded = self.cutter.tokens(untrimmed)
            least = max(LEAST_SAVING_UNDER_XLA * padded, self.cutter.compile_cost(order))
            if padded - self.cutter.tokens(sample) < least:
                self.trimming = self.cutter = None
        # Workers may differ in jit or accum_steps, but must all deal a step in the same way.
        sorts = bool(self.cutter and self.cutter.sorts)
        if not all(dist.all_gather(sorts)) and self.trimming and sorts:
            self.trimming = replace(self.trimming, sorts=False, texts=1)
            self.cutter = self._cutter(self.trimming)
        if plan.micro_batch_tokens and plan.micro_batch_tokens < self.longest:
            what = "a ghost group" if plan.group_size > 1 else "the longest example"
            raise UserError(
                f"micro_batch_tokens={plan.micro_batch_tokens} cannot hold {what}, which takes "
                f"{counted(self.longest, 'token')}. Raise it, or lower dataset.sequence_length."
            )

    @property
    def is_trimmed(self) -> bool:
        return self.trimming is not None

    @property
    def longest(self) -> int:
        """The tokens of the least micro-batch that the longest example of any split can be in."""
        length, texts = self._padding.length, self._padding.lengths.shape[1]
        if self.cutter:
            length = max(int(one.padding.lengths.max()) for one in self._data.splits if one.padding)
            texts = self.cutter.texts_per_row
        return length * texts * self._order.plan.group_size

    def describe(self) -> str:
        """The start-up line's batch arithmetic, with the trimming."""
        plan, cutter = self._order.plan, self.cutter
        if cutter is None:
            return plan.describe()
        trimmed = "trimmed"
        if cutter.ladder:
            trimmed += f" to {' or '.join(f'{rung:,}' for rung in sorted(cutter.ladder))} tokens"
        if not cutter.sorts:
            return f"{plan.describe()}, {trimmed}"
        limits = [counted(plan.most_examples, "example")] * (plan.most_examples < plan.share_size)
        limits += [counted(plan.micro_batch_tokens, "token")] if plan.micro_batch_tokens else []
        return (
            f"{counted(plan.global_batch_size, 'example')} per step on "
            f"{counted(plan.replicas, 'replica')}, in micro-batches sorted by length and {trimmed}"
            + (f", of at most {' and '.join(limits)}" if limits else "")
        )

    def count(self, steps: range) -> TokenCount:
        """Count the tokens of these steps, over all replicas."""
        order, padding = self._order, self._padding
        indices = [order.at(step, np.arange(order.examples_in(step))) for step in steps]
        lengths = padding.lengths[np.concatenate(indices)]
        if self.cutter is None:
            return TokenCount(int(lengths.sum()), lengths.size * padding.length)
        shares = (share for step in steps for share in self.cutter.shares(order, step))
        shapes = [shape for share in shares for shape in share.shapes]
        return TokenCount(int(lengths.sum()), self.cutter.tokens(shapes), frozenset(shapes))

    def _cutter(self, trimming: Trimming) -> Cutter:
        cutter = make_cutter(trimming, self._padding, self._accelerator)
        return cutter.with_few_shapes(self._order) if self._jit else cutter

    def _cost(self, trimming: Trimming) -> int:
        cutter = self._cutter(trimming)
        return cutter.cost(cutter.sample(self._order))

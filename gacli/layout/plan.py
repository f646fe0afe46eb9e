"""Resolves every layout key into one `Layout`, before the step is built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import keras

from gacli.accumulation.blocks import Block
from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import Splitter
from gacli.accumulation.patches import Patch
from gacli.accumulation.patches.fast_layers import FlatProducts, ThinConvolutions
from gacli.accumulation.patches.recompute import Recompute
from gacli.accumulation.scoring import Scorer
from gacli.accumulation.trimming import Trimming
from gacli.assembly.build import Parts
from gacli.config.auto_plan import AutoPlan
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.layout.drift import Drift, find_drift
from gacli.layout.memory import AutoAccumulation, AutoChoice
from gacli.layout.sharding import can_shard
from gacli.layout.traced import TracedModel, required_blocks, trace_recipe
from gacli.layout.trimming import choose_trimming
from gacli.layout.xla import choose_xla, ignores_padded_rows, refuse_if_xla_is_required
from gacli.messages import counted
from gacli.pipeline.blocks import InputPipeline
from gacli.pipeline.cutting import Cutter
from gacli.pipeline.example_order import ExampleOrder
from gacli.pipeline.token_plan import TokenPlan, with_example_tokens
from gacli.strategies.context import DistributedContext


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a recipe runs. The step, the start-up lines and `result.json` all follow from it."""

    traced: TracedModel
    dist: DistributedContext
    order: ExampleOrder
    """Which examples each replica gets at each step, and in which micro-batches."""
    total_steps: int
    tokens: TokenPlan | None
    """How texts are trimmed; None for data that is not text."""
    jit: bool
    jit_is_required: bool
    refused_by_xla: str | None
    """What XLA cannot compile, if that is why `jit` is off."""
    may_pad_rows: bool
    """Whether a short micro-batch may be filled up, so that XLA compiles one shape."""
    fast_layers: bool
    recomputed: Sequence[Block]
    shard_optimizer: bool
    auto: AutoChoice | None
    """What `accum_steps=auto` chose."""
    drift: Drift
    remarks: Sequence[str]
    """What was found on the way that the user should know."""

    @property
    def batches(self) -> BatchPlan:
        return self.order.plan

    @property
    def trimming(self) -> Trimming | None:
        return self.tokens.trimming if self.tokens else None

    @property
    def cutter(self) -> Cutter | None:
        return self.tokens.cutter if self.tokens else None

    @property
    def is_split(self) -> bool:
        """Whether a step's examples may go through the model in more than one part."""
        return self.batches.is_split or bool(self.trimming and self.trimming.sorts)

    @property
    def forward(self) -> Forward:
        """The model's pass under this layout's patches."""
        traced, model = self.traced, self.traced.forward.model
        patches: list[Patch] = [FlatProducts()] if self.fast_layers else []
        if self.fast_layers and self.jit and self.dist.accelerator == "cpu":
            patches.append(ThinConvolutions(model))
        patches += traced.shared_traces
        if self.recomputed:
            patches.append(Recompute(model, self.recomputed))
        return traced.forward.with_layout(*patches)

    def splitter(self, pipeline: InputPipeline) -> Splitter:
        return Splitter(
            share_size=pipeline.share_size,
            micro_batch_size=pipeline.micro_batch_size,
            jit=self.jit,
            pad=self.jit and self.may_pad_rows and not (pipeline.stays_on_host or self.trimming),
            trimming=self.trimming,
            inputs_on_host=pipeline.stays_on_host,
        )

    def without_xla(self, refused: str) -> Self:
        refuse_if_xla_is_required(self.jit_is_required, refused)
        return replace(self, jit=False, refused_by_xla=refused)

    def describe(self) -> str:
        """The first start-up line, which gives the batch arithmetic."""
        split = (self.tokens or self.batches).describe()
        return f"{split}; {counted(self.order.steps_per_epoch, 'step')} per epoch"

    @property
    def xla_notice(self) -> str | None:
        refused = self.refused_by_xla
        return refused and f"XLA cannot compile {refused}, so the step runs without."

    @property
    def notices(self) -> list[str]:
        """The other start-up lines."""
        chosen = self.auto.notice if self.auto else None
        return list(filter(None, [self.batches.caveat(), *self.remarks, chosen, self.xla_notice]))

    def record(self) -> dict[str, Any]:
        """What each layout key came to, for `result.json`."""
        batches, chunk = self.batches, self.traced.logits_chunk
        return {
            "global_batch_size": batches.global_batch_size,
            "accum_steps": batches.accum_steps,
            "micro_batch_size": min(batches.micro_batch_size, self.order.size),
            "micro_batch_tokens": batches.micro_batch_tokens,
            "replicas": batches.replicas,
            "workers": self.dist.workers,
            "devices": list(self.dist.devices),
            "total_steps": self.total_steps,
            "steps_per_epoch": self.order.steps_per_epoch,
            "jit": self.jit,
            "fast_layers": self.fast_layers,
            "recompute": bool(self.recomputed),
            "shard_optimizer": self.shard_optimizer,
            "trim_padding": self.trimming is not None,
            "loss_chunk_tokens": chunk and chunk[0],
        }


def plan_layout(
    config: Config,
    assembly: Parts,
    compiled: keras.Model,
    batches: BatchPlan,
    dist: DistributedContext,
    auto_plan: AutoPlan | None = None,
) -> Layout:
    """Call it in the strategy's scope, on all workers.

    `compiled` is the assembly's model or its wrapper, compiled with the loss. `batches` is what the
    user's keys give, and `auto_plan` is a plan for `accum_steps=auto` from an earlier attempt.
    """
    data, model = assembly.data, assembly.model
    batches = with_example_tokens(batches, data)
    steps_per_epoch = batches.steps_per_epoch(data.train.size, config.dataset.drop_remainder)
    total_steps = config.total_steps(steps_per_epoch)

    traced = trace_recipe(config, model, compiled, data, batches.micro_batch_size)
    forward, trace = traced.forward, traced.trace
    drift = find_drift(traced, data, config.batch_norm.mode)
    trimming, padding_remark = choose_trimming(
        config, data, forward, assembly.metrics, dist.accelerator, drift.mixes_examples
    )

    auto = None
    recomputes, shards = config.recompute is True, config.strategy.shard_optimizer is True
    if config.accum_steps == "auto":
        is_exact = not (drift.of_others or drift.of_batch_norm)
        planner = AutoAccumulation(config, dist, data, traced, trimming, is_exact)
        auto = planner.choose(batches, auto_plan)
        batches = auto.plan.applied_to(batches)
        recomputes, shards = auto.plan.savings
    if shards and dist.accelerator == "tpu":
        raise UserError("strategy.shard_optimizer=true does not work on a TPU. Remove it.")
    remarks = [traced.loss_scope.notice, padding_remark]
    if shards and not can_shard(dist):
        remarks.append("strategy.shard_optimizer=true does nothing with one replica.")

    order = ExampleOrder(
        size=data.train.size,
        plan=batches,
        steps_per_epoch=steps_per_epoch,
        seed=config.seed if config.dataset.shuffle else None,
        total_steps=total_steps,
    )
    padding = data.train.padding
    trimmed = padding if trimming else None
    jit, refused_by_xla = choose_xla(
        config, dist.accelerator, model, trace, batches.micro_batch_size, trimmed
    )
    return Layout(
        traced=traced,
        dist=dist,
        order=order,
        total_steps=total_steps,
        tokens=TokenPlan(config, data, order, trimming, forward, dist, jit) if padding else None,
        jit=jit,
        jit_is_required=config.jit is True,
        refused_by_xla=refused_by_xla,
        may_pad_rows=assembly.ignores_padding
        and not forward.losses.couples_examples
        and ignores_padded_rows(model, trace),
        fast_layers=config.fast_layers,
        recomputed=required_blocks(model, trace) if recomputes else (),
        shard_optimizer=shards and can_shard(dist),
        auto=auto,
        drift=drift,
        remarks=list(filter(None, remarks)),
    )


def make_scorer(
    config: Config,
    assembly: Parts,
    metrics: Sequence[keras.Metric],
    batches: BatchPlan,
    accelerator: str,
    ignores_padding: bool,
) -> Scorer:
    """Lay a trained model out for scoring on one device.

    With `ignores_padding`, its run has found that it does, so it is not probed again.
    """
    model, data = assembly.model, assembly.data
    model.compile(optimizer=None, loss=assembly.loss)
    traced = trace_recipe(config, model, model, data, batches.micro_batch_size)
    mixes = bool(traced.loss_scope.mixing)
    trimming, _ = choose_trimming(
        config, data, traced.forward, metrics, accelerator, mixes, ignores_padding
    )
    fast = [FlatProducts()] if config.fast_layers else []
    return Scorer(
        forward=traced.forward.with_layout(*fast, *traced.shared_traces),
        trace=traced.trace,
        splitter=Splitter(
            micro_batch_size=batches.micro_batch_size,
            share_size=batches.share_size,
            trimming=trimming,
        ),
        metrics=metrics,
        prepare=lambda batch, training: batch._replace(x=data.to_model_input(batch.x)),
    )

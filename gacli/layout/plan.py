"""Resolves every layout key into one `Layout`, before the step is built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import keras

from gacli.accumulation.blocks import Block
from gacli.accumulation.forward import Forward
from gacli.accumulation.methods.single_pass import single_pass
from gacli.accumulation.methods.staged import Staged
from gacli.accumulation.micro_batches import Splitter
from gacli.accumulation.patches import Patch
from gacli.accumulation.patches.batch_norm import WholeBatchNorm
from gacli.accumulation.patches.fast_layers import fast_layers
from gacli.accumulation.patches.recompute import Recompute
from gacli.accumulation.patches.shared_prefixes import SharedPrefixes
from gacli.accumulation.stages.splitter import StagedSplitter
from gacli.accumulation.step import GradientMethod
from gacli.accumulation.trimming import Trimming
from gacli.assembly.build import Assembly
from gacli.compat.layers import all_layers
from gacli.config.auto_plan import AutoPlan
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.layout.drift import Drift, find_drift
from gacli.layout.memory import AutoChoice, MemoryPlanner
from gacli.layout.prefixes import choose_sharing
from gacli.layout.sharding import can_shard
from gacli.layout.stages import StagePlan, plan_stages
from gacli.layout.streaming import (
    check_streaming,
    plan_streaming,
    streaming_remark,
    weights_overflow,
)
from gacli.layout.token_plan import TokenPlan, with_example_tokens
from gacli.layout.traced import TracedModel, required_blocks, trace_recipe
from gacli.layout.trimming import choose_trimming
from gacli.layout.xla import (
    choose_xla,
    compiles_in_parts,
    ignores_padded_rows,
    refuse_if_xla_is_required,
)
from gacli.messages import counted
from gacli.pipeline.blocks import InputPipeline
from gacli.pipeline.cutting import Cutter
from gacli.pipeline.example_order import ExampleOrder
from gacli.stored import hold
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
    sharing: SharedPrefixes | None
    recomputed: Sequence[Block]
    stages: StagePlan | None
    """Set if batch norm takes the moments of the whole batch across a split, or weights stream."""
    stream_weights: bool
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
        norms = traced.trace.cuttable_norms if self.stages else ()
        patches: list[Patch] = [WholeBatchNorm(norms)] if norms else []
        if self.fast_layers:
            patches += fast_layers(model, self.dist.accelerator, self.jit)
        patches += filter(None, [*traced.shared_traces, self.sharing])
        if self.recomputed:
            patches.append(Recompute(model, self.recomputed))
        return traced.forward.with_layout(*patches)

    @property
    def method(self) -> GradientMethod:
        """The cheapest method that gives the whole batch's gradient."""
        if self.stages:
            return Staged(self.stages.store, self.stages.segments)
        couples = self.traced.forward.losses.couples_examples or self.traced.forward.balance
        return Staged() if couples and self.is_split else single_pass

    def splitter(self, pipeline: InputPipeline) -> Splitter:
        model, accelerator = self.traced.forward.model, self.dist.accelerator
        in_parts = self.jit and self.fast_layers and compiles_in_parts(model, accelerator)
        jit = self.jit and not in_parts
        splitter = Splitter(
            share_size=pipeline.share_size,
            micro_batch_size=pipeline.micro_batch_size,
            jit=jit,
            in_parts=in_parts,
            shares_traces=accelerator != "tpu" and len(self.dist.devices) > 1 and not self.stages,
            pad=jit and self.may_pad_rows and not (pipeline.stays_on_host or self.trimming),
            trimming=self.trimming,
            inputs_on_host=pipeline.stays_on_host,
        )
        if self.stages and self.stream_weights:
            return StagedSplitter.like(splitter, self.stages.store)
        return splitter

    def without_xla(self, refused: str) -> Self:
        refuse_if_xla_is_required(self.jit_is_required, refused)
        return replace(self, jit=False, refused_by_xla=refused)

    def describe(self) -> str:
        """The first start-up line, which gives the batch arithmetic."""
        split = (self.tokens or self.batches).describe()
        split += ", with shared prefixes" if self.sharing else ""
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
            "recompute": bool(self.recomputed or (self.stages and self.stages.segments)),
            "stream_weights": self.stream_weights,
            "activation_store": self.stages and self.stages.place,
            "shard_optimizer": self.shard_optimizer,
            "trim_padding": self.trimming is not None,
            "share_prefixes": self.sharing is not None,
            "loss_chunk_tokens": chunk and chunk[0],
        }


def plan_layout(
    config: Config,
    assembly: Assembly,
    compiled: keras.Model,
    batches: BatchPlan,
    dist: DistributedContext,
    auto_plan: AutoPlan | None = None,
) -> Layout:
    """Call it in the strategy's scope, on all workers.

    `compiled` is the assembly's model or its wrapper, compiled with the loss. `batches` is what the
    user's keys give, and `auto_plan` is a plan for `accum_steps=auto` from an earlier attempt.
    Weights that are still in their files are loaded, unless they are to be streamed.
    """
    data, model = assembly.data, assembly.model
    batches = with_example_tokens(batches, data)
    steps_per_epoch = batches.steps_per_epoch(data.train.size, config.dataset.drop_remainder)
    total_steps = config.total_steps(steps_per_epoch)

    may_stream = check_streaming(config, model, dist.accelerator)
    traced = trace_recipe(config, model, compiled, data, batches.micro_batch_size)
    forward, trace = traced.forward, traced.trace
    if getattr(config.task, "balance_weight", 0) and not forward.balance:
        raise UserError("task.balance_weight applies only to a mixture of experts. Remove it.")
    drift = find_drift(traced, data, config.batch_norm.mode)
    trimming, padding_remark = choose_trimming(
        config, data, forward, assembly.metrics, dist.accelerator, drift.mixes_examples
    )

    splits_freely = not (drift.refused or drift.mixes_examples)
    memory, auto = MemoryPlanner(config, dist, data, traced, trimming, splits_freely), None
    recomputes, shards = config.recompute is True, config.strategy.shard_optimizer is True
    if config.accum_steps == "auto":
        auto = memory.choose(batches, auto_plan, may_stream)
        batches = auto.plan.applied_to(batches)
        recomputes, shards, streams = auto.plan.savings
    else:
        streams = may_stream and (config.stream_weights is True or weights_overflow(memory))
    if not streams:
        hold(model.variables)
    if shards and dist.accelerator == "tpu":
        raise UserError("strategy.shard_optimizer=true does not work on a TPU. Remove it.")

    stages, recomputed = None, []
    is_retry = bool(auto and auto.plan.attempt > 1)
    if streams:
        stages, recomputed = plan_streaming(memory, batches, is_retry), traced.recomputable
    elif config.batch_norm.mode == "batch" and trace.cuttable_norms and batches.is_split:
        recompute = None if config.recompute == "auto" and not recomputes else recomputes
        stages = plan_stages(memory, batches, recompute=recompute, is_retry=is_retry)
        # Stages compute the activations of a block with batch norm again in any case.
        norms = set(trace.cuttable_norms)
        blocks = traced.recomputable if recomputes else []
        recomputed = [block for block in blocks if norms.isdisjoint(block.layers)]
    elif recomputes:
        recomputed = required_blocks(model, trace)

    remarks = [traced.loss_scope.notice, padding_remark, _batch_norm_remark(config, traced, stages)]
    if stages and streams:
        remarks.append(streaming_remark(model, stages))
    if shards and not can_shard(dist):
        remarks.append("strategy.shard_optimizer=true does nothing with one replica.")

    order = ExampleOrder(
        size=data.train.size,
        plan=batches,
        steps_per_epoch=steps_per_epoch,
        seed=config.seed if config.dataset.shuffle else None,
        total_steps=total_steps,
        is_endless=data.train.is_endless,
    )
    padding = data.train.padding
    trimmed = padding if trimming else None
    jit, refused_by_xla = choose_xla(
        config, dist.accelerator, model, trace, batches.micro_batch_size, trimmed
    )
    tokens = TokenPlan(config, data, order, trimming, forward, dist, jit) if padding else None
    cutter = tokens.cutter if tokens else None
    sharing = choose_sharing(config, assembly, traced, dist.accelerator, jit, cutter, order)
    return Layout(
        traced=traced,
        dist=dist,
        order=order,
        total_steps=total_steps,
        tokens=tokens,
        jit=jit,
        jit_is_required=config.jit is True,
        refused_by_xla=refused_by_xla,
        may_pad_rows=assembly.ignores_padding
        and not forward.losses.couples_examples
        and ignores_padded_rows(model, trace),
        fast_layers=config.fast_layers,
        sharing=sharing,
        recomputed=recomputed,
        stages=stages,
        stream_weights=streams,
        shard_optimizer=shards and can_shard(dist),
        auto=auto,
        drift=drift,
        remarks=list(filter(None, remarks)),
    )


def _batch_norm_remark(config: Config, traced: TracedModel, stages: StagePlan | None) -> str | None:
    """Say what batch norm normalises by, if the model has any."""
    layers = all_layers(traced.forward.model)
    if not any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers):
        return None
    mode, trained = (
        config.batch_norm.mode,
        (*traced.trace.stateful_layers, *traced.forward.ghost_layers),
    )
    if not any(isinstance(layer, keras.layers.BatchNormalization) for layer in trained):
        reason = "batch_norm.mode=freeze" if mode == "freeze" else "its layers are frozen"
        return f"Batch norm uses its stored statistics ({reason})."
    unit = {
        "batch": "the whole batch",
        "ghost": f"groups of {counted(config.batch_norm.group_size, 'example')}",
    }.get(mode, "each micro-batch")
    remark = f"Batch norm normalises {unit} (batch_norm.mode={mode})."
    return f"{remark} {stages.describe()}" if stages else remark

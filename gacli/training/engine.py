"""Builds the step for a recipe and a layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.accumulator import Accumulator
from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch, Splitter
from gacli.accumulation.scoring import Scorer
from gacli.accumulation.step import Step
from gacli.accumulation.trace import trace_model
from gacli.accumulation.trimming import Trimming
from gacli.accumulation.update import Update
from gacli.assembly.build import Parts
from gacli.assembly.optimizer import build_optimizer, make_optimizer
from gacli.assembly.schedule import make_schedule
from gacli.assembly.weight_groups import weight_rates
from gacli.compat.compiled import build_compiled, give_loss_all_outputs
from gacli.compat.variables import start_average
from gacli.config.auto_plan import AutoPlan
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.data.base import Data
from gacli.errors import UserError
from gacli.library import GradientAccumulateModel, GradientAccumulateOptimizer
from gacli.pipeline.augment import Augmenter
from gacli.pipeline.augment.checks import check_mixable
from gacli.pipeline.blocks import InputPipeline, batch_spec
from gacli.pipeline.example_order import ExampleOrder
from gacli.pipeline.token_plan import TokenPlan, with_example_tokens
from gacli.strategies.context import DistributedContext
from gacli.tasks.logits.choice import set_chunks, traced_chunk
from gacli.training.auto_accumulation import AutoAccumulation
from gacli.training.compilation import (
    choose_xla,
    faster_layers,
    ignores_padding,
)
from gacli.training.noise_scale import noise_meter
from gacli.training.probes import ResolvedScope, layer_fault, resolve_loss_scope
from gacli.training.recomputation import required_blocks
from gacli.training.rehearsal import rehearsal
from gacli.training.sharding import sharded
from gacli.training.step_loop import StepLoop
from gacli.training.trimming.choice import choose_trimming


class Engine:
    """A run's step, and the `loop` that runs it. It makes variables.

    Construct it in `dist.strategy.scope()`. `notify` is told of the groups of weights, and if the
    step has to run without XLA. `auto_plan` is a plan for `accum_steps=auto` to try.
    """

    def __init__(
        self,
        config: Config,
        dist: DistributedContext,
        plan: BatchPlan,
        parts: Parts,
        notify: Callable[[str], None],
        auto_plan: AutoPlan | None = None,
    ) -> None:
        self._config, self._dist, self._notify = config, dist, notify
        split = parts.data.train
        plan = with_example_tokens(plan, parts.data)
        self.steps_per_epoch = plan.steps_per_epoch(split.size, config.dataset.drop_remainder)
        self.total_steps = config.total_steps(self.steps_per_epoch)

        self.compiled_model = compiled = _wrap_and_compile(config, plan, parts)
        self._spec = spec = model_spec(
            batch_spec(split, plan.micro_batch_size), parts.data.to_model_input
        )
        forward, self.loss_scope = make_forward(config, parts.model, compiled, parts.data)
        self.loss_variables = forward.losses.variables
        self.trace = trace_model(forward, spec)
        self._logits_chunk = traced_chunk(config, parts.model, parts.loss)
        self.layer_fault = layer_fault(forward, self.trace, parts.data)
        mixes = bool(self.trace.stateful_layers or self.layer_fault or self.loss_scope.fault)
        allowed, self._padding_notice = choose_trimming(
            config, parts.data, forward, parts.metrics, dist.accelerator, mixes
        )

        self.auto = None
        recomputes, shards = config.recompute is True, config.strategy.shard_optimizer is True
        if config.accum_steps == "auto":
            self.auto = AutoAccumulation(
                config, dist, parts.data, forward, self.trace, spec, allowed, self._logits_chunk
            ).choose(plan, auto_plan)
            plan = self.auto.plan.applied_to(plan)
            recomputes, shards = self.auto.plan.savings
        self.plan = plan
        if recomputes:
            forward.recomputed = required_blocks(parts.model, self.trace)
        self.update = self._build_update(parts, forward.weights, shards)
        build_compiled(compiled, spec)
        self._step, self.loop = self._build_step(parts, forward, allowed)

    def _build_update(self, parts: Parts, weights: list[keras.Variable], shards: bool) -> Update:
        config, optimizer = self._config, self.compiled_model.optimizer
        schedule = make_schedule(config.schedule, self.steps_per_epoch, self.total_steps)
        rates = weight_rates(config.optimizer, parts.saved_model, weights, self._notify)

        def build() -> Update:
            self.schedules = build_optimizer(config, optimizer, weights, schedule, rates)
            return _make_update(config, weights, optimizer)

        return sharded(build, config, self._dist, self._notify) if shards else build()

    def _build_step(
        self, parts: Parts, forward: Forward, allowed: Trimming | None
    ) -> tuple[Step, StepLoop]:
        config, dist, plan, split = self._config, self._dist, self.plan, parts.data.train
        order = ExampleOrder(
            size=split.size,
            plan=plan,
            steps_per_epoch=self.steps_per_epoch,
            seed=config.seed if config.dataset.shuffle else None,
            total_steps=self.total_steps,
        )
        self.examples_in = order.examples_in
        augmenter = Augmenter(config.dataset.augment, config.seed, parts.data, order)
        if augmenter.scores_two_targets:
            check_mixable(config.dataset.augment, forward, parts.data)

        def prepare(batch: MicroBatch, training: bool) -> MicroBatch:
            if training:
                return augmenter(batch)
            return batch._replace(x=parts.data.to_model_input(batch.x))

        trimmed = split.padding if allowed else None
        jit, xla_obstacle = choose_xla(
            config, dist.accelerator, parts.model, self.trace, plan.micro_batch_size, trimmed
        )
        on_cpu_xla = jit and dist.accelerator == "cpu"
        forward.faster_layers = partial(faster_layers, parts.model, on_cpu_xla)
        self.tokens, trimming, cutter = None, None, None
        if split.padding:
            self.tokens = tokens = TokenPlan(config, parts.data, order, allowed, forward, dist, jit)
            trimming, cutter = tokens.trimming, tokens.cutter
        pipeline = InputPipeline(*augmenter.source, dist, cutter=cutter)
        is_split = plan.is_split or (trimming and trimming.sorts)
        may_pad = ignores_padding(parts, self.trace) and not forward.losses.couples_examples
        step = Step(
            forward=forward,
            update=self.update,
            trace=self.trace,
            splitter=Splitter(
                share_size=pipeline.share_size,
                micro_batch_size=pipeline.micro_batch_size,
                jit=jit,
                pad=jit and not (pipeline.stays_on_host or trimming) and may_pad,
                trimming=trimming,
                inputs_on_host=pipeline.stays_on_host,
            ),
            accumulator=_accumulator(config, forward) if is_split else None,
            metrics=parts.metrics,
            prepare=prepare,
            noise=noise_meter(config, plan, forward, self.update),
        )
        return step, StepLoop(
            config,
            dist,
            step,
            pipeline,
            rehearsal=rehearsal(split, order, dist, cutter) if self.auto and cutter else None,
            xla_obstacle=xla_obstacle,
            notify=self._notify,
        )

    @property
    def jit(self) -> bool:
        return self._step.splitter.jit

    @property
    def scorer(self) -> Scorer:
        return self._step.scorer

    @property
    def layout(self) -> dict[str, Any]:
        """What each layout key came to, for `result.json`."""
        return {
            "jit": self.jit,
            "recompute": bool(self._step.forward.recomputed),
            "shard_optimizer": self.update.shards is not None,
            "trim_padding": bool(self.tokens and self.tokens.is_trimmed),
            "micro_batch_tokens": self.plan.micro_batch_tokens,
            "loss_chunk_tokens": self._logits_chunk and self._logits_chunk[0],
        }

    @property
    def notices(self) -> list[str]:
        """What the probes found, and what `accum_steps=auto` chose."""
        chosen = self.auto.notice if self.auto else None
        return [text for text in (self.loss_scope.notice, self._padding_notice, chosen) if text]

    def keep_stock_draws(self) -> None:
        """Let image layers and drop-path draw by themselves, as in a run that began that way."""
        step = self._step
        if step.forward.random.known_by_call:
            step.forward.random.known_by_call = []
            with self._dist.strategy.scope():
                self.trace = step.trace = trace_model(step.forward, self._spec)
            step.splitter = replace(step.splitter, pad=False)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Under EMA, swap the moving average in for the raw weights. Otherwise do nothing."""
        optimizer, weights = self.update.optimizer, self.update.weights
        if not self.update.uses_ema:
            yield
            return
        raw = [weight.numpy() for weight in weights]
        optimizer.finalize_variable_values(weights)
        yield
        for weight, value in zip(weights, raw, strict=True):
            weight.assign(value)

    def keep_averaged_weights(self) -> None:
        """`fit` ends by keeping the EMA of the model's weights, but not that of the loss's."""
        if self.loss_variables:
            self.update.optimizer.finalize_variable_values(self.update.weights)


def _wrap_and_compile(config: Config, plan: BatchPlan, parts: Parts) -> keras.Model:
    """The model whose `fit` runs, and which callbacks see."""
    model = parts.model
    if not model.trainable_weights:
        raise UserError("The model has no trainable weights. Freeze fewer layers.")
    optimizer = make_optimizer(config)
    if config.accumulation.name == "model":
        model = GradientAccumulateModel.wrap(model, plan.accum_steps, seed=config.seed)
    elif config.accumulation.name == "optimizer":
        optimizer = GradientAccumulateOptimizer(optimizer, plan.accum_steps)
    model.compile(optimizer, parts.loss, jit_compile=False, auto_scale_loss=False)
    return model


def model_spec(data_spec: tuple, to_model_input: Callable[[Any], Any]) -> tuple:
    """The spec of a batch as the model gets it, from that of a batch as it is stored."""
    x, *targets_and_weights = data_spec
    inputs = tf.function(to_model_input, autograph=False).get_concrete_function(x)
    spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, inputs.structured_outputs)
    return (spec, *targets_and_weights)


def make_forward(
    config: Config, model: keras.Model, compiled: keras.Model, data: Data
) -> tuple[Forward, ResolvedScope]:
    """`compiled` is `model` or its wrapper, compiled with the task's loss."""
    give_loss_all_outputs(compiled)
    set_chunks(config, model, compiled.loss)
    resolved = resolve_loss_scope(config, model, compiled, data)
    forward = Forward(
        model,
        compiled,
        seed=config.seed,
        batch_norm=config.batch_norm.mode,
        group_size=config.batch_norm.group_size,
        scopes=resolved.of_each_loss or [resolved.scope],
    )
    return forward, resolved


def _make_update(
    config: Config, weights: list[keras.Variable], optimizer: keras.Optimizer
) -> Update:
    clipping = config.adaptive_clipping
    update = Update.unwrapping(
        weights, optimizer, (clipping.clip_factor, clipping.eps) if clipping.enabled else None
    )
    start_average(update.optimizer, weights)
    return update


def _accumulator(config: Config, forward: Forward) -> Accumulator:
    if config.accumulation.name == "none":  # A replica may have no examples to add.
        return Accumulator([weight.shape for weight in forward.weights])
    if config.accumulation.name == "model":
        return forward.compiled.gradient_sums(forward.weights)
    return forward.compiled.optimizer.accumulator

"""Builds and checks all that a run needs, and restores it. It writes no file."""

import keras
import tensorflow as tf

from gacli.assembly.build import assemble
from gacli.assembly.schedule import Plateau
from gacli.assembly.variables import RunVariables
from gacli.config.auto_plan import AutoPlan
from gacli.config.batch import BatchPlan, plan_batches
from gacli.config.schema import Config
from gacli.messages import counted
from gacli.pipeline.heap import collecting_rarely
from gacli.runs.events import Channel, Notice, Started
from gacli.runs.folder import RunFolder
from gacli.strategies.context import DistributedContext
from gacli.tasks.metrics import metric_results
from gacli.training import consistency, memory, notices
from gacli.training.auto_settings import resolve_auto_settings
from gacli.training.callbacks import UserCallbacks, make_callbacks, refuse_unsettable_rate
from gacli.training.early_stopping import EarlyStopping
from gacli.training.engine import Engine
from gacli.training.layout_warnings import layout_warnings
from gacli.training.probes import probe_warnings
from gacli.training.profiler import Profiler
from gacli.training.resume import find_start


class Setup:
    """`auto_plan` is as for `Engine`."""

    def __init__(
        self,
        config: Config,
        dist: DistributedContext,
        folder: RunFolder,
        channel: Channel,
        auto_plan: AutoPlan | None,
    ) -> None:
        self._dist, self._folder, self._channel = dist, folder, channel
        self.config = config = resolve_auto_settings(config, dist)
        consistency.check_same_recipe(config, dist)
        plan = plan_batches(config, dist.replicas)
        with memory.catch_out_of_memory(memory.model_too_large(config)), collecting_rarely():
            self._build(plan, auto_plan)
            self._restore()

    def _build(self, plan: BatchPlan, auto_plan: AutoPlan | None) -> None:
        config, dist = self.config, self._dist
        keras.utils.set_random_seed(config.seed)
        keras.config.set_dtype_policy(config.precision)
        tf.config.experimental.enable_tensor_float_32_execution(config.tf32)
        if config.deterministic:
            tf.config.experimental.enable_op_determinism()
        kept_preset = self._folder.preset if self._folder.has_checkpoint() else None
        with dist.strategy.scope():
            self.parts = parts = assemble(config, self._notify, kept_preset)
            self.engine = engine = Engine(config, dist, plan, parts, self._notify, auto_plan)
        self.plan = engine.plan
        consistency.check_same_inputs(parts, dist)

        names = ["loss", *metric_results(parts.metrics)]
        of_whole_set = parts.whole_set_metrics
        names += [f"val_{name}" for name in (*names, *of_whole_set) if parts.data.validation]
        self.early_stopping = EarlyStopping(config.validation, names)
        on_plateau = config.schedule.name == "plateau"
        self.plateau = Plateau(config, engine.schedules, names) if on_plateau else None
        with dist.strategy.scope():
            callbacks = make_callbacks(config, self._folder.path, names, engine.steps_per_epoch)
        refuse_unsettable_rate(callbacks, engine.update.optimizer)
        self.callbacks = UserCallbacks(callbacks, is_chief=dist.is_chief)
        traces = self._folder.tensorboard if dist.is_chief else None
        self.profiler = Profiler(config.profile.steps, engine.total_steps, traces)
        frozen = parts.frozen_base(engine.trace.pass_state)
        self.variables = RunVariables(
            parts.model, engine.loss_variables, engine.update, parts.metrics, dist, frozen
        )
        bytes_per_example = engine.trace.bytes_per_example
        next_plan = engine.auto.next_plan if engine.auto else None
        self.memory = memory.StepMemory(
            config, self.plan, parts, bytes_per_example, dist, next_plan
        )

    def _restore(self) -> None:
        """Load the newest checkpoint, if there is one, and report how the run starts."""
        config, plan, parts, engine = self.config, self.plan, self.parts, self.engine
        start = find_start(self._folder, config, parts, engine.total_steps, self._dist)
        self.position, self.checkpoint = position, checkpoint = start.position, start.checkpoint
        self.resumed_from = position.step if checkpoint else None
        if checkpoint:
            self.variables.write(checkpoint)
            self.callbacks.append_to_logs()
        position.hashes_image_layers |= not checkpoint
        if not position.hashes_image_layers:
            engine.keep_stock_draws()
        warnings = layout_warnings(config, parts.model, engine.trace, plan.is_split)
        warnings += probe_warnings(engine.loss_scope, engine.layer_fault, position)
        position.split_invariant &= not warnings
        position.loss_scope = engine.loss_scope.scope

        split = (engine.tokens or plan).describe()
        sentence = f"{split}; {counted(engine.steps_per_epoch, 'step')} per epoch"
        attempt = engine.auto.plan.attempt if engine.auto else None
        self._channel.send(Started(sentence, position.step, engine.total_steps, attempt))
        opening = notices.opening(config, plan, parts.data, warnings)
        for notice in (*self._dist.notices, *start.notices, *opening):
            self._channel.send(notice)
        for text in engine.notices:
            self._notify(text)

    def _notify(self, text: str) -> None:
        self._channel.send(Notice(text))

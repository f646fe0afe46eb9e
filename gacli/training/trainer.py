"""The training loop: run steps, log, validate, synchronise the stop, checkpoint."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, Literal

from gacli.accumulation.update import StepReport
from gacli.assembly.position import check_final_model
from gacli.assembly.variables import weights_digest
from gacli.config.auto_plan import AutoPlan
from gacli.config.batch import ceil_div
from gacli.config.schema import Config
from gacli.errors import Diverged
from gacli.models.lora import changing_weights
from gacli.pipeline.heap import release_freed_memory
from gacli.runs.events import Channel, LoggedMetrics, Notice, Progress
from gacli.runs.folder import RunFolder
from gacli.scoring.evaluator import Evaluator
from gacli.strategies.context import DistributedContext
from gacli.tasks.metrics import metric_results
from gacli.training import memory, notices
from gacli.training.fit_adapter import Interrupted, run_through_fit
from gacli.training.held_out import score_held_out
from gacli.training.noise_scale import noise_verdict
from gacli.training.run_writer import RunWriter
from gacli.training.setup import Setup
from gacli.training.timers import Timers


class Trainer:
    """Starts the run in `folder`, or continues it from its newest checkpoint.

    `Setup` builds and checks everything, and the folder is written to only after that. `run`
    trains through Keras's `fit`, which calls the public methods below it in the order given.
    `auto_plan` is as for `Engine`.
    """

    def __init__(
        self,
        config: Config,
        dist: DistributedContext,
        folder: RunFolder,
        channel: Channel,
        *,
        auto_plan: AutoPlan | None = None,
    ) -> None:
        self._dist, self._folder, self._channel = dist, folder, channel
        self._setup = setup = Setup(config, dist, folder, channel, auto_plan)
        self._config, self._plan, self._parts = setup.config, setup.plan, setup.parts
        self._engine, self._callbacks = setup.engine, setup.callbacks
        self._position, self._checkpoint = setup.position, setup.checkpoint
        setup.checkpoint = None  # It is as large as the model, and is dropped once `fit` starts.
        self._writer = RunWriter(
            folder, self._config, dist, self._plan, self._parts, self._position
        )
        if self._writer.warning:
            channel.send(Notice(self._writer.warning, warning=True))
        self._timers = Timers(config.checkpoint.every_seconds)
        self._cleanup = ExitStack()
        self._steps_per_call = 1
        self._last_record: dict[str, Any] = {}
        self._last_scores: dict[str, float] = {}
        self._last_loss = float("nan")
        self._saved_digest: str | None = None

    def run(self) -> Literal["finished", "interrupted"]:
        engine = self._engine
        epochs = ceil_div(engine.total_steps, engine.steps_per_epoch)
        # With no step left, `fit` still applies the EMA and calls `on_train_end`.
        first = epochs if self._is_over else self._position.step // engine.steps_per_epoch
        self._write_result("running")
        try:
            with (
                memory.catch_out_of_memory(self._setup.memory.error),
                self._callbacks.saving_plain_model(self._parts.saved_model, engine),
            ):
                self._score_reference()
                run_through_fit(self, engine, self._callbacks.all, range(first, epochs))
                self.save_final_model()
            check_final_model(self._parts.model, self._position)
            self._finish_held_out()
        except Interrupted:
            self._writer.merge_best()
            self._write_result("interrupted")
            return "interrupted"
        except Diverged:
            self._writer.merge_best()
            self._writer.flush()
            self._write_result("failed")
            raise
        finally:
            self._setup.profiler.stop()
            engine.loop.close()
            self._cleanup.close()
        for notice in notices.closing(self._position, self._timers):
            self._channel.send(notice)
        if self._config.noise_scale:
            self._notify(noise_verdict(self._config, self._position))
        self._write_result("finished")
        return "finished"

    def _score_reference(self) -> None:
        if not self._checkpoint:
            evaluator = Evaluator(self._parts, self._engine.scorer, self._plan, self._dist)
            with self._timers.paused():
                evaluator.prepare_task(self._notify)

    def _finish_held_out(self) -> None:
        for notice in score_held_out(self._config, self._evaluator, self._folder, self._position):
            self._channel.send(notice)

    def restore_callbacks(self) -> None:
        """Callbacks reset their state in `on_train_begin`, so it is restored after that."""
        self._callbacks.write_state(self._position.callbacks, self._checkpoint or {})

    def begin_epoch(self) -> None:
        if self._step_is_multiple_of(self._engine.steps_per_epoch):
            self._position.epoch_loss_sum, self._position.epoch_examples = 0.0, 0
            for metric in self._parts.metrics:
                metric.reset_state()
        elif self._checkpoint:
            # On a resume in mid-epoch, `on_epoch_begin` has now run twice. Undo the second time.
            self._setup.variables.write(self._checkpoint)
            self.restore_callbacks()
        self._checkpoint = None

    def calls_of_epoch(self) -> Iterator[range]:
        """The steps of each call of `run_steps`. A call ends wherever something else is due."""
        config, engine = self._config, self._engine
        periods = (
            engine.steps_per_epoch,
            config.validation.every_steps,
            config.checkpoint.every_steps,
        )
        while True:
            step = self._position.step
            longest = 1 if self._callbacks.watch_batches else self._steps_per_call
            ends = [
                step + longest,
                engine.total_steps,
                *self._setup.profiler.boundaries_after(step),
            ]
            ends += [(step // period + 1) * period for period in periods if period]
            yield range(step, min(ends))
            if self._epoch_is_over:
                return

    def run_steps(self, steps: range) -> dict[str, float]:
        """Train, log each step, and validate if that is due. Returns the callbacks' logs."""
        position, timers = self._position, self._timers
        started, examples_before = time.monotonic(), position.examples
        self._setup.profiler.update(position.step)
        with self._setup.memory.explaining_segfault(self._channel):
            reports, input_seconds = self._engine.loop.run(steps)
        seconds = time.monotonic() - started
        for report in reports:
            self._log_step(report)
        examples, tokens = position.examples - examples_before, self._engine.tokens
        count = tokens.count(steps) if tokens else None
        timers.add_call(len(steps), examples, seconds, input_seconds, count)
        self._setup.profiler.update(position.step)
        speed = timers.examples_per_second
        self._channel.send(Progress(position.step, self._epoch, self._last_loss, speed))
        if self._step_is_multiple_of(self._config.validation.every_steps):
            self.score()
        return self._running_metrics() if self._callbacks.watch_batches else {}

    def _log_step(self, report: StepReport) -> None:
        position = self._position
        record = position.advance(report, self._engine.examples_in(position.step))
        if self._config.precision != "mixed_float16":
            del record["loss_scale"]
        if self._config.noise_scale:
            record["gradient_noise_scale"] = position.noise_scale
        self._last_record = {"epoch": self._epoch} | record
        if "skipped" not in record:
            self._last_loss = report.loss
        if "skipped" in record or self._step_is_multiple_of(self._config.log_every_steps):
            self._writer.log(position.step, self._last_record)

    def end_call(self) -> None:
        if self._epoch_is_over:
            return  # `end_epoch` follows, after the callbacks' `on_epoch_end`.
        interrupted, checkpoint_is_due = self._synchronise()
        if not self._is_over:  # If a callback has just stopped the run, `end_epoch` follows too.
            self._save_progress(interrupted, checkpoint_is_due)

    def score(self) -> dict[str, float]:
        """Log the epoch's running metrics, and validate if that is due. At most once a step."""
        position = self._position
        if position.scored_step == position.step:
            return self._last_scores
        position.scored_step = position.step
        every = self._config.validation.every_steps
        validates = every is None or self._step_is_multiple_of(every) or self._is_over
        with self._timers.paused():
            self._last_scores = scores = self._running_metrics()
            if validates:
                with self._engine.averaged_weights():
                    if self._parts.data.validation:
                        scores |= self._callbacks.with_test_hooks(self._validate)
                    if self._setup.early_stopping.observe(scores, position):
                        self._writer.save_best()
                if self._setup.plateau:
                    self._setup.plateau.observe(scores, position)
        position.metrics |= scores
        named = {"epoch_loss" if name == "loss" else name: value for name, value in scores.items()}
        speed = {"examples_per_second": self._timers.examples_per_second}
        self._writer.log(position.step, self._last_record | named | speed)

        logged = LoggedMetrics(position.step, self._epoch, dict(scores))
        self._channel.send(logged)
        if validates and not self._is_over:
            pruned = self._dist.is_chief and self._channel.should_prune(logged)
            if any(self._dist.all_gather(pruned)):
                position.stopped_early = "pruned by the search"
        return scores

    def _running_metrics(self) -> dict[str, float]:
        loss = self._position.epoch_loss_sum / (self._position.epoch_examples or float("nan"))
        return {"loss": loss} | metric_results(self._parts.metrics)

    def _validate(self) -> dict[str, float]:
        assert self._parts.data.validation
        with self._setup.memory.explaining_segfault(self._channel):
            scores = self._evaluator.score(self._parts.data.validation)
        return {f"val_{name}": value for name, value in scores.items()}

    @cached_property
    def _evaluator(self) -> Evaluator:
        """Made on first use, since only the first step shows whether XLA compiles the model."""
        evaluator = Evaluator(self._parts, self._engine.scorer, self._plan, self._dist)
        return self._cleanup.enter_context(closing(evaluator))

    def end_epoch(self) -> None:
        self._save_progress(*self._synchronise())

    def _synchronise(self) -> tuple[bool, bool]:
        """Agree with the other workers on whether to be interrupted, and whether to checkpoint.

        Any worker may stop the run. The chief's clock decides all that is timed.
        """
        model = self._engine.compiled_model
        votes = self._dist.all_gather(
            {
                "interrupt": self._channel.stop_requested(),
                "finish": bool(model.stop_training),
                "checkpoint": self._timers.checkpoint_is_due,
                "steps_per_call": self._timers.steps_per_call,
            }
        )
        self._steps_per_call = votes[0]["steps_per_call"]
        if any(vote["finish"] for vote in votes) and not self._is_over:
            self._position.stopped_early = "stopped by a callback"
        model.stop_training = self._is_over
        interrupted = any(vote["interrupt"] for vote in votes) and not self._is_over
        every = self._config.checkpoint.every_steps
        return interrupted, self._step_is_multiple_of(every) if every else votes[0]["checkpoint"]

    def _save_progress(self, interrupted: bool, checkpoint_is_due: bool) -> None:
        if checkpoint_is_due or interrupted or self._is_over:
            with self._timers.checkpointing():
                self._position.callbacks, arrays = self._callbacks.read_state()
                arrays |= self._setup.variables.read_metrics()
                self._writer.checkpoint(arrays, self._setup.variables)
                self._write_result("running")
        else:
            self._writer.flush()
        if interrupted:
            raise Interrupted

    def save_final_model(self) -> None:
        """Write model.keras. Called again, it does so only if a callback changed the weights."""
        digest = weights_digest(changing_weights(self._parts.model))
        if digest == self._saved_digest:
            return
        if self._saved_digest and self._parts.data.validation:
            self._position.metrics |= self._validate()
            self._notify("A callback replaced the last weights, so they were scored anew.")
        release_freed_memory()
        self._writer.save_final()
        self._writer.save_overlays(self._parts)
        self._saved_digest = digest

    def _write_result(self, status: str) -> None:
        self._writer.write_result(
            status,
            total_steps=self._engine.total_steps,
            steps_per_epoch=self._engine.steps_per_epoch,
            **self._engine.layout,
            resumed_from_step=self._setup.resumed_from,
            **self._timers.figures(),
        )

    def _notify(self, text: str) -> None:
        self._channel.send(Notice(text))

    @property
    def _is_over(self) -> bool:
        return self._position.step >= self._engine.total_steps or bool(self._position.stopped_early)

    @property
    def _epoch_is_over(self) -> bool:
        return self._is_over or self._step_is_multiple_of(self._engine.steps_per_epoch)

    @property
    def _epoch(self) -> int:
        return ceil_div(self._position.step, self._engine.steps_per_epoch)

    def _step_is_multiple_of(self, period: int | None) -> bool:
        return period is not None and self._position.step % period == 0

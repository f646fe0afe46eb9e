"""The step, fed with data and run several times a call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gacli.accumulation.update import Outcome, Report
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.runs.events import Notice
from gacli.strategies.team import Team
from gacli.training.assembly import Parts
from gacli.training.compilation import ignores_padding, wants_xla, xla_obstacle
from gacli.training.feed import Feed
from gacli.training.order import Order
from gacli.training.validation import Validation
from gacli.training.wrapping import make_step, wrap


class Engine:
    """Make it in the strategy's scope."""

    def __init__(self, config: Config, team: Team, plan: BatchPlan, parts: Parts) -> None:
        self.config, self.team, self.plan, self.parts = config, team, plan, parts
        self.notices: list[Notice] = []
        train, held_out = parts.data.train, parts.data.validation
        self.steps_per_epoch = plan.steps_per_epoch(train.size, config.dataset.drop_remainder)
        self.total_steps = config.total_steps(self.steps_per_epoch)
        order = Order(
            size=train.size,
            plan=plan,
            steps_per_epoch=self.steps_per_epoch,
            seed=config.seed if config.dataset.shuffle else None,
            total_steps=self.total_steps,
        )
        self.feed = Feed(train, order, team)
        self.model = wrap(config, plan, parts, self.total_steps)
        self.step = make_step(config, parts, self.model, self.feed)
        self.validation = held_out and Validation(self.step, held_out, plan, team)
        self._run_steps: Callable | None = None
        if wants_xla(config, team.accelerator, self.step.survey):
            self._use_xla(obstacle=xla_obstacle(parts.model, self.step.survey))

    def train(self, from_step: int, steps: int) -> tuple[list[Report], float]:
        """Run up to `steps` steps in one call. Also returns the seconds spent waiting for input."""
        is_first = self._run_steps is None
        self._run_steps = self._run_steps or self._graph(self.feed.iterate(from_step))
        try:
            reports, waited = self._run_steps(tf.constant(steps))
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            in_xla = "tf2xla" in error.message or "XLA" in error.message
            if not (is_first and in_xla and self.step.splitter.jit):
                raise
            self._use_xla(obstacle="this model")
            self._run_steps = None
            return self.train(from_step, steps)
        return [Report(*row) for row in reports.numpy().tolist()], float(waited)

    def _graph(self, next_shares: Callable[[], Any]) -> Callable:
        strategy = self.team.strategy

        def clock(after: Any) -> tf.Tensor:
            if self.config.deterministic:  # TensorFlow refuses to tell the time then.
                return tf.zeros((), tf.float64)
            with tf.control_dependencies(tf.nest.flatten(after, expand_composites=True)):
                return tf.timestamp()

        def one_step(done: tf.Tensor, _: tf.Tensor, reports: tf.TensorArray, waited: Any) -> tuple:
            asked = clock(after=done)
            with tf.control_dependencies([asked]):
                shares = next_shares()
            waited += clock(after=shares) - asked
            report = strategy.experimental_local_results(strategy.run(self.step, (shares,)))[0]
            diverged = report.outcome == float(Outcome.DIVERGED)
            return done + 1, diverged, reports.write(done, tf.stack(report)), waited

        def run_steps(steps: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            done, _, reports, waited = tf.while_loop(
                lambda done, diverged, *_: (done < steps) & ~diverged,
                one_step,
                (0, False, tf.TensorArray(tf.float32, steps), tf.zeros((), tf.float64)),
                parallel_iterations=1,
            )
            return reports.stack()[:done], waited

        return tf.function(run_steps, autograph=False)

    def _use_xla(self, obstacle: str | None) -> None:
        if obstacle and self.config.jit is True:
            raise UserError(f"XLA cannot compile {obstacle}. Set jit=false or jit=auto.")
        if obstacle:
            self.notices.append(Notice(f"XLA cannot compile {obstacle}, so the step runs without."))
        step, jit = self.step, obstacle is None
        pad = jit and not self.feed.stays_on_host and ignores_padding(self.parts, step.survey)
        step.splitter = replace(step.splitter, jit=jit, pad=pad)

    @contextmanager
    def weights_to_save(self) -> Iterator[None]:
        """Under EMA, put the average in the place of the raw weights for a while."""
        optimizer, weights = self.step.update.optimizer, self.step.update.weights
        # Before the first update there is no average.
        if not (optimizer.use_ema and optimizer.iterations.numpy()):
            yield
            return
        raw = [weight.numpy() for weight in weights]
        optimizer.finalize_variable_values(weights)
        yield
        for weight, value in zip(weights, raw, strict=True):
            weight.assign(value)

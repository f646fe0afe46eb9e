"""The graphs that train and validate: data → model → wrapper → step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation import GradientAccumulateModel, GradientAccumulateOptimizer
from gacli.accumulation.accumulator import Accumulator
from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batch import MicroBatch
from gacli.accumulation.objective import weight_penalty
from gacli.accumulation.replicas import all_sum
from gacli.accumulation.splitter import Splitter
from gacli.accumulation.step import Step
from gacli.accumulation.survey import survey
from gacli.accumulation.update import Outcome, Report, Update
from gacli.compat.compiled import build_compiled
from gacli.config.batch import BatchPlan
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.runs.events import Notice
from gacli.strategies.team import Team
from gacli.training.assembly import Parts
from gacli.training.augment import augmented, check_augmentable
from gacli.training.compilation import ignores_padding, xla_obstacle, xla_pays
from gacli.training.feed import Feed
from gacli.training.optimizer import make_optimizer
from gacli.training.order import Order
from gacli.training.state import metric_results, set_aside


class Engine:
    """Make it in the strategy's scope."""

    def __init__(self, config: Config, team: Team, plan: BatchPlan, parts: Parts) -> None:
        self.config, self.team, self.plan, self.parts = config, team, plan, parts
        self.notices: list[Notice] = []
        train, validation = parts.data.train, parts.data.validation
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
        check_augmentable(config.dataset.augment, self.feed.spec)
        self._validation_feed = None
        if validation is not None:
            steps = plan.steps_per_epoch(validation.size)
            in_turn = Order(size=validation.size, plan=plan, steps_per_epoch=steps, seed=None)
            self._validation_feed = Feed(validation, in_turn, team)

        self.model = self._wrap()
        self.step = self._make_step()
        self._shares: Any = None
        self._validation_shares: Any = None
        self._make_functions()

    def _wrap(self) -> keras.Model:
        """The compiled model whose `fit` runs."""
        model, optimizer = self.parts.model, make_optimizer(self.config, self.total_steps)
        if not model.trainable_weights:
            raise UserError("The model has no trainable weights. Freeze fewer layers.")
        if self.config.accumulation.name == "model":
            model = GradientAccumulateModel.wrap(
                model, self.plan.accum_steps, seed=self.config.seed
            )
        elif self.config.accumulation.name == "optimizer":
            optimizer = GradientAccumulateOptimizer(optimizer, self.plan.accum_steps)
        model.compile(optimizer, self.parts.loss, jit_compile=False, auto_scale_loss=False)
        self._input_spec = self._prepared_spec()
        build_compiled(model, self._input_spec)
        return model

    def _prepared_spec(self) -> tuple:
        x, *rest = self.feed.spec
        prepare = tf.function(self.parts.data.to_model_input, autograph=False)
        inputs = prepare.get_concrete_function(x).structured_outputs
        return (tf.nest.map_structure(tf.TensorSpec.from_tensor, inputs), *rest)

    def _make_step(self) -> Step:
        config, parts, clipping = self.config, self.parts, self.config.adaptive_clipping
        forward = Forward(
            parts.model,
            self.model,
            seed=config.seed,
            batch_norm=config.batch_norm.mode,
            group_size=config.batch_norm.group_size,
        )
        found = survey(forward, self._input_spec)
        jit = config.jit is True or (
            config.jit == "auto" and xla_pays(config, self.team.accelerator, found)
        )
        if jit and (obstacle := xla_obstacle(parts.model, found)):
            self._give_up_xla(obstacle)
            jit = False
        on_host = self.feed.stays_on_host

        def prepare(batch: MicroBatch, training: bool) -> Any:
            x = augmented(config.dataset.augment, config.seed, batch) if training else batch.x
            return parts.data.to_model_input(x)

        return Step(
            forward=forward,
            update=Update.unwrapping(
                parts.model.trainable_weights,
                self.model.optimizer,
                (clipping.clip_factor, clipping.eps) if clipping.enabled else None,
            ),
            survey=found,
            splitter=Splitter(
                micro_batch_size=self.plan.micro_batch_size,
                jit=jit,
                pad=jit
                and not on_host
                and ignores_padding(parts.model, parts.loss, parts.metrics, found),
                inputs_on_host=on_host,
            ),
            accumulator=self._accumulator(),
            metrics=parts.metrics,
            prepare=prepare,
        )

    def _accumulator(self) -> Accumulator | None:
        if not self.plan.is_split:
            return None
        if self.config.accumulation.name == "none":  # A replica may have no examples to add.
            return Accumulator([weight.shape for weight in self.model.trainable_weights])
        owner = self.model if self.config.accumulation.name == "model" else self.model.optimizer
        return owner.accumulator

    def _make_functions(self) -> None:
        self._train = tf.function(self._train_steps, autograph=False)
        self._score = tf.function(self._score_steps, autograph=False)

    def _give_up_xla(self, obstacle: str) -> None:
        if self.config.jit is True:
            raise UserError(f"XLA cannot compile {obstacle}. Set jit=false or jit=auto.")
        self.notices.append(Notice(f"XLA cannot compile {obstacle}, so the step runs without it."))

    def train(self, from_step: int, steps: int) -> tuple[list[Report], float]:
        """Run up to `steps` steps in one call. Also returns the seconds spent waiting for input."""
        is_first = self._shares is None
        if is_first:
            self._shares = self.feed.iterate(from_step)
        try:
            reports, waited = self._train(tf.constant(steps))
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            in_xla = "tf2xla" in error.message or "XLA" in error.message
            if not (is_first and in_xla and self.step.splitter.jit):
                raise
            self._give_up_xla("this model")
            self.step.splitter = replace(self.step.splitter, jit=False, pad=False)
            self._shares = None
            self._make_functions()
            return self.train(from_step, steps)
        return [Report(*row) for row in reports.numpy().tolist()], float(waited)

    def _train_steps(self, steps: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        strategy = self.team.strategy

        def clock(after: Any) -> tf.Tensor:
            if self.config.deterministic:  # TensorFlow refuses to tell the time then.
                return tf.zeros((), tf.float64)
            with tf.control_dependencies(tf.nest.flatten(after, expand_composites=True)):
                return tf.timestamp()

        def one_step(
            done: tf.Tensor, _: tf.Tensor, reports: tf.TensorArray, waited: tf.Tensor
        ) -> tuple:
            asked = clock(after=done)
            with tf.control_dependencies([asked]):
                share = self._shares()
            waited += clock(after=share) - asked
            report = strategy.experimental_local_results(strategy.run(self.step, (share,)))[0]
            diverged = report.outcome == float(Outcome.DIVERGED)
            return done + 1, diverged, reports.write(done, tf.stack(report)), waited

        done, _, reports, waited = tf.while_loop(
            lambda done, diverged, *_: (done < steps) & ~diverged,
            one_step,
            (0, False, tf.TensorArray(tf.float32, steps), tf.zeros((), tf.float64)),
            parallel_iterations=1,
        )
        return reports.stack()[:done], waited

    def validate(self) -> dict[str, float]:
        """Score the weights as they are on each validation example once."""
        if self._validation_feed is None:
            return {}
        if self._validation_shares is None:
            self._validation_shares = self._validation_feed.iterate()
        with set_aside(self.parts.metrics, self.team.strategy):
            sums, penalty = self._score()
            results = metric_results(self.parts.metrics)
        totals, counts = np.split(sums.numpy(), 2)
        divisors = np.where(
            self.step.survey.averaged_terms, counts, self._validation_feed.order.steps_per_epoch
        )
        loss = np.divide(totals, divisors, out=np.zeros_like(totals), where=divisors != 0).sum()
        return {
            f"val_{name}": value
            for name, value in ({"loss": float(loss + penalty)} | results).items()
        }

    def _score_steps(self) -> tuple[tf.Tensor, tf.Tensor]:
        assert self._validation_feed is not None
        strategy = self.team.strategy

        def one_step(done: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            scores = strategy.run(
                lambda share: all_sum(self.step.score(share)), (self._validation_shares(),)
            )
            return done + 1, sums + tf.cast(
                strategy.experimental_local_results(scores)[0], tf.float64
            )

        steps = self._validation_feed.order.steps_per_epoch
        start = (0, tf.zeros(2 * self.step.terms, tf.float64))
        _, sums = tf.while_loop(
            lambda done, _: done < steps, one_step, start, parallel_iterations=1
        )
        return sums, tf.cast(weight_penalty(self.step.update.weights), tf.float64)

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

"""Scores the weights on every validation example once, on the run's own layout."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import tensorflow as tf

from gacli.accumulation.objective import overall_loss
from gacli.accumulation.replicas import all_sum
from gacli.accumulation.step import Step
from gacli.config.batch import BatchPlan
from gacli.data.source import Split
from gacli.strategies.team import Team
from gacli.training.feed import Feed
from gacli.training.order import Order
from gacli.training.state import metric_results, set_aside


class Validation:
    def __init__(self, step: Step, split: Split, plan: BatchPlan, team: Team) -> None:
        self._step, self._strategy = step, team.strategy
        self._steps = plan.steps_per_epoch(split.size)
        in_turn = Order(size=split.size, plan=plan, steps_per_epoch=self._steps, seed=None)
        self._feed = Feed(split, in_turn, team)

    def __call__(self) -> dict[str, float]:
        step = self._step
        with set_aside(step.metrics, self._strategy):
            totals, counts = self._epoch().numpy().reshape(2, -1)
            results = metric_results(step.metrics)
        averaged, weights = step.survey.averaged_terms, step.update.weights
        loss = overall_loss(totals, counts, averaged, self._steps, weights)
        return {f"val_{name}": value for name, value in ({"loss": loss} | results).items()}

    @cached_property
    def _epoch(self) -> Callable[[], tf.Tensor]:
        """Each call takes exactly one epoch from one endless iterator."""
        next_shares = self._feed.iterate()

        def score(share: Any) -> tf.Tensor:
            return tf.cast(all_sum(self._step.score(share)), tf.float64)

        def one_step(done: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            scores = self._strategy.run(score, (next_shares(),))
            return done + 1, sums + self._strategy.experimental_local_results(scores)[0]

        def epoch() -> tf.Tensor:
            return tf.while_loop(
                lambda done, _: done < self._steps,
                one_step,
                (0, tf.zeros(2 * self._step.terms, tf.float64)),
                parallel_iterations=1,
            )[1]

        return tf.function(epoch, autograph=False)

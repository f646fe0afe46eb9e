"""`task=multi_output`: several named targets, each of which goes to a task of its own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from pydantic import ValidationError

from gacli.accumulation.batch_loss import in_dtype_of
from gacli.accumulation.probes.losses import find_scope
from gacli.compat.compiled import LossCall
from gacli.compat.layers import mask_of, with_metadata
from gacli.config.schema.tasks import SCHEMAS, MultiOutputConfig
from gacli.data.base import Data, DataInfo
from gacli.data.splits import target_chunks
from gacli.errors import UserError
from gacli.models.outputs import OutputSpec
from gacli.models.spec import Problem
from gacli.runs.predictions import Columns, PredictRequest
from gacli.tasks import make_task
from gacli.tasks.base import Decoded, Objective, Output, Task, TrainedModel
from gacli.tasks.metrics import TargetMean, broadcastable
from gacli.tasks.named_targets import NamedTargets
from gacli.tasks.objective import OfOutput, all_over_last_axes, known_targets, objective

SAMPLE_SIZE = 4


class MultiOutput(Task):
    config: MultiOutputConfig

    def __init__(self, config: MultiOutputConfig) -> None:
        super().__init__(config)
        self._task = cache(self._make_task)  # `record` asks for every example.

    @property
    def targets(self) -> NamedTargets:
        return NamedTargets(self.config)

    def fit(self, data: Data) -> Data:
        self._refuse_unused(set(data.info.output_tasks.values()))
        outputs, read = (
            dict(data.info.outputs or {}),
            cache(lambda: list(target_chunks(data.train))),
        )

        def targets_of(name: str) -> list[np.ndarray]:
            return [piece[name] for piece in read()]

        for name, kind in data.info.output_tasks.items():
            task = self._task(name, kind)
            with _about(name):
                weights = task.class_weights(data.info.of_output(name), partial(targets_of, name))
            if weights:
                outputs[name] = outputs[name] | {"class_weights": weights}
        return replace(data, info=replace(data.info, outputs=outputs))

    def _refuse_unused(self, kinds: set[str]) -> None:
        config = self.config
        has_names = any(isinstance(metric, str) for metric in config.metrics)
        asked = {
            "class_weights": config.class_weights,
            "label_smoothing": config.label_smoothing,
            "metrics": has_names,
        }
        for key, is_set in asked.items():
            if is_set and not any(SCHEMAS[kind].has_classes for kind in kinds):
                raise UserError(
                    f"task.{key} is for classes, but every target is read as numbers. Drop it, or "
                    "set task.outputs.NAME.task=classification."
                )

    def problem(self, info: DataInfo) -> Problem:
        outputs = {
            name: self._task(name, kind).problem(info.of_output(name))
            for name, kind in info.output_tasks.items()
        }
        return replace(super().problem(info), outputs=outputs)

    def outputs(self, spec: OutputSpec, problem: Problem) -> list[Output]:
        """The outputs in the model's order."""
        return [
            Output(
                task=self._task(name, problem.outputs[name].task),
                spec=one,
                problem=problem.outputs[name],
                name=name,
                index=index if spec.is_list else name,
            )
            for index, (name, one) in enumerate(spec.named.items())
        ]

    def objective(self, outputs: OutputSpec, problem: Problem) -> Objective:
        parts = [(one, self._objective_of(one)) for one in self.outputs(outputs, problem)]
        whole_set = [(one, part) for one, part in parts if part.score_whole_set]
        return Objective(
            loss={one.name: part.loss for one, part in parts},
            metrics=[OfOutput(metric, one) for one, part in parts for metric in part.metrics],
            score_whole_set=partial(_score_whole_set, whole_set) if whole_set else None,
            whole_set_metrics=tuple(
                one.prefixed(name) for one, part in whole_set for name in part.whole_set_metrics
            ),
            ignores_padding=all(part.ignores_padding for _, part in parts),
            notices=tuple(f"'{one.name}': {text}" for one, part in parts for text in part.notices),
        )

    def _objective_of(self, output: Output) -> Objective:
        assert output.name
        config, problem = output.task.config, output.problem
        has_classes, shape = output.task.config.has_classes, (SAMPLE_SIZE, *problem.target_shape)
        draws = np.random.default_rng(0).integers(0, 2, shape)
        targets = tf.constant(draws, tf.int32 if has_classes else tf.float32)
        with _about(output.name):
            own = objective(config, output.spec, problem, targets)
            predictions = tf.fill((SAMPLE_SIZE, *output.spec.shape), 0.5)
            try:
                scope = find_scope(LossCall(own.loss, 1, targets, predictions, None)).scope
            except ValueError as error:
                raise UserError(f"task.loss: {error}") from error
        # Else a price's squared error would drown out the loss of any other output.
        unit = 1 if config.loss else (problem.target_deviation or 1) ** 2
        factor = self.config.output(output.name).weight / unit
        if scope == "batch":
            return replace(own, loss=KnownRows(own.loss, factor, has_classes))
        logged = MeanLoss(KnownMean(own.loss, 1 / unit, has_classes))
        loss = KnownMean(own.loss, factor, has_classes)
        return replace(own, loss=loss, metrics=[logged, *own.metrics])

    def decode(self, outputs: Any, trained: TrainedModel) -> dict[str, tf.Tensor]:
        return {
            one.prefixed(name): tensor
            for one in self.outputs(trained.outputs, trained.problem)
            for name, tensor in one.task.decode(outputs[one.index], _only(one, trained)).items()
        }

    def columns(self, decoded: Decoded, trained: TrainedModel, request: PredictRequest) -> Columns:
        columns: Columns = {}
        probabilities: Columns = {}
        for one in self.outputs(trained.outputs, trained.problem):
            names = ("predictions", "probabilities", "labels")
            own = {name: decoded[key] for name in names if (key := one.prefixed(name)) in decoded}
            fields = one.task.columns(own, _only(one, trained), request)
            by_class = fields.pop("probabilities", {})
            probabilities |= {f"{one.name}={name}": value for name, value in by_class.items()}
            (_, prediction), *rest = fields.items()
            columns |= {str(one.name): prediction} | {f"{one.name}_{k}": v for k, v in rest}
        return columns | {"probabilities": probabilities} if probabilities else columns

    def _make_task(self, name: str, kind: str) -> Task:
        try:
            return make_task(self.config.task_of(name, kind))
        except ValidationError as error:
            detail = error.errors()[0]
            if detail["type"] == "extra_forbidden":
                raise UserError(
                    f"task.outputs.{name}.{detail['loc'][0]} does not apply to '{name}', whose "
                    f"task is {kind}. Drop it, or set task.outputs.{name}.task."
                ) from error
            with _about(name):
                raise UserError(detail["msg"].removeprefix("Value error, ")) from error


TASK = MultiOutput


@contextmanager
def _about(name: str) -> Iterator[None]:
    """Make an error of one output's task name the output, and that output's keys."""
    try:
        yield
    except UserError as error:
        keys = r"\btask(?=\.(loss|metrics|class_weights|label_smoothing)\b|=)"
        text = re.sub(keys, lambda m: f"task.outputs.{name}" + ".task" * (not m[1]), str(error))
        raise UserError(f"The output '{name}': {text}") from error


def _only(output: Output, trained: TrainedModel) -> TrainedModel:
    return replace(trained, problem=output.problem, outputs=output.spec)


def _score_whole_set(
    parts: list[tuple[Output, Objective]], targets: Any, predictions: Any
) -> dict[str, float]:
    return {
        one.prefixed(name): score
        for one, part in parts
        if part.score_whole_set
        for name, score in part.score_whole_set(*one.pick(targets, predictions)).items()
    }


class _OutputLoss(keras.losses.Loss):
    def __init__(self, loss: keras.losses.Loss, factor: float, has_classes: bool) -> None:
        super().__init__(name=loss.name, reduction=loss.reduction)
        self.loss, self.factor, self.has_classes = loss, factor, has_classes


class KnownMean(_OutputLoss):
    """`factor` times a loss that is a mean over examples, which is over the known targets."""

    loss_scope = "example"

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        targets, known = known_targets(y_true, self.has_classes)
        values = self.loss.call(targets, y_pred)
        mask = all_over_last_axes(known, max(values.shape.rank, 1))
        if (own := mask_of(values)) is not None:
            mask = broadcastable(mask, own) & tf.cast(own, tf.bool)
        return with_metadata(values * self.factor, mask=mask)


class KnownRows(_OutputLoss):
    """`factor` times a loss of the whole batch, which gets the rows whose targets are known."""

    loss_scope = "batch"

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        targets, known = known_targets(y_true, self.has_classes)
        known = all_over_last_axes(known, 1)
        # Most losses are NaN on no rows at all, so then it gets every row and counts for nothing.
        any_known = tf.reduce_any(known)
        arguments = (targets, y_pred, sample_weight)
        rows = [
            one if one is None else tf.boolean_mask(one, known | ~any_known) for one in arguments
        ]
        factor = self.factor * tf.cast(any_known, tf.float32)
        return tf.math.multiply_no_nan(tf.cast(self.loss(*rows), tf.float32), factor)


class MeanLoss(TargetMean):
    def __init__(self, loss: KnownMean) -> None:
        super().__init__(name="loss")
        self.loss = loss

    def score(self, targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        values = self.loss.call(*in_dtype_of(self.loss, (targets, outputs)))
        mask = broadcastable(mask_of(values), values)
        return values, tf.broadcast_to(mask, tf.shape(values)) if values.shape.rank else mask

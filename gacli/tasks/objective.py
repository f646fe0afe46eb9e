"""The loss and metrics of a task: its own, and the user's."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.objective import loss_variables
from gacli.compat.variables import restoring
from gacli.config.schema.section import Target
from gacli.config.schema.tasks import IGNORED_LABEL, TaskConfig
from gacli.errors import UserError
from gacli.models.instantiate import describe, instantiate, resolved
from gacli.models.outputs import OutputMismatch, OutputSpec
from gacli.models.spec import Problem
from gacli.tasks import make_task
from gacli.tasks.base import Objective, Output
from gacli.tasks.keras_metrics import adapted
from gacli.tasks.metrics import metric_results

# What a record of metrics.jsonl holds already.
RESERVED_NAMES = {
    *("step", "epoch", "loss", "epoch_loss", "learning_rate", "gradient_norm"),
    *("loss_scale", "skipped", "skipped_steps", "examples_per_second"),
}


class FunctionLoss(keras.losses.Loss):
    def __init__(self, function: Callable[..., tf.Tensor], name: str) -> None:
        super().__init__(name=name)
        self.function = function
        self.loss_scope = getattr(getattr(function, "func", None), "loss_scope", None)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self.function(y_true, y_pred)


def objective(task: TaskConfig, outputs: OutputSpec, problem: Problem, targets: Any) -> Objective:
    """The task's objective with the user's loss and metrics, which are tried on `targets`."""
    if outputs.named:  # That task comes back here for each output.
        return make_task(task).objective(outputs, problem)
    given = {index: one for index, one in enumerate(task.metrics) if isinstance(one, Target)}
    try:
        own = make_task(task).objective(outputs, problem)
    except OutputMismatch as mismatch:
        if task.loss is None or len(given) < len(task.metrics):
            raise
        notice = f"The task's own metric is left out, since it does not fit. {mismatch}"
        own = Objective(loss=None, metrics=[], notices=(notice,))
    if not (task.loss or given):  # A language model's sample of outputs would take gigabytes.
        return own
    rows = len(tf.nest.flatten(targets)[0])
    predictions = tf.fill((rows, *outputs.shape), 0.5)
    loss = users_loss(task.loss, outputs, targets, predictions) if task.loss else own.loss
    metrics, own_names = list(own.metrics), (*metric_results(own.metrics), *own.whole_set_metrics)
    for index, config in given.items():
        key = f"task.metrics.{index}"
        metric = from_target(config, key, keras.metrics.Metric, keras.metrics.MeanMetricWrapper)
        if own.head:
            labels = math.prod(problem.target_shape)
            metric = adapted(metric, own.head, problem.classes or 2, labels, key)
        try_metric(metric, key, targets, predictions)
        if metric.name in {*RESERVED_NAMES, *own_names, *(other.name for other in metrics)}:
            raise UserError(f"{key}: the name '{metric.name}' is taken. Give it another `name`.")
        metrics.append(metric)
    # The user's code may mix a batch's rows, so it never gets padding.
    return replace(own, loss=loss, metrics=metrics, ignores_padding=False)


def users_loss(
    config: Target, outputs: OutputSpec, targets: Any, predictions: tf.Tensor
) -> keras.losses.Loss:
    loss = from_target(config, "task.loss", keras.losses.Loss, FunctionLoss)
    declared = inspect.signature(config.locate()).parameters.get("from_logits")
    from_logits = config.arguments.get("from_logits", declared.default) if declared else None
    if from_logits is not None and from_logits == bool(outputs.activation):
        returns = f"probabilities, from a {outputs.activation}" if outputs.activation else "logits"
        raise UserError(
            f"task.loss has from_logits={str(from_logits).lower()}, but the model returns "
            f"{returns}. Set task.loss.from_logits={str(not from_logits).lower()}."
        )
    # This call also makes any weights that the loss builds on first use.
    with restoring(loss_variables(loss)):
        attempt("task.loss", predictions, lambda: loss(targets, predictions))
    return loss


def try_metric(metric: keras.Metric, key: str, targets: Any, predictions: tf.Tensor) -> None:
    state = [tf.zeros(variable.shape, variable.dtype) for variable in metric.variables]
    # Stateless, since under a strategy only a replica may update the metric's variables.
    attempt(
        key,
        predictions,
        lambda: metric.stateless_update_state(state, targets, predictions, sample_weight=None),
    )


def from_target(config: Target, key: str, kind: type, wrap: Callable[..., Any]) -> Any:
    """An instance of `kind`, from its class, from a factory, or around a plain function."""
    function = config.locate()
    if inspect.isfunction(function) and takes_targets_and_outputs(function, config.arguments):
        arguments = resolved(config.arguments, key)
        name = arguments.pop("name", function.__name__)
        return wrap(functools.partial(function, **arguments), name=name)
    made = instantiate(config, key)
    if not isinstance(made, kind):
        raise UserError(
            f"{key}: {config.target} gave {type(made).__name__}. Name a Keras {kind.__name__}, "
            "or a function of (y_true, y_pred)."
        )
    return made


def takes_targets_and_outputs(function: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    first = list(inspect.signature(function).parameters.values())[:2]
    return len(first) == 2 and all(
        parameter.default is parameter.empty and parameter.name not in arguments
        for parameter in first
    )


def attempt(key: str, predictions: tf.Tensor, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        raise UserError(
            f"{key} fails on the data's labels and the model's outputs, of shape "
            f"{tuple(predictions.shape[1:])} per example. {describe(error)}"
        ) from error


class OfOutput(keras.metrics.Metric):
    """Gives `metric` one output, and puts the output's name before its own."""

    def __init__(self, metric: keras.metrics.Metric, output: Output) -> None:
        super().__init__(name=output.prefixed(metric.name))
        self.metric, self.output = metric, output

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        targets, outputs = self.output.pick(y_true, y_pred)
        if targets.dtype.is_floating:
            targets, known = known_targets(targets, has_classes=False)
            counted = all_over_last_axes(known, 1)
        else:  # Metrics of classes leave out each label of -1 by themselves.
            counted = ~all_over_last_axes(targets == IGNORED_LABEL, 1)
        weights = tf.cast(counted, tf.float32)
        if sample_weight is not None:
            weights *= tf.cast(sample_weight, tf.float32)
        self.metric.update_state(targets, outputs, sample_weight=weights)

    def result(self) -> Any:
        result = self.metric.result()
        if not isinstance(result, dict):
            return result
        return {self.output.prefixed(name): value for name, value in result.items()}


def known_targets(targets: tf.Tensor, has_classes: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """The targets with a harmless value for each missing one, and whether each is known."""
    known = targets != IGNORED_LABEL if has_classes else ~tf.math.is_nan(targets)
    return tf.where(known, targets, tf.cast(0 if has_classes else 1, targets.dtype)), known


def all_over_last_axes(flags: tf.Tensor, rank: int) -> tf.Tensor:
    return tf.reduce_all(flags, axis=list(range(rank, flags.shape.rank)))

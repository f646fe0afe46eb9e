"""The optimizer, with its learning-rate schedule and its groups of weights."""

from collections.abc import Sequence

import keras

from gacli.assembly.schedule import Schedule
from gacli.compat.optimizer_groups import Rates, set_rates
from gacli.compat.optimizer_tracing import share_traces
from gacli.compat.variables import leaf_optimizers
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.models.instantiate import resolved


def make_optimizer(config: Config) -> keras.Optimizer:
    """The optimizer to compile the model with. `build_optimizer` gives it its schedule."""
    target, arguments = config.optimizer.target, resolved(config.optimizer.arguments, "optimizer")
    if isinstance(arguments.get("learning_rate"), int):  # Keras refuses 1 for 1.0.
        arguments["learning_rate"] = float(arguments["learning_rate"])
    try:
        optimizer = config.optimizer.locate()(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer: {target} refuses its arguments: {error}") from error
    if not isinstance(optimizer, keras.Optimizer):
        raise UserError(
            f"optimizer: {target} gave {type(optimizer).__name__}, not a Keras optimizer."
        )
    _refuse_own_accumulation(optimizer, target)
    if config.precision == "mixed_float16":
        return keras.optimizers.LossScaleOptimizer(optimizer)
    return optimizer


def build_optimizer(
    config: Config,
    wrapped: keras.Optimizer,
    weights: Sequence[keras.Variable],
    schedule: Schedule,
    rates: Sequence[tuple[keras.Variable, Rates]],
) -> list[Schedule]:
    """Make its variables, and then its schedules: a MultiOptimizer chooses its parts in `build`."""
    target = config.optimizer.target
    try:
        wrapped.build(weights)
    except ValueError as error:
        raise UserError(f"optimizer: {target} does not fit the model: {error}") from error
    optimizer = getattr(wrapped, "inner_optimizer", wrapped)
    _refuse_own_accumulation(optimizer, target)
    for leaf in leaf_optimizers(optimizer):
        share_traces(leaf)
        if rates:
            set_rates(leaf, rates)
    if not config.schedule.sets_rate:
        return []  # A plain rate stays a variable, which callbacks can set.
    schedules = []
    for leaf in leaf_optimizers(optimizer):
        if not isinstance(leaf.learning_rate, keras.Variable):
            raise UserError(
                f"optimizer: {type(leaf).__name__} has a learning-rate schedule of its own, which "
                "`schedule` would replace. Give it a number, or use schedule=constant with no "
                "warm-up."
            )
        given = config.optimizer.arguments.get("learning_rate") if leaf is optimizer else None
        peak = float(given or leaf.learning_rate.numpy())
        schedules.append(schedule.for_optimizer(leaf, peak))
        leaf.learning_rate = schedules[-1]
    return schedules


def _refuse_own_accumulation(optimizer: keras.Optimizer, target: str) -> None:
    for leaf in leaf_optimizers(optimizer):
        scales = hasattr(leaf, "inner_optimizer") or leaf.loss_scale_factor
        if scales or leaf.gradient_accumulation_steps:
            raise UserError(
                f"optimizer: {target} accumulates or scales the loss by itself. Give the plain "
                "optimizer, and set accum_steps or precision."
            )

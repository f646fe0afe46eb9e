"""The optimizer, with its learning rate, its schedule and its groups of weights."""

from collections.abc import Sequence

import keras

from gacli.assembly.build import Assembly
from gacli.assembly.schedule import Schedule
from gacli.compat.layers import sublayers
from gacli.compat.optimizer_groups import Rates, set_rates
from gacli.compat.optimizer_tracing import share_traces
from gacli.compat.variables import leaf_optimizers
from gacli.config.learning_rate import default_rate, has_auto_rate, with_rate
from gacli.config.schema import Config
from gacli.errors import UserError
from gacli.models.instantiate import resolved


def resolve_learning_rate(config: Config, assembly: Assembly) -> tuple[Config, str | None]:
    """Replace `optimizer.learning_rate=auto` by a number, and say what the rate is."""
    if not has_auto_rate(config):
        rate = config.optimizer.arguments.get("learning_rate")
        return config, f"The learning rate is {rate:g}." if isinstance(rate, int | float) else None
    rate, job = default_rate(
        config,
        reads_text=assembly.data.info.vocabulary_size is not None,
        trains_base=config.task.scores_tokens or not _has_frozen_base(assembly.saved_model),
    )
    return with_rate(config, rate), f"The learning rate is {rate:g}, the default for {job}."


def _has_frozen_base(model: keras.Model) -> bool:
    """Whether the weights that train are those of the last layer, or lie outside the backbone."""
    layers = [layer for layer in sublayers(model) if layer.weights]
    backbones = [layer for layer in layers if "backbone" in layer.name]
    if backbones:
        return not any(backbone.trainable_weights for backbone in backbones)
    head = layers[-1] if layers and isinstance(layers[-1], keras.layers.Dense) else None
    is_adapted = head is not None and bool(sublayers(head))
    in_head = set(map(id, head.weights)) if head and not is_adapted else set()
    return all(id(weight) in in_head for weight in model.trainable_weights)


def make_optimizer(config: Config) -> keras.Optimizer:
    """The optimizer to compile the model with. `build_optimizer` gives it its schedule."""
    target, arguments = config.optimizer.target, resolved(config.optimizer.arguments, "optimizer")
    if has_auto_rate(config):  # Keras's default, where `resolve_learning_rate` has not run.
        del arguments["learning_rate"]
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
    """Build the optimizer, then its schedules, since a MultiOptimizer chooses its parts late."""
    target = config.optimizer.target
    try:
        wrapped.build(weights)
    except ValueError as error:
        raise UserError(f"optimizer: {target} does not fit the model: {error}") from error
    optimizer = getattr(wrapped, "inner_optimizer", wrapped)
    _refuse_own_accumulation(optimizer, target)
    for leaf in leaf_optimizers(optimizer):
        if config.fast_layers:
            share_traces(leaf, may_compile=config.jit is not False)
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
        peak = float(given if isinstance(given, int | float) else leaf.learning_rate.numpy())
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

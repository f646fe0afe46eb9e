"""Makes the model wrapper's step from its first batch, and warns of what will not be exact."""

from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from gacli.accumulation.forward import Forward
from gacli.accumulation.layers.synchronized_norm import synchronized_layers
from gacli.accumulation.micro_batches import rows_of
from gacli.accumulation.objective import Losses, LossScope
from gacli.accumulation.probes.losses import find_scopes, known_scope
from gacli.accumulation.trace import observe_model, trace_model
from gacli.accumulation.update import Update
from gacli.compat.strategy import (
    move_optimizer,
    scope_of,
    separate_collective_keys,
    strategy_of_weights,
)
from gacli.compat.wrapper import is_symbolic
from gacli.library import notices
from gacli.library.one_pass import OnePassStep
from gacli.library.two_pass import TwoPassStep

if TYPE_CHECKING:
    from gacli.library.model import GradientAccumulateModel


def loss_scopes(
    wrapper: "GradientAccumulateModel", batch: Any, assumed: LossScope | None
) -> list[LossScope]:
    """The scope of each compiled loss. `batch` is one replica's part."""
    losses = Losses(wrapper).objects
    if assumed:
        return [assumed] * len(losses)
    if wrapper.loss_scope != "auto":
        return [wrapper.loss_scope] * len(losses)
    if not is_symbolic(batch):
        return [finding.scope for finding in find_scopes(wrapper.model, wrapper, batch)]
    _, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    findings = [known_scope(loss, y, sample_weight) for loss in losses]
    if not all(findings):
        notices.warn(
            "A loss cannot be probed inside a `tf.function`, so it is taken to be a mean over "
            "examples. If it is one, pass loss_scope='example'. If not, call `fit` or "
            "`train_on_batch` in place of `train_step`."
        )
    return [finding.scope if finding else "example" for finding in findings]


def may_be_means(wrapper: "GradientAccumulateModel", batch: Any) -> bool:
    """Whether the probe finds no loss that couples examples, though it may be in doubt."""
    findings = find_scopes(wrapper.model, wrapper, batch)
    return all(finding.scope == "example" or finding.may_be_mean for finding in findings)


def make_step(
    wrapper: "GradientAccumulateModel", batch: Any, scopes: list[LossScope]
) -> OnePassStep | TwoPassStep:
    """`wrapper` is built, and `batch` is one replica's part."""
    strategy = wrapper.distribute_strategy
    replicas = strategy.num_replicas_in_sync
    with scope_of(strategy):
        strategy_of_weights(wrapper.weights)  # Refuses weights from another scope.
    move_optimizer(wrapper.optimizer, strategy)
    separate_collective_keys(strategy)

    with tf.init_scope(), scope_of(strategy):
        forward = Forward(
            wrapper.model,
            wrapper,
            seed=wrapper.seed,
            batch_norm=wrapper.batch_norm,
            group_size=wrapper.group_size,
            scopes=scopes,
        )
        if wrapper.run_eagerly and not is_symbolic(batch):
            trace = observe_model(forward, batch)
        else:
            trace = trace_model(forward, keras.tree.map_structure(_spec_of, batch))
        clipping = (wrapper.clip_factor, wrapper.eps) if wrapper.use_agc else None
        update = Update.unwrapping(wrapper.trainable_weights, wrapper.optimizer, clipping)
        spans_replicas = replicas > 1 and wrapper.batch_norm == "keep"
        synchronized = synchronized_layers(wrapper.model) if spans_replicas else []

        is_split = wrapper.accum_steps * replicas > 1
        kind = TwoPassStep if is_split and forward.losses.couples_examples else OnePassStep
        step = kind(forward, update, trace, synchronized)

    if not update.weights:
        notices.warn("The model does not have any trainable weights.")
    notices.warn_of_untrained_loss_weights(forward.losses)
    if is_split:
        notices.warn_of_stateful_layers(
            trace, exact=synchronized if wrapper.accum_steps == 1 else []
        )
    if kind is TwoPassStep:
        notices.warn_of_unrepeatable_draws(trace)
    if is_split and not is_symbolic(batch):
        ghost = wrapper.batch_norm == "ghost"
        sizes = [wrapper.group_size if ghost else one.group_size for one in forward.ghost_layers]
        notices.warn_of_cut_groups(sizes, int(rows_of(batch)))
        notices.warn_of_mixing(forward, trace, batch)
    return step


def _spec_of(part: Any) -> tf.TypeSpec | None:
    return None if part is None else tf.type_spec_from_value(part)

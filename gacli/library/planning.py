"""Makes the model wrapper's step from its first batch, and checks that it will be exact."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.forward import Forward
from gacli.accumulation.layers.synchronized_norm import synchronized_layers
from gacli.accumulation.objective import Losses, LossScope
from gacli.accumulation.probes.losses import find_scopes, known_scope
from gacli.accumulation.trace import ModelTrace, observe_model, trace_model
from gacli.accumulation.update import Update
from gacli.compat.strategy import (
    move_optimizer,
    scope_of,
    separate_collective_keys,
    strategy_of_weights,
)
from gacli.compat.wrapper import ModelWrapper, is_symbolic
from gacli.library import drift
from gacli.library.in_stages import StagedStep
from gacli.library.one_pass import OnePassStep
from gacli.library.two_pass import TwoPassStep

Result = TypeVar("Result")
# The size of a stand-in batch along any axis whose own is unknown.
STAND_IN_SIZE = 4


def loss_scopes(wrapper: ModelWrapper, batch: Any) -> list[LossScope]:
    """The scope of each compiled loss. `batch` is one replica's part."""
    losses = Losses(wrapper).objects
    if wrapper.loss_scope != "auto":
        return [wrapper.loss_scope] * len(losses)
    _, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    known = [known_scope(loss, y, sample_weight) for loss in losses]
    if all(known):
        return [finding.scope for finding in known if finding]

    def probe(data: Any) -> list[LossScope]:
        if data is None:
            raise ValueError(
                "A loss cannot be probed on such batches inside a `tf.function`. If it is a mean "
                "over examples, pass loss_scope='example'. If not, call `fit` or `train_on_batch`."
            )
        return [finding.scope for finding in find_scopes(wrapper.model, wrapper, data)]

    return _eagerly(probe, batch)


def make_step(
    wrapper: ModelWrapper, batch: Any, scopes: list[LossScope]
) -> OnePassStep | TwoPassStep | StagedStep:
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
            trace, has_fixed_size = observe_model(forward, batch), False
        else:
            trace, has_fixed_size = _trace(forward, batch)
        clipping = (wrapper.clip_factor, wrapper.eps) if wrapper.use_agc else None
        update = Update.unwrapping(wrapper.trainable_weights, wrapper.optimizer, clipping)
        spans_replicas = replicas > 1 and wrapper.batch_norm == "keep"
        synchronized = synchronized_layers(wrapper.model) if spans_replicas else []

        is_split = wrapper.accum_steps * replicas > 1
        arguments = forward, update, trace, synchronized, has_fixed_size
        step: OnePassStep | TwoPassStep | StagedStep
        if is_split and wrapper.batch_norm == "batch" and trace.cuttable_norms:
            step = StagedStep(*arguments, place=wrapper.activation_store)
        elif is_split and forward.losses.couples_examples:
            step = TwoPassStep(*arguments)
        else:
            step = OnePassStep(*arguments)

    if is_split:
        ghost = wrapper.batch_norm == "ghost"
        sizes = [wrapper.group_size if ghost else one.group_size for one in forward.ghost_layers]
        of_norms = drift.batch_norm_reasons(trace, wrapper.batch_norm, sizes, _static_rows(batch))
        options = {
            "allow_drift": wrapper.allow_drift,
            "probe_losses": wrapper.loss_scope == "example",
        }
        _eagerly(partial(drift.check_split, forward, trace, list(of_norms), **options), batch)
        if wrapper.batch_norm == "keep":
            exact = synchronized if wrapper.accum_steps == 1 else []
            drift.warn_of_kept_norms([one for one in trace.stateful_layers if one not in exact])
    if not update.weights:
        drift.warn("The model does not have any trainable weights.")
    if paths := [variable.path for variable in forward.losses.variables if variable.trainable]:
        drift.warn(
            "As in plain Keras, `fit` trains only the model's weights, and not the loss's "
            f"({drift.listed(paths)}). To train one, make it an attribute of the model before "
            "`compile`. Otherwise set its `trainable` to False."
        )
    return step


def _trace(forward: Forward, batch: Any) -> tuple[ModelTrace, bool]:
    """Trace a pass, and say whether it needs to know the size of its batch."""
    spec, rows = keras.tree.map_structure(_spec_of, batch), _static_rows(batch)
    try:
        return trace_model(forward, spec), False
    except Exception:  # Code that reads `x.shape[0]` may raise anything on None.
        if rows is None:
            raise
    return trace_model(forward, spec, rows), True


def _static_rows(batch: Any) -> int | None:
    x, _, _ = keras.utils.unpack_x_y_sample_weight(batch)
    return next(part for part in keras.tree.flatten(x) if part is not None).shape[0]


def _eagerly(probe: Callable[[Any], Result], batch: Any) -> Result:
    """Run `probe` on the batch or, inside a custom loop's `tf.function`, on a stand-in for it."""
    if not is_symbolic(batch):
        return probe(batch)
    # A new thread executes eagerly. So does `tf.init_scope`, but no tape records in there.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: probe(_stand_in(batch))).result()


def _stand_in(batch: Any) -> Any:
    """Make random values in the batch's form, or return None if that is not dense numbers."""
    parts = [part for part in keras.tree.flatten(batch) if part is not None]
    if not all(isinstance(part, tf.Tensor) and part.dtype != tf.string for part in parts):
        return None
    generator = np.random.default_rng(0)

    def drawn(part: tf.Tensor | None) -> tf.Tensor | None:
        if part is None:
            return None
        # Values from 0 to 1 are valid as labels, tokens, probabilities and weights.
        values = generator.random([size or STAND_IN_SIZE for size in part.shape])
        return tf.cast(values if part.dtype.is_floating else values.round(), part.dtype)

    return keras.tree.map_structure(drawn, batch)


def _spec_of(part: Any) -> tf.TypeSpec | None:
    return None if part is None else tf.type_spec_from_value(part)

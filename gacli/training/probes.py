"""Runs the probes for losses and layers on the run's own data, and words what they find."""

from collections.abc import Mapping
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch
from gacli.accumulation.objective import LossScope
from gacli.accumulation.probes.layers import Mixing, needs_probe, probe_layers
from gacli.accumulation.probes.losses import ScopeFinding, find_scopes
from gacli.accumulation.trace import ModelTrace
from gacli.assembly.position import Position
from gacli.config.schema import Config
from gacli.data.base import Data
from gacli.errors import UserError
from gacli.models.instantiate import describe
from gacli.training.layout_warnings import UNSPLIT

SAMPLE_SIZE = 8
MEAN_OR_BATCH_LOSS = "Make it a mean, or return what it needs from the model to task.loss."


@dataclass(frozen=True)
class ResolvedScope:
    scope: LossScope
    notice: str | None = None
    fault: str | None = None
    """Why the weights depend on the layout, if `task.loss_scope=example` is wrong for the loss."""
    of_each_loss: tuple[LossScope, ...] = ()
    """Set when there is a loss for each of several outputs."""


def sample_batch(data: Data, size: int) -> MicroBatch:
    """Examples from all over the training data, as the model gets them."""
    indices = np.linspace(0, data.train.size - 1, size).astype(np.int64)
    x, y, weight = data.train.fetch(tf.constant(indices))
    return MicroBatch(data.to_model_input(x), y, weight, tf.zeros((), tf.int64), tf.range(size))


def resolve_loss_scope(
    config: Config, model: keras.Model, compiled: keras.Model, data: Data
) -> ResolvedScope:
    if isinstance(compiled.loss, Mapping):
        scopes = tuple(loss.loss_scope for loss in compiled.loss.values())
        return ResolvedScope("batch" if "batch" in scopes else "example", of_each_loss=scopes)
    if config.task.loss_scope == "batch":
        return ResolvedScope("batch")
    x, y, weight, *_ = sample_batch(data, SAMPLE_SIZE)
    try:
        [found] = find_scopes(
            model, compiled, (tf.nest.map_structure(lambda t: t[:1], x), y, weight)
        )
    except ValueError as error:
        raise UserError(f"task.loss: {error}") from error
    if config.task.loss_scope == "auto":
        return ResolvedScope(found.scope, _notice(found) if config.task.loss else None)
    if found.scope == "example" or found.may_be_mean:
        return ResolvedScope("example")
    return ResolvedScope(
        "example",
        fault=f"The loss '{found.loss.name}' {found.reason or 'has batch scope'}, and "
        "task.loss_scope=example takes it on each micro-batch. Set task.loss_scope=batch.",
    )


def _notice(found: ScopeFinding) -> str:
    facts = f"The loss '{found.loss.name}' {found.reason or f'has {found.scope} scope'}"
    if found.scope == "example":
        return f"{facts}, so it is accumulated in one pass (task.loss_scope=example)."
    notice = f"{facts}, so it is taken once on each whole batch (task.loss_scope=batch)."
    if found.may_be_mean:
        notice += " If it is a mean over the examples, task.loss_scope=example is faster."
    return notice


def layer_fault(forward: Forward, trace: ModelTrace, data: Data) -> str | None:
    """Why the model's unknown layers cannot be taken to treat examples separately, if so."""
    if not needs_probe(forward.model, trace):
        return None
    try:
        mixing = probe_layers(forward, trace, sample_batch(data, min(SAMPLE_SIZE, data.train.size)))
    except Exception as error:  # The user's code, or a lack of memory. Training may yet work.
        return (
            "The model's own layers could not be checked for mixing examples, so run `gacli "
            f"verify`. {describe(error)}"
        )
    return None if mixing is None else mixing_fault(mixing, UNSPLIT)


def probe_warnings(resolved: ResolvedScope, layers: str | None, position: Position) -> list[str]:
    """A warning for each finding that keeps a run from being recorded as split-invariant."""
    faults = [resolved.fault, layers]
    if position.step and (position.loss_scope, resolved.scope) == ("example", "batch"):
        faults.append(
            f"The steps up to {position.step:,} took the loss on each micro-batch, and the rest "
            "take it on the whole batch. Start a new run for exact weights."
        )
    return [f"The weights may depend on the layout. {fault}" for fault in faults if fault]


def mixing_fault(mixing: Mixing, remedy: str) -> str:
    return f"The {mixing}. {MEAN_OR_BATCH_LOSS if mixing.in_added_loss else remedy}"

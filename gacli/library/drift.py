"""Finds what keeps the model wrapper's weights from being those of the whole batch.

Such a model is refused unless `allow_drift` accepts it or, for batch norm, `batch_norm="keep"`.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf
from keras.layers import BatchNormalization

from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch, rows_of
from gacli.accumulation.probes.layers import Mixing, needs_probe, probe_layers
from gacli.accumulation.probes.losses import MIXES_EXAMPLES, find_scopes
from gacli.accumulation.trace import ModelTrace


def warn(message: str) -> None:
    warnings.warn(f"GradientAccumulateModel: {message}", stacklevel=2)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more


def warn_of_kept_norms(stateful: Sequence[keras.Layer]) -> None:
    if norms := [layer.name for layer in stateful if isinstance(layer, BatchNormalization)]:
        warn(
            f"Batch norm ({listed(norms)}) takes its statistics from each batch, and not from "
            "the whole window, so the weights depend on the split. To avoid that, pass "
            "batch_norm='batch'."
        )


def batch_norm_reasons(
    trace: ModelTrace, mode: str, group_sizes: Sequence[int | None], rows: int | None
) -> Iterator[str]:
    """Name batch norm that follows the split. `rows` is the size of a replica's batch, if known."""
    norms = (one for one in trace.stateful_layers if isinstance(one, BatchNormalization))
    if mode != "keep" and (names := [one.name for one in norms if one not in trace.cuttable_norms]):
        yield (
            f"The whole window cannot reach batch norm ({listed(names)}) that is called in a loop, "
            "a conditional or a tf.function, or has renorm or a `call` of its own."
        )
    if cut := [size for size in group_sizes if size and rows and rows % size]:
        yield (
            f"A replica's batch has {rows} examples, which is not a multiple of batch norm's "
            f"group_size={cut[0]}."
        )


def check_split(
    forward: Forward,
    trace: ModelTrace,
    known: Sequence[str],
    data: Any,
    *,
    allow_drift: bool,
    probe_losses: bool,
) -> None:
    """Refuse losses and other layers that follow the split, or warn of them if that is allowed.

    `known` are reasons that have been found already. `data` is an eager batch, or None if there is
    none. `probe_losses` says that the losses were declared to be means, and so were not probed.
    """
    of_losses = _loss_reasons(forward, data) if probe_losses and data is not None else ()
    if not (reasons := " ".join([*known, *of_losses, *_layer_reasons(forward, trace, data)])):
        return
    if not allow_drift:
        raise ValueError(
            f"The weights would depend on how the batch is split. {reasons} To train so all the "
            "same, pass allow_drift=True."
        )
    warn(f"The weights depend on how the batch is split. {reasons}")


def _loss_reasons(forward: Forward, data: Any) -> Iterator[str]:
    """Only what is certain counts, since `loss_scope` is there to settle the probe's doubts."""
    for found in find_scopes(forward.model, forward.compiled, data):
        if found.scope == "batch" and found.reason in (None, MIXES_EXAMPLES):
            yield f"The loss '{found.loss.name}' is not a mean, so pass loss_scope='auto'."


def _layer_reasons(forward: Forward, trace: ModelTrace, data: Any) -> Iterator[str]:
    stateful = [one for one in trace.stateful_layers if not isinstance(one, BatchNormalization)]
    if stateful:
        names = listed([layer.name for layer in stateful])
        yield f"These layers change their own state on each batch: {names}."
    # A seed generator's state is among a layer's variables, but not among its weights.
    unseeded = [one.name for one in trace.random_layers if len(one.variables) == len(one.weights)]
    if unseeded and forward.losses.couples_examples:
        yield (
            f"These layers draw without a seed generator of their own: {listed(unseeded)}. A loss "
            "over the whole batch takes two passes, whose draws will differ, so the gradient will "
            "be wrong. Draw with `keras.random` and a `keras.random.SeedGenerator`."
        )
    elif trace.random_layers:
        names = listed([layer.name for layer in trace.random_layers])
        yield f"The random draws of {names} follow the batch, and not the example."
    if not needs_probe(forward.model, trace):
        return
    try:
        mixing = _probe(forward, trace, data)
    except Exception as error:  # The user's code may raise anything.
        yield (
            f"The model could not be run on parts of a batch ({type(error).__name__}), so whether "
            "its layers mix examples is not known."
        )
        return
    if mixing:
        remedy = " Compute it in a compiled loss, from an output." if mixing.in_added_loss else ""
        yield f"The {mixing}.{remedy}"


def _probe(forward: Forward, trace: ModelTrace, data: Any) -> Mixing | None:
    x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
    rows = int(rows_of(data))
    if rows == 1:
        x = keras.tree.map_structure(_with_second_row, x)
    batch = MicroBatch(x, None, None, tf.zeros((), tf.int64), tf.range(max(rows, 2)))
    with suppress(Exception):
        return probe_layers(forward, trace, batch)
    # The model may take batches of one size only. With a single example, it has none to mix.
    return probe_layers(forward, trace, batch, fixed_size=True) if rows > 1 else None


def _with_second_row(part: Any) -> Any:
    """The probe needs two examples that differ."""
    if part is None:
        return None
    if isinstance(part, tf.SparseTensor):
        return tf.sparse.concat(0, [part, tf.sparse.map_values(lambda one: 2 * one, part)])
    can_roll = isinstance(part, tf.Tensor) and part.shape.rank > 1 and part.dtype != tf.string
    return tf.concat([part, tf.roll(part, 1, axis=-1) if can_roll else part], axis=0)

"""The model wrapper's warnings, for a model whose weights will not be those of the whole batch."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.layers import BatchNormalization

from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch, rows_of
from gacli.accumulation.objective import Losses
from gacli.accumulation.probes.layers import needs_probe, probe_layers
from gacli.accumulation.trace import ModelTrace


def warn(message: str) -> None:
    warnings.warn(f"GradientAccumulateModel: {message}", stacklevel=2)


def warn_of_untrained_loss_weights(losses: Losses) -> None:
    if paths := [variable.path for variable in losses.variables if variable.trainable]:
        warn(
            "As in plain Keras, `fit` trains only the model's weights, and not the loss's "
            f"({_listed(paths)}). To train one, make it an attribute of the model before "
            "`compile`. Otherwise set its `trainable` to False."
        )


def warn_of_stateful_layers(trace: ModelTrace, exact: Sequence[keras.Layer]) -> None:
    layers = [layer for layer in trace.stateful_layers if layer not in exact]
    if norms := [layer.name for layer in layers if isinstance(layer, BatchNormalization)]:
        warn(
            f"Batch norm ({_listed(norms)}) takes its statistics from each batch, and not from "
            "the whole window, so the weights depend on the split. To avoid that, pass "
            "batch_norm='ghost' or 'freeze'."
        )
    if others := [layer.name for layer in layers if not isinstance(layer, BatchNormalization)]:
        warn(
            "These layers change their own state on each batch, so the weights depend on the "
            f"split: {_listed(others)}."
        )


def warn_of_unrepeatable_draws(trace: ModelTrace) -> None:
    # A seed generator's state is among a layer's variables, but not among its weights.
    if names := [one.name for one in trace.random_layers if len(one.variables) == len(one.weights)]:
        warn(
            f"These layers draw without a seed generator of their own: {_listed(names)}. A loss "
            "over the whole batch takes two passes, whose draws will differ, so the gradient will "
            "be wrong. Draw with `keras.random` and a `keras.random.SeedGenerator`."
        )


def warn_of_cut_groups(group_sizes: Sequence[int | None], rows: int) -> None:
    if cut := [size for size in group_sizes if size and rows % size]:
        warn(
            f"A replica's batch has {rows} examples, which is not a multiple of batch norm's "
            f"group_size={cut[0]}, so the weights depend on the split."
        )


def warn_of_mixing(forward: Forward, trace: ModelTrace, data: Any) -> None:
    """Probes a model that has layers of the user's own on `data`, an eager batch."""
    if not needs_probe(forward.model, trace):
        return
    x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
    try:
        if rows_of(data) == 1:
            x = keras.tree.map_structure(_with_second_row, x)
        batch = MicroBatch(x, None, None, tf.zeros((), tf.int64), tf.range(rows_of((x,))))
        mixing = probe_layers(forward, trace, batch)
    except Exception as error:  # Sparse inputs cannot be sliced, and a batch size may be fixed.
        warn(
            f"The model could not be run on parts of a batch ({type(error).__name__}), so whether "
            "its layers mix examples is not known. If they do, the weights depend on the split."
        )
        return
    if mixing:
        remedy = " Compute it in a compiled loss, from an output." if mixing.in_added_loss else ""
        warn(f"The {mixing}, so the weights depend on the split.{remedy}")


def _with_second_row(part: Any) -> Any:
    """The probe needs two examples that differ."""
    if part is None:
        return None
    can_roll = isinstance(part, tf.Tensor) and part.shape.rank > 1 and part.dtype != tf.string
    return tf.concat([part, tf.roll(part, 1, axis=-1) if can_roll else part], axis=0)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more

"""Finds the layer or loss whose result for an example depends on the examples beside it."""

import numpy as np

from gacli.accumulation.probes.layers import find_mixing
from gacli.assembly.build import assemble
from gacli.config.schema import Config
from gacli.layout.drift import describe_mixing, remedy
from gacli.layout.traced import sample_batch, trace_recipe
from gacli.models.lora import changing_weights


def find_culprit(config: Config, weights_file: str) -> str | None:
    """Run a few examples together, then as two halves, and describe what first differs."""
    assembly = assemble(config)
    model = assembly.model
    with np.load(weights_file) as saved:
        trained = [saved[name] for name in saved if name.startswith("end/")]
    for weight, value in zip(changing_weights(model), trained, strict=False):  # The loss's follow.
        weight.assign(value)
    model.compile(optimizer=None, loss=assembly.loss)
    mode = config.batch_norm.mode
    half = config.batch_norm.group_size if mode == "ghost" else 3
    traced = trace_recipe(config, model, model, assembly.data, 2 * half)
    trace = traced.trace
    # Batch norm mixes examples on purpose where it takes the whole batch.
    forward = traced.forward.with_frozen_batch_norm() if mode == "batch" else traced.forward
    mixing = find_mixing(forward, sample_batch(assembly.data, 2 * half), cut=half)
    if mixing is None:
        return traced.loss_scope.mixing
    layer, advice = mixing.layer, remedy(mixing.layer, trace, mode)
    if layer in trace.random_layers:
        kind = type(layer).__name__
        return f"The layer '{layer.name}' ({kind}) draws its own random numbers. {advice}"
    return describe_mixing(mixing, advice)

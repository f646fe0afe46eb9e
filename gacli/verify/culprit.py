"""Finds the layer or loss whose result for an example depends on the examples beside it."""

import numpy as np

from gacli.accumulation.probes.layers import find_mixing
from gacli.accumulation.trace import trace_model
from gacli.assembly.build import assemble
from gacli.config.schema import Config
from gacli.models.lora import changing_weights
from gacli.training.engine import make_forward
from gacli.training.layout_warnings import remedy
from gacli.training.probes import mixing_fault, sample_batch


def find_culprit(config: Config, weights_file: str) -> str | None:
    """Run a few examples together, then as two halves, and describe what first differs."""
    parts = assemble(config)
    model = parts.model
    with np.load(weights_file) as saved:
        trained = [saved[name] for name in saved if name.startswith("end/")]
    for weight, value in zip(changing_weights(model), trained, strict=False):  # The loss's follow.
        weight.assign(value)
    model.compile(optimizer=None, loss=parts.loss)
    forward, scope = make_forward(config, model, model, parts.data)

    half = config.batch_norm.group_size if config.batch_norm.mode == "ghost" else 3
    batch = sample_batch(parts.data, 2 * half)
    trace = trace_model(forward, batch[:3])
    mixing = find_mixing(forward, batch, cut=half)
    if mixing is None:
        return scope.fault
    layer, advice = mixing.layer, remedy(mixing.layer, config, trace)
    if layer in trace.random_layers:
        kind = type(layer).__name__
        return f"The layer '{layer.name}' ({kind}) draws its own random numbers. {advice}"
    return mixing_fault(mixing, advice)

"""Making a model that was built elsewhere compute in the run's precision."""

import keras

from gacli.compat.layers import sublayers

# Others (float64, pure float16, quantised) store their weights differently, and stay as they are.
FLOAT32_WEIGHTS = {"float32", "mixed_float16", "mixed_bfloat16"}


def follow_global_policy(model: keras.Model) -> None:
    """A saved layer keeps the policy that it was built under, whatever the global one is now."""
    policy = keras.config.dtype_policy().name
    layers = [model, *sublayers(model)]
    weighted = [
        index
        for index, layer in enumerate(layers)
        if layer.weights and not any(inner.weights for inner in sublayers(layer))
    ]
    # The last layer with weights and all that follow it stay in float32, unless that is everything.
    head = weighted[-1] if len(weighted) > 1 else max(weighted, default=0) + 1
    for index, layer in enumerate(layers):
        if layer.dtype_policy.name in FLOAT32_WEIGHTS and not isinstance(
            layer, keras.layers.InputLayer
        ):
            layer.dtype_policy = policy if index < head else "float32"

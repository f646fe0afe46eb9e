"""Making a model that was built elsewhere compute in the run's precision."""

import keras

from gacli.compat.sublayers import sublayers

# Others (float64, pure float16, quantised) store their weights differently, and stay as they are.
FLOAT32_WEIGHTS = {"float32", "mixed_float16", "mixed_bfloat16"}


def follow_global_policy(model: keras.Model) -> None:
    """A saved layer keeps the policy that it was built under, whatever the global one is now."""
    policy = keras.config.dtype_policy().name
    layers = [model, *sublayers(model)]
    # The head, which stays in float32, is the last layer that trains and all that follow it.
    head = max((index for index, layer in enumerate(layers) if layer.weights), default=0)
    for index, layer in enumerate(layers):
        if layer.dtype_policy.name in FLOAT32_WEIGHTS and not isinstance(
            layer, keras.layers.InputLayer
        ):
            layer.dtype_policy = policy if index < head else "float32"

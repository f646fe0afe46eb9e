"""Makes a decoder's layers, and holds frozen linear layers in bfloat16."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from gacli.models.pretrained.family import Symbol


@dataclass(kw_only=True)
class Layers:
    """Applies stock layers by name, and makes each one that `made` does not hold yet.

    So the same code builds a model, and then connects its layers again around a key-value cache.
    """

    made: dict[str, keras.Layer] = field(default_factory=dict)
    deviation: float | None = None
    """The spread of random weights. None makes zeros, for weights that will be loaded."""
    in_bfloat16: Callable[[str], bool] = lambda name: False
    """Says, by a linear layer's name, whether to hold its weights in bfloat16."""
    drops: bool = True

    @property
    def linear_layers(self) -> list[layers.Dense]:
        return [layer for layer in self.made.values() if isinstance(layer, layers.Dense)]

    def linear(self, x: Symbol, name: str, units: int, has_bias: bool = True) -> Symbol:
        options = {"use_bias": has_bias, "kernel_initializer": self.initializer()}
        layer = self.layer(layers.Dense, name, units, **options)
        if self.in_bfloat16(name):
            # Weights take the type of the policy that they are built under.
            policy, layer.dtype_policy = layer.dtype_policy, "bfloat16"
            layer.build(x.shape)
            layer.dtype_policy = policy
        return layer(x)

    def rms_norm(self, x: Symbol, name: str, epsilon: float) -> Symbol:
        return self.layer(layers.RMSNormalization, name, epsilon=epsilon, dtype="float32")(x)

    def layer_norm(self, x: Symbol, name: str, epsilon: float) -> Symbol:
        return self.layer(layers.LayerNormalization, name, epsilon=epsilon, dtype="float32")(x)

    def dropout(self, x: Symbol, rate: float, name: str, **options: Any) -> Symbol:
        return layers.Dropout(rate, name=name, **options)(x) if rate and self.drops else x

    def embedding(
        self, name: str, rows: int, width: int, kind: type = layers.Embedding
    ) -> keras.Layer:
        options = {"embeddings_initializer": self.initializer(), "dtype": "float32"}
        return self.layer(kind, name, rows, width, **options)

    def layer(self, kind: type, name: str, *sizes: int, **options: Any) -> keras.Layer:
        if name not in self.made:
            self.made[name] = kind(*sizes, name=name, **options)
        return self.made[name]

    def initializer(self) -> keras.Initializer | str:
        """A new initializer for each layer, since one that is shared repeats its draws."""
        return keras.initializers.RandomNormal(0, self.deviation) if self.deviation else "zeros"


def widen_on_use(linear_layers: Iterable[layers.Dense]) -> None:
    """Make each layer that is held in bfloat16 widen its kernel anew in the backward pass.

    Keras would keep each widened kernel until then, and so save no memory.
    """
    for layer in linear_layers:
        if layer.kernel.dtype == "bfloat16" != layer.compute_dtype:
            layer.call = partial(_widening_call, layer)


def _widening_call(
    layer: layers.Dense, inputs: tf.Tensor, training: bool | None = None
) -> tf.Tensor:
    kernel = tf.convert_to_tensor(layer.kernel.value)

    def product(x: tf.Tensor, transposed: bool) -> tf.Tensor:
        # Without the dependency, TensorFlow widens every kernel as soon as the step starts.
        with tf.control_dependencies([x]):
            return tf.matmul(x, tf.cast(kernel, x.dtype), transpose_b=transposed)

    @tf.custom_gradient
    def forward(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return product(x, False), lambda upstream: product(upstream, True)

    outputs = forward(inputs)
    return outputs + tf.cast(layer.bias, outputs.dtype) if layer.use_bias else outputs

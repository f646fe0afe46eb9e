"""Private access to a model: its nested layers, their added losses, masks and random draws."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.backend.common import dtypes, global_state
from tensorflow.python.framework.config import is_op_determinism_enabled

from gacli.compat.variables import swapped


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it at any depth. Public `layers` stops at a plain layer."""
    return model._flatten_layers()


def sublayers(model: keras.Layer) -> list[keras.Layer]:
    """The same layers less the model, in the order in which they were added."""
    found: dict[int, keras.Layer] = {}
    for child in children(model):
        found |= {id(layer): layer for layer in (child, *sublayers(child))}
    return list(found.values())


def children(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def add_unsaved_sublayer(layer: keras.Layer, sublayer: keras.Layer) -> None:
    """Its weights become the built layer's too. Saving follows attributes, and so misses it."""
    layer._layers.append(sublayer)


def replace_method(layer: keras.Layer, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, calls go to `wrapper`, which gets the original first."""
    vars(layer)[name] = partial(wrapper, getattr(layer, name))


@contextmanager
def saved_as_trainable(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Change what the layers' configs say, and none of their weights' flags."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(swapped(layer, "_trainable", True))
        yield


def added_losses(model: keras.Layer) -> list[tf.Tensor]:
    """What the last call added through `add_loss` and activity regularisers."""
    return [loss for layer in all_layers(model) for loss in layer._get_own_losses()]


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def logits_behind(probabilities: tf.Tensor) -> tf.Tensor | None:
    """The input of the softmax or sigmoid that made this tensor, if Keras kept it."""
    return getattr(probabilities, "_keras_logits", None)


def with_metadata(
    tensor: tf.Tensor, mask: tf.Tensor | None = None, logits: tf.Tensor | None = None
) -> tf.Tensor:
    """A copy of `tensor` that has this result for `mask_of` and for `logits_behind`."""
    tensor = tf.identity(tensor)
    if mask is not None:
        tensor._keras_mask = mask
    if logits is not None:
        tensor._keras_logits = logits
    return tensor


def scatters_on_host(device: str) -> bool:
    """In deterministic mode, a GPU copies a whole variable to the host and back to update rows."""
    return is_op_determinism_enabled() and "GPU" in device


def in_stateless_scope() -> bool:
    return global_state.get_global_attribute("stateless_scope") is not None


@contextmanager
def with_moments(
    model: keras.Model, norms: Sequence[keras.Layer], moments: Callable[..., Any]
) -> Iterator[None]:
    """Make batch norm layers call `moments(layer, inputs, mask)`, which may all-reduce.

    Other replicas call the model meanwhile, so this one gets its own lists of added losses.
    """
    with ExitStack() as stack:
        for layer in all_layers(model):
            stack.enter_context(swapped(layer, "_losses", []))
        for layer in norms:
            stack.enter_context(swapped(layer, "_moments", partial(moments, layer)))
        yield


def call_model(model: keras.Layer, inputs: Any, training: bool | None) -> Any:
    return model(inputs, training=training) if model._call_has_training_arg else model(inputs)


def saved_call_context() -> Callable[[], AbstractContextManager[None]]:
    """Save what the running layer passes down implicitly: `training`, and the autocast dtype."""
    names = "current_call_ctx", "autocast_scope"
    saved = {name: copy.copy(global_state.get_global_attribute(name)) for name in names}

    @contextmanager
    def restored() -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in saved.items():
                before = global_state.get_global_attribute(name)
                stack.callback(global_state.set_global_attribute, name, before)
                global_state.set_global_attribute(name, copy.copy(value))
            yield

    return restored


@contextmanager
def intercepted_random(**handlers: Callable[..., tf.Tensor]) -> Iterator[None]:
    """Route Keras's random functions, by name, through handlers that get the original first."""
    with ExitStack() as stack:
        for name, handler in handlers.items():
            original = getattr(backend.random, name)
            stack.enter_context(swapped(backend.random, name, partial(handler, original)))
        yield


def compute_in_float64(model: keras.Layer) -> None:
    """Make the model's layers compute in float64 from now on, with their weights as they are.

    This lifts Keras's cap of 32 bits for the whole process.
    """
    dtypes.BIT64_TO_BIT32_DTYPE.pop("float64", None)
    for function in vars(dtypes).values():
        getattr(function, "cache_clear", lambda: None)()
    for layer in all_layers(model):
        policy = keras.DTypePolicy("float64")
        policy._variable_dtype = layer.variable_dtype
        vars(layer)["_dtype_policy"] = policy
        # Batch norm would otherwise follow the type of its inputs, which may be the data's.
        layer.autocast |= isinstance(layer, keras.layers.BatchNormalization)

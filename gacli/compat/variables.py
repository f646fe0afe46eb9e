"""Lets one replica treat distributed Keras state as if it were alone on its device."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import record
from tensorflow.python.tpu import tpu_function

_ABSENT = object()


@dataclass(eq=False)
class _Swap:
    attributes: dict[str, Any]
    name: str
    other: Any

    def toggle(self) -> None:
        value, self.other = self.other, self.attributes.get(self.name, _ABSENT)
        if value is _ABSENT:
            del self.attributes[self.name]
        else:
            self.attributes[self.name] = value


class _ActiveSwaps(threading.local):
    def __init__(self) -> None:
        self.swaps: list[_Swap] = []


_active = _ActiveSwaps()


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute within the block, without Keras tracking the new value."""
    # Otherwise an upgrade that renamed the attribute would leave the swap without any effect.
    if name not in vars(owner) and not hasattr(owner, name):
        raise AttributeError(f"{type(owner).__name__} has no attribute '{name}' to replace.")
    swap, swaps = _Swap(vars(owner), name, value), _active.swaps
    swap.toggle()
    swaps.append(swap)
    try:
        yield
    finally:
        swaps.remove(swap)
        swap.toggle()


@contextmanager
def among_replicas(context: tf.distribute.ReplicaContext) -> Iterator[None]:
    """Undo `as_single_device` and this thread's other swaps, so that the block may all-reduce."""
    for swap in reversed(_active.swaps):
        swap.toggle()
    try:
        with context:
            yield
    finally:
        for swap in _active.swaps:
            swap.toggle()


@contextmanager
def as_single_device(
    variables: Iterable[keras.Variable], optimizer: keras.Optimizer | None = None
) -> Iterator[None]:
    """Hide the strategy, and point each variable at this replica's copy.

    Under a strategy, Keras's optimizers all-reduce by themselves (after clipping, which is too
    late), and its losses divide by the number of replicas. In here they do neither, so the code
    may run in a loop, a conditional or an XLA cluster. Replica threads switch only at a
    collective, which in here needs `among_replicas`, so no other replica sees the swap.
    """
    # A TPU program is traced once for all replicas, and its variables are local already.
    on_tpu = tpu_function.get_tpu_context().number_of_shards is not None
    alone = distribute_lib._DefaultReplicaThreadMode()
    with ExitStack() as stack:
        for variable in variables:
            if isinstance(variable._value, tf.distribute.DistributedValues) and not on_tpu:
                local = variable._value._get_on_device_or_primary()
                stack.enter_context(swapped(variable, "_value", local))
        for one in [] if optimizer is None else leaf_optimizers(optimizer):
            stack.enter_context(swapped(one, "_distribution_strategy", alone.strategy))
            # Even over one replica, this fails on gradients from outside a conditional.
            stack.enter_context(swapped(one, "_all_reduce_sum_gradients", list))
        distribute_lib._push_per_thread_mode(alone)
        stack.callback(distribute_lib._pop_per_thread_mode)
        yield


def stored_value(variable: keras.Variable) -> tf.Tensor:
    """In its own type, even inside a layer of mixed precision."""
    scope = global_state.get_global_attribute("autocast_scope")
    global_state.set_global_attribute("autocast_scope", None)
    try:
        return tf.convert_to_tensor(variable.value)
    finally:
        global_state.set_global_attribute("autocast_scope", scope)


@contextmanager
def watching_reads() -> Iterator[Callable[[keras.Variable], bool]]:
    """Gives a function that says whether the block has read a trainable variable."""
    with record.VariableWatcher() as watcher:
        yield lambda variable: any(variable._value is one for one in watcher.watched_variables())


@contextmanager
def restoring(variables: Collection[keras.Variable]) -> Iterator[None]:
    """Give the variables their present values back afterwards. It works in a graph too."""
    values = [tf.identity(variable.value) for variable in variables]
    yield
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def inside_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether an active tape could be asked for a gradient through this tensor."""
    return record.should_record_backprop([tensor])


def unrecorded() -> AbstractContextManager[None]:
    """Within the block, no tape watches anything."""
    return record.stop_recording()


def as_keras_variable(variable: keras.Variable | tf.Variable) -> keras.Variable:
    """A Keras variable that shares a plain one's storage, so that it can be pointed at a copy."""
    if isinstance(variable, keras.Variable):
        return variable
    wrapper = keras.Variable(0, dtype=variable.dtype.name, autocast=False)
    wrapper._value, wrapper._shape = variable, tuple(variable.shape)
    wrapper._ndim, wrapper._constraint = variable.shape.rank, variable.constraint
    return wrapper


def leaf_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that change weights: those inside a `MultiOptimizer`, or the one given."""
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return list(optimizer.optimizers)
    return [optimizer]


def variable_key(optimizer: keras.Optimizer) -> Callable[[Any], Hashable]:
    """Gives one key to a Keras variable, its TensorFlow variable and each replica's copy."""
    return optimizer._var_key


def strategy_of(optimizer: keras.Optimizer) -> tf.distribute.Strategy:
    """The strategy in whose scope the optimizer was made."""
    return optimizer._distribution_strategy


def start_average(optimizer: keras.Optimizer, weights: Iterable[keras.Variable]) -> None:
    """Start a built optimizer's EMA at the weights. The first update ignores this value.

    Keras starts it at zero, and `fit` ends by copying it to the weights, which would wipe a model
    whose every step was skipped.
    """
    for weight in weights:
        for one in leaf_optimizers(optimizer):
            index = one._trainable_variables_indices.get(one._var_key(weight))
            if one.use_ema and index is not None:
                one._model_variables_moving_average[index].assign(weight)

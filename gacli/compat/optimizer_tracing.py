"""Traces an optimizer's arithmetic once for each shape of weight, and not once for each weight.

LoRA makes hundreds of small weights, whose updates would be most of a step's graph. A large
weight's update on a CPU is compiled, which makes one pass over memory of Adam's ten.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf
from keras.optimizers import SGD, Adam, AdamW, Lion, RMSprop

from gacli.compat.function_names import portable
from gacli.compat.programs import compiles_parts, function_options
from gacli.compat.variables import inside_xla, swapped

# Their updates depend on nothing about a weight but its value, its gradient and its own state.
_ALIKE_FOR_ALL_WEIGHTS = Adam, AdamW, Lion, RMSprop, SGD
# With fewer weights of a shape, a function and its calls cost more than they save.
_FEWEST_WEIGHTS = 16
_FEWEST_COMPILED_VALUES = 2**19


def share_traces(optimizer: keras.Optimizer, may_compile: bool = False) -> None:
    """Call it on a built optimizer, before anything else wraps its methods."""
    if type(optimizer) not in _ALIKE_FOR_ALL_WEIGHTS:
        return
    counts = Counter(tuple(weight.shape) for weight in optimizer._trainable_variables)
    large = {shape for shape in counts if may_compile and prod(shape) >= _FEWEST_COMPILED_VALUES}
    if not large and max(counts.values(), default=0) < _FEWEST_WEIGHTS:
        return
    update, decay = optimizer.update_step, optimizer._apply_weight_decay
    functions: WeakKeyDictionary[tf.Graph, dict[Hashable, Any]] = WeakKeyDictionary()

    def run(function: Callable, kind: Hashable, weight: Any, *arguments: Any) -> None:
        # XLA would inline every call, and a weight on a TPU has no single handle.
        is_plain = not isinstance(weight, keras.Variable | tf.distribute.DistributedValues)
        is_large = is_plain and tuple(weight.shape) in large and "CPU" in weight.device
        compiles = compiles_parts() or is_large
        is_common = is_plain and (compiles or counts[tuple(weight.shape)] >= _FEWEST_WEIGHTS)
        is_dense = not any(isinstance(one, tf.IndexedSlices) for one in arguments)
        if tf.executing_eagerly() or inside_xla() or not (is_common and is_dense):
            function(weight, *arguments)
            return
        tensors = [tf.convert_to_tensor(one) for one in arguments]
        handles = [one.handle for one in (weight, *_state_of(optimizer, weight))]
        known = functions.setdefault(tf.compat.v1.get_default_graph(), {})
        key = kind, tuple(weight.shape), weight.dtype, weight.device
        if key not in known:
            traced = tf.function(partial(function, weight), **function_options(compiles))
            concrete = traced.get_concrete_function(*tensors)
            known[key] = portable(concrete), concrete.captured_inputs, handles
        shared, captured, traced_on = known[key]
        own = dict(zip(map(id, traced_on), handles, strict=True))
        shared.call_flat(*tensors, *(own.get(id(one), one) for one in captured))

    def decay_at(weight: Any, rate: tf.Tensor) -> None:
        with swapped(optimizer, "_get_current_learning_rate", lambda: rate):
            decay([weight])

    def decay_each(weights: Sequence[keras.Variable]) -> None:
        if optimizer.weight_decay is not None:
            rate = tf.convert_to_tensor(optimizer.learning_rate)
            for weight in filter(optimizer._use_weight_decay, (one.value for one in weights)):
                run(decay_at, ("decay", optimizer.weight_decay), weight, rate)

    def step_at(weight: Any, gradient: tf.Tensor, rate: tf.Tensor) -> None:
        update(gradient, weight, rate)

    vars(optimizer).update(
        update_step=lambda gradient, weight, rate: run(step_at, "step", weight, gradient, rate),
        _apply_weight_decay=decay_each,
    )


def _state_of(optimizer: keras.Optimizer, weight: Any) -> list[keras.Variable]:
    """Each kind of state is in a list that has an entry for every weight."""
    index, count = optimizer._get_variable_index(weight), len(optimizer._trainable_variables)
    lists = (one for one in vars(optimizer).values() if isinstance(one, list) and len(one) == count)
    return [one[index] for one in lists if isinstance(one[index], keras.Variable)]

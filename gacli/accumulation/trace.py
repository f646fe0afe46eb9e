"""What a pass through the model shows about it, before training."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from gacli.accumulation.collectives import Unshared
from gacli.accumulation.forward import Forward
from gacli.accumulation.micro_batches import MicroBatch, rows_of
from gacli.accumulation.objective import summary_of
from gacli.accumulation.patches import PassState
from gacli.accumulation.patches.batch_norm import trained_norms
from gacli.accumulation.summary import Summary
from gacli.compat.layers import added_losses, all_layers, mask_of
from gacli.compat.variables import as_single_device, swapped

_RANDOM_OP = re.compile("Random|Multinomial|TruncatedNormal|StatelessShuffle|Stateful(Uni|Stand)")
_WRITING_OP = re.compile("Assign.*VariableOp|ResourceScatter")


@dataclass(frozen=True, kw_only=True)
class ModelTrace:
    op_types: frozenset[str]
    random_layers: tuple[keras.Layer, ...]
    """Layers whose draws follow the micro-batch and not the example."""
    stateful_layers: tuple[keras.Layer, ...]
    """Layers that change their own weights on each call, as stock batch norm does."""
    cuttable_norms: tuple[keras.Layer, ...]
    """The batch-norm layers among those at which a pass can be cut, to use the whole batch."""
    adds_losses: bool
    draws: bool
    """Whether a training pass draws any random number."""
    bytes_per_example: int
    """The size of all the tensors that a forward pass makes."""
    per_example_terms: tuple[bool, ...]
    averaged_terms: tuple[bool, ...]
    prediction_spec: Any
    """None when only a forward pass can give the predictions' shapes and masks."""
    summary_spec: Summary
    """With a `TensorSpec` in place of each tensor."""
    pass_state: tuple[keras.Variable, ...]
    """The seeds, statistics and layers' metrics that a training pass changes."""

    @property
    def unshared(self) -> Unshared:
        weights = {id(w): w for layer in self.stateful_layers for w in layer.non_trainable_weights}
        return Unshared([weight for weight in weights.values() if "float" in weight.dtype])


class _Watch:
    """A patch that notes which layer makes each operation, and in which graphs each is called."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.owners: dict[tf.Operation, keras.Layer] = {}
        self.graphs: dict[keras.Layer, set[tf.Graph]] = defaultdict(set)
        self.draws = False

    @contextmanager
    def applied(self, state: PassState) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in all_layers(self._model):
                stack.enter_context(swapped(layer, "call", partial(self._call, layer, layer.call)))
            yield
        self.draws |= bool(state.draws)

    def _call(self, layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        self.graphs[layer].add(graph)
        before = graph.num_operations()
        outputs = call(*args, **kwargs)
        for operation in graph.get_operations()[before:]:
            self.owners.setdefault(operation, layer)  # Inner layers return first.
        return outputs


def trace_model(forward: Forward, data_spec: tuple, rows: int | None = None) -> ModelTrace:
    """Trace a training pass over `rows` examples, or over any number, in the strategy's scope."""
    watch = _Watch(forward.model)
    found: dict[str, Any] = {}
    watched = forward.with_layout(*forward.layout_patches, watch)
    owners = watch.owners

    @tf.function(autograph=False)
    def trace(data: tuple, step: tf.Tensor, positions: tf.Tensor) -> None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        batch = MicroBatch(x, y, sample_weight, step, positions)
        found.update(_describe_pass(watched, batch))

    spec = keras.tree.map_structure(partial(with_rows, rows), data_spec)
    with as_single_device(forward.variables):
        traced = trace.get_concrete_function(
            spec, tf.TensorSpec((), tf.int64), tf.TensorSpec([rows], tf.int32)
        ).graph

    graph = traced.as_graph_def()
    nested = (node for function in graph.library.function for node in function.node_def)
    op_types = frozenset(node.op for node in (*graph.node, *nested))

    def layers_with(pattern: re.Pattern) -> list[keras.Layer]:
        return list(
            {id(one): one for op, one in owners.items() if pattern.search(op.type)}.values()
        )

    random = layers_with(_RANDOM_OP)
    if not random and any(map(_RANDOM_OP.search, op_types)):
        random = [forward.model]  # In a nested function, or in the loss.
    # A random layer writes its seed, and any layer may write a metric; neither is a weight.
    writing = [layer for layer in layers_with(_WRITING_OP) if layer.non_trainable_weights]
    norms = trained_norms(forward.model)
    state = [variable for layer in (*random, *writing) for variable in layer.variables]
    state += [
        variable for layer in layers_with(_WRITING_OP) for variable in layer.metrics_variables
    ]
    state += [variable for variable in forward.losses.variables if not variable.trainable]
    return ModelTrace(
        op_types=op_types,
        draws=watch.draws or bool(random),
        random_layers=tuple(random),
        stateful_layers=tuple(writing),
        # A pass cannot be cut inside a loop, a conditional or another function.
        cuttable_norms=tuple(
            one for one in writing if one in norms and watch.graphs[one] == {traced}
        ),
        pass_state=tuple({id(variable): variable for variable in state}.values()),
        bytes_per_example=sum(map(_bytes_per_example, owners)),
        **found,
    )


def observe_model(forward: Forward, data: tuple) -> ModelTrace:
    """As much as an eager pass over `data` shows, for a model that may not be traceable.

    It finds no operations, and only the random layers that have a seed. No variable changes.
    """
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    batch = MicroBatch(x, y, sample_weight, tf.zeros((), tf.int64), tf.range(rows_of(data)))
    with as_single_device(forward.variables), keras.StatelessScope(collect_losses=True) as scope:
        found = _describe_pass(forward, batch)

    def changed(variables: list[keras.Variable]) -> list[keras.Variable]:
        return [one for one in variables if scope.get_current_value(one) is not None]

    def innermost_changing(state_of: Callable[[keras.Layer], list]) -> tuple[keras.Layer, ...]:
        layers = [layer for layer in all_layers(forward.model) if changed(state_of(layer))]
        return tuple(one for one in layers if not set(all_layers(one)[1:]) & set(layers))

    def seeds(layer: keras.Layer) -> list[keras.Variable]:
        weights = set(map(id, layer.weights))
        return [variable for variable in layer.variables if id(variable) not in weights]

    stateful = innermost_changing(lambda layer: layer.non_trainable_weights)
    return ModelTrace(
        op_types=frozenset(),
        draws=bool(seeds(forward.model)),
        random_layers=innermost_changing(seeds),
        stateful_layers=stateful,
        cuttable_norms=tuple(one for one in trained_norms(forward.model) if one in stateful),
        pass_state=tuple(changed(forward.variables)),
        bytes_per_example=0,
        **found,
    )


def _describe_pass(forward: Forward, batch: MicroBatch) -> dict[str, Any]:
    """Run a training pass, and return the fields of `ModelTrace` that its results give."""
    result = forward(batch, training=True)
    summary = summary_of(result.terms, batch)
    if not all(isinstance(part, tf.Tensor) for part in tf.nest.flatten(summary)):
        raise ValueError(
            "A loss over the whole batch needs dense outputs and targets, and not ragged or sparse "
            "ones. Pad them or, if the loss is a mean over examples, set `loss_scope` to 'example'."
        )
    if forward.losses.couples_examples:
        forward.losses.total(summary)  # Its operations belong in `op_types` too.
    return {
        "adds_losses": bool(added_losses(forward.model)),
        "per_example_terms": tuple(term.per_example for term in result.terms),
        "averaged_terms": tuple(term.averaged for term in result.terms),
        "prediction_spec": _fixed_spec(result.predictions),
        "summary_spec": tf.nest.map_structure(tf.TensorSpec.from_tensor, summary),
    }


def with_rows(rows: int | None, spec: Any) -> tf.TypeSpec | None:
    """The same spec with this size along the batch axis."""
    if spec is None or spec.shape.rank == 0:
        return spec
    shape = [rows, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    kind = tf.SparseTensorSpec if isinstance(spec, tf.SparseTensorSpec) else tf.TensorSpec
    return kind(shape, spec.dtype)


def _bytes_per_example(operation: tf.Operation) -> int:
    if operation.type in ("Reshape", "Identity", "ExpandDims", "Squeeze"):  # These share memory.
        return 0
    batched = (out for out in operation.outputs if out.shape.rank and out.shape[0] is None)
    return sum((out.shape[1:].num_elements() or 0) * out.dtype.size for out in batched)


def _fixed_spec(predictions: Any) -> Any:
    parts = keras.tree.flatten(predictions)
    if any(mask_of(part) is not None or not part.shape[1:].is_fully_defined() for part in parts):
        return None
    return keras.tree.map_structure(
        lambda part: tf.TensorSpec(part.shape[1:], part.dtype), predictions
    )

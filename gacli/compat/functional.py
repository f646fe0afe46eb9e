"""Private access to a functional model's graph, so that it can be run a part at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import keras
from keras.src.ops.node import Node as Node

from gacli.compat.variables import swapped

Around: TypeAlias = Callable[[Callable[..., Any], list[Any]], Any]
"""Gets a part of a graph, as a function of a list of tensors, and that list. It runs the part."""


def graph_of(layer: keras.Layer) -> keras.Function | None:
    """The graph of a functional model, or of a sequential one that has been built."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, keras.Function) else None


def nodes_of(graph: keras.Function) -> list[Node]:
    """Each call of a layer or operation, in the order in which Keras makes them."""
    levels = (nodes for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True))
    return [node for nodes in levels for node in nodes if node.operation and not node.is_input]


@dataclass(frozen=True)
class Part:
    """Consecutive nodes of a graph."""

    nodes: Sequence[Node]
    inputs: list[int]
    outputs: list[int]
    """The ids of the symbolic tensors that come from earlier nodes, and that later ones need."""

    @classmethod
    def of(cls, graph: keras.Function, span: range) -> "Part":
        nodes = nodes_of(graph)
        own = nodes[span.start : span.stop]
        made = dict.fromkeys(id(one) for node in own for one in node.outputs)
        used = dict.fromkeys(id(one) for node in own for one in node.input_tensors)
        needed = {id(one) for node in nodes[span.stop :] for one in node.input_tensors}
        needed.update(map(id, graph.outputs))
        return cls(
            own, [key for key in used if key not in made], [key for key in made if key in needed]
        )

    def run(self, operation_fn: Callable, inputs: list[Any]) -> list[Any]:
        tensors = dict(zip(self.inputs, inputs, strict=True))
        _run(self.nodes, operation_fn, tensors)
        return [tensors[key] for key in self.outputs]


@contextmanager
def running_part(graph: keras.Function, part: Part, around: Around) -> Iterator[None]:
    """Within the block, the graph's calls hand `part` to `around`. Its parts must not overlap."""
    # An enclosing use of this function has left its parts on the method that it swapped in.
    parts = getattr(graph._run_through_graph, "parts", {}) | {id(part.nodes[0]): (part, around)}

    def run(inputs: Any, operation_fn: Callable = lambda operation: operation) -> Any:
        tensors = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=True))
        nodes, index = nodes_of(graph), 0
        while index < len(nodes):
            if id(nodes[index]) in parts:
                part, around = parts[id(nodes[index])]
                outputs = around(partial(part.run, operation_fn), [tensors[k] for k in part.inputs])
                tensors.update(zip(part.outputs, outputs, strict=True))
                index += len(part.nodes)
            else:
                _run([nodes[index]], operation_fn, tensors)
                index += 1
        outputs = [tensors[id(one)] for one in graph.outputs]
        return keras.tree.pack_sequence_as(graph._outputs_struct, outputs)

    vars(run)["parts"] = parts
    with swapped(graph, "_run_through_graph", run):
        yield


def _run(nodes: Sequence[Node], operation_fn: Callable, tensors: dict[int, Any]) -> None:
    for node in nodes:
        args, kwargs = node.arguments.fill_in(tensors)
        outputs = keras.tree.flatten(operation_fn(node.operation)(*args, **kwargs))
        tensors.update(zip(map(id, node.outputs), outputs, strict=False))

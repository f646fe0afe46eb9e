"""Private access to a traced function's definition, to name it by what it computes.

TensorFlow numbers functions and their nodes by a counter of the process, and XLA's caches go by
those names. With the numbers gone, a program is found again by another replica or another run.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from gacli.compat import onednn

_COUNTER = re.compile(r"_?\d{3,}")
_REFERENCE = re.compile(r"(\^|loc:@|)([^:]*)(.*)")


def portable(concrete: Any, with_onednn: bool = False) -> AtomicFunction:
    """A copy that is named by its content, and runs on the device on which it is called.

    It has no gradient. Its arguments are the original's, and then its captured inputs.
    `with_onednn` lets a CPU take its products to that library, and rules out XLA.
    """
    original, device = concrete._inference_function, tf.zeros(()).device
    inner = {one.name.decode(): one for one in original.children}
    copies: dict[str, AtomicFunction] = {}

    def copy_of(function: AtomicFunction) -> AtomicFunction:
        definition, children = function.definition, []
        for called in _called_functions(definition):
            if called.name not in copies:
                copies[called.name] = copy_of(inner[called.name])
            children += [copies[called.name], *copies[called.name].children]
            called.name = copies[called.name].name
        _normalize(definition, device)
        if with_onednn and onednn.takes_products():
            onednn.move_products(definition)
        digest = hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()
        definition.signature.name = name = f"program_{digest[:32]}"
        # This comes first, since the name's last other holder would remove the definition with it.
        copy = AtomicFunction(
            name,
            context.context(),
            function.function_type,
            list({one.name: one for one in children}.values()),
            function.call_options,
            function._cached_graph,
        )
        if not context.context().has_function(name):
            context.context().add_function_def(definition)
        return copy

    return copy_of(original)


def _called_functions(definition: FunctionDef) -> Iterator[Any]:
    for value in (value for node in definition.node_def for value in node.attr.values()):
        yield from [value.func] if value.HasField("func") else value.list.func


def _normalize(definition: FunctionDef, device: str) -> None:
    """Take out `device`, the counter's numbers, and the order of what was a set."""
    signature, names = definition.signature, dict[str, str]()
    signature.name = ""
    for index, one in enumerate([*signature.input_arg, *definition.node_def]):
        names[one.name] = f"n{index}_{_COUNTER.sub('', one.name)}"
        one.name = names[one.name]

    def renamed(reference: str) -> str:
        mark, name, output = _REFERENCE.findall(reference)[0]
        return mark + names.get(name, name) + output

    for node in definition.node_def:
        inputs = list(map(renamed, node.input))
        controls = sorted(one for one in inputs if one.startswith("^"))
        node.input[:] = inputs[: len(inputs) - len(controls)] + controls
        node.device = "" if node.device and device.endswith(node.device) else node.device
        node.attr.pop("_gradient_op_type", None)
        if "_class" in node.attr:
            places = node.attr["_class"].list.s
            places[:] = [renamed(one.decode()).encode() for one in places]
    for attributes in definition.arg_attr.values():
        attributes.attr.pop("_user_specified_name", None)

    results = [renamed(definition.ret[one.name]) for one in signature.output_arg]
    definition.ret.clear()
    for index, (output, result) in enumerate(zip(signature.output_arg, results, strict=True)):
        output.name = f"result{index}"
        definition.ret[output.name] = result
    signature.control_output[:] = sorted(map(renamed, definition.control_ret.values()))
    definition.control_ret.clear()
    definition.control_ret.update({name: name for name in signature.control_output})

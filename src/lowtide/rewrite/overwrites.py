"""Lets a kernel write its result over an operand that nothing needs afterwards."""

from collections.abc import Sequence
from dataclasses import replace

from lowtide.core.graph import Graph, Operator
from lowtide.ir.calls import Derived, KernelCall, View, views
from lowtide.ir.kernels import WRITERS
from lowtide.rewrite.editor import Editor


def allow_overwrites(graph: Graph) -> Graph:
    editor, outputs = Editor(graph), set(graph.outputs)
    last_reader = {value: index for index, operator in enumerate(graph.operators) for value in operator.reads}
    for index, operator in enumerate(graph.operators):
        if donors := _donors(graph, operator):
            dying = [value for value in donors if last_reader[value] == index and value not in outputs]
            editor.replace(operator.name, replace(operator, overwrites=(dying or donors)[0]))
    return editor.finish()


def overwritable(target: str, call: KernelCall, device: str) -> Sequence[int]:
    """The positions of the arguments that the result may be written over, given equal layouts."""
    # Where a complex kernel's result overlaps an operand, it takes a loop that rounds differently.
    if target not in WRITERS or any("complex" in view.layout.dtype for view in views(call)):
        return ()
    if "softmax" in target:
        dim, rows = call.args[2 if "backward" in target else 1], call.args[0].layout
        rowwise = rows.shape and dim % len(rows.shape) == len(rows.shape) - 1 and rows.is_contiguous
        return (0,) if rowwise and (device == "cpu" or "log_softmax" in target) else ()
    binary = target.endswith(".Tensor") or "backward" in target
    return range(len(call.args)) if binary else (0,)


def _donors(graph: Graph, operator: Operator) -> list[int]:
    call = operator.call
    if not isinstance(call, KernelCall) or operator.target not in WRITERS or not (made := call.results[0]):
        return []
    offered = [call.args[at] for at in overwritable(operator.target, call, graph.device)]
    return [
        donor.value
        for donor in offered
        if isinstance(donor, View)
        and graph.sizes_bytes[donor.value] == graph.sizes_bytes[made.value]
        and graph.values[donor.value] not in graph.held_storages
        and isinstance(donor.slot, Derived) == isinstance(made.slot, Derived)
        and all(view.layout == made.layout for view in views((call.args, call.kwargs)) if view.value == donor.value)
    ]

"""Splits a convolution's backward in two, so that the gradient of its weight can be worked out at another time."""

from dataclasses import replace

from lowtide.core.graph import Graph, Operator
from lowtide.ir.calls import KernelCall, views
from lowtide.rewrite.editor import Editor

_TARGET = "aten.convolution_backward.default"


def split_convolution_backward(graph: Graph) -> Graph:
    editor = Editor(graph)
    for operator in graph.operators:
        call = operator.call
        if operator.target == _TARGET and isinstance(call, KernelCall) and call.args[-1][0] and any(call.args[-1][1:]):
            wanted = call.args[-1]
            of_input = _part(operator, call, "input", (True, False, False))
            editor.replace(operator.name, of_input, _part(operator, call, "weight", (False, *wanted[1:])))
    return editor.finish()


def _part(operator: Operator, call: KernelCall, name: str, mask: tuple[bool, ...]) -> Operator:
    """A kernel may return a gradient that it was not asked for. That one stays with the weight's."""
    results = tuple(view if (at == 0) == mask[0] else None for at, view in enumerate(call.results))
    part = replace(call, args=(*call.args[:-1], mask), results=results)
    return replace(
        operator,
        name=f"{operator.name}/{name}",
        makes=tuple(view.value for view in results if view),
        flops=operator.flops * any(mask[:2]) // sum(call.args[-1][:2]),
        moved_bytes=sum(view.layout.span_bytes for view in views(part)),
        call=part,
    )

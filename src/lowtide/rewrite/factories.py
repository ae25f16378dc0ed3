"""`zeros_like(x)` and its kind read the shape of `x` and not its data. As plain factories they let `x` go sooner."""

from dataclasses import replace

from lowtide.core.graph import Graph
from lowtide.ir.calls import RESULT_SHAPE, RESULT_STRIDE, Constant, Extent, KernelCall, View
from lowtide.rewrite.editor import Editor

_FILLS = {
    **dict.fromkeys(("aten.empty_like.default", "aten.new_empty.default", "aten.new_empty_strided.default")),
    **dict.fromkeys(("aten.zeros_like.default", "aten.new_zeros.default"), 0),
    **dict.fromkeys(("aten.ones_like.default", "aten.new_ones.default"), 1),
}


def drop_templates(graph: Graph) -> Graph:
    editor = Editor(graph)
    for operator in graph.operators:
        call = operator.call
        if operator.target in _FILLS and isinstance(call, KernelCall) and (made := call.results[0]):
            fill = _FILLS[operator.target]
            if (fill is None or made.layout.is_contiguous) and not made.layout.conj and not made.layout.neg:
                target, plain = factory_call(made, fill, call)
                moved_bytes = 0 if fill is None else made.layout.span_bytes
                editor.replace(
                    operator.name, replace(operator, reads=(), target=target, moved_bytes=moved_bytes, call=plain)
                )
    return editor.finish()


def factory_call(made: View, fill: int | None, like: KernelCall) -> tuple[str, KernelCall]:
    """The target and call that make this tensor, empty or filled, under the switches of `like`."""
    layout = made.layout
    options = ("dtype", Constant("torch", layout.dtype)), ("device", Constant("device", layout.device))
    shape, stride = Extent(layout.shape, RESULT_SHAPE), Extent(layout.stride, RESULT_STRIDE)
    target, second = ("aten.empty_strided.default", stride) if fill is None else ("aten.full.default", fill)
    return target, KernelCall((shape, second), options, (made,), switches=like.switches)

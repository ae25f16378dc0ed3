"""The CPU's dropout draws zeros and ones into a floating-point tensor. This draws them into one byte each instead.

The draws are the same. A plan can keep the bytes, and widen them again for far less than a redraw.
"""

import math
from dataclasses import replace

from lowtide.core.graph import Graph, Operator, Storage, allocation_bytes
from lowtide.ir.calls import KernelCall, View
from lowtide.rewrite.editor import Editor
from lowtide.rewrite.factories import factory_call


def narrow_masks(graph: Graph) -> Graph:
    editor = Editor(graph)
    for operator in graph.operators:
        call = operator.call
        if operator.target != "aten.bernoulli_.float" or not isinstance(call, KernelCall) or operator.once:
            continue
        wide, storage = call.args[0], graph.storages[graph.values[call.args[0].value]]
        elements = wide.layout.span_bytes // wide.layout.item_bytes
        dense = elements == max(1, math.prod(wide.layout.shape)) and storage.size_bytes == wide.layout.span_bytes
        if wide.layout.is_floating and wide.layout.device == "cpu" and dense:
            narrow = Storage(allocation_bytes(elements, graph.device), storage.role, storage.name, storage.spillable)
            editor.replace(operator.name, *_through_bytes(editor, operator, call, narrow))
    return editor.finish()


def _through_bytes(editor: Editor, draw: Operator, call: KernelCall, narrow: Storage) -> tuple[Operator, ...]:
    wide: View = call.args[0]
    blank = View(editor.new_value(narrow), wide.layout._replace(dtype="bool"), wide.slot)
    drawn = blank._replace(value=editor.next_value(blank.value))
    plain = replace(draw, reads=(), writes=(), random=False, moved_bytes=0)
    target, making = factory_call(blank, None, call)
    return (
        replace(plain, name=f"{draw.name}/empty", makes=(blank.value,), target=target, call=making),
        replace(
            draw,
            reads=(blank.value,),
            writes=((blank.value, drawn.value),),
            moved_bytes=2 * blank.layout.span_bytes,
            call=replace(call, args=(blank, *call.args[1:])),
        ),
        replace(
            plain,
            name=f"{draw.name}/widen",
            reads=(wide.value, drawn.value),
            writes=draw.writes,
            target="aten.copy_.default",
            moved_bytes=2 * wide.layout.span_bytes + drawn.layout.span_bytes,
            call=replace(call, args=(wide, drawn), kwargs=()),
        ),
    )

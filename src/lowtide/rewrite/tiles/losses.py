"""Splits a negative log-likelihood into one number for each row, and a small loss over those numbers.

The small loss adds up in eager's order, so the bits are eager's. Its count of rows is worked out apart, from the
targets alone. Backward then need not wait for the loss, and a tile can go forward and backward in one go.
"""

from collections.abc import Callable
from typing import Any

from lowtide.core.graph import Graph, Operator
from lowtide.ir.calls import Constant, KernelCall, Layout, View, derived
from lowtide.ir.dimensions import NO_REDUCTION
from lowtide.rewrite.editor import Editor, kernel_like
from lowtide.rewrite.tiles.members import with_own_shape

TARGET = "aten.nll_loss_forward.default"
ROWS = "/rows"
"""How the name of the part that can be cut ends."""


def split_losses(graph: Graph, wanted: Callable[[Operator], bool]) -> Graph:
    editor = Editor(graph)
    for operator in graph.operators:
        call = operator.call
        if operator.target == TARGET and isinstance(call, KernelCall) and wanted(operator):
            scores, _, weight, reduction, _ = call.args
            if len(scores.layout.shape) == 2 and (weight is None or reduction == NO_REDUCTION):
                editor.replace(operator.name, *_parts(editor, operator, call))
    return editor.finish()


def _vector(layout: Layout) -> Layout:
    return layout._replace(stride=(1,), offset=0)


def _column(layout: Layout) -> Layout:
    return layout._replace(shape=(*layout.shape, 1), stride=(1, 1), offset=0)


def _parts(editor: Editor, loss: Operator, call: KernelCall) -> list[Operator]:
    scores, targets, _, reduction, ignored = call.args
    (total, count), dtype = call.results, scores.layout.dtype
    assert total and count

    def new(dtype: str, rule: Callable[[Layout], Layout] = _vector) -> View:
        view = derived(targets._replace(layout=targets.layout._replace(dtype=dtype)), rule)
        return editor.new_view(view, like=total.value)

    def part(name: str, target: str, args: tuple[Any, ...], *results: View | None, **options: Any) -> Operator:
        return kernel_like(loss, name, target, with_own_shape(target, KernelCall(args, (*options.items(),), results)))

    options = {"dtype": Constant("torch", dtype), "device": Constant("device", scores.layout.device)}
    if reduction == NO_REDUCTION:
        return [
            part("count", "aten.full.default", ((), 0), count, **options),
            part(ROWS[1:], TARGET, call.args, total, None),
        ]
    flags, classes, zeros, losses, picked = new("bool"), new("int64"), new(dtype, _column), new(dtype), new(dtype)
    column = derived(picked, _column)
    return [
        part("ignored", "aten.eq.Scalar", (targets, ignored), flags),
        part("classes", "aten._to_copy.default", (flags,), classes, dtype=Constant("torch", "int64")),
        part("zeros", "aten.full.default", ((), 0), zeros, **options),
        part("count", TARGET, (zeros, classes, None, reduction, 1), None, count),
        part(ROWS[1:], TARGET, (scores, targets, None, NO_REDUCTION, ignored), losses, None),
        part("picked", "aten.neg.default", (losses,), picked),
        part("total", TARGET, (column, classes, None, reduction, 1), total, None),
    ]

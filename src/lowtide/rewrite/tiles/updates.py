"""Has an optimizer update a large parameter a few rows at a time: its temporaries are as large as what it updates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lowtide.core.graph import Graph, RowUpdate
from lowtide.ir.calls import UpdateCall
from lowtide.ir.optimizers import is_elementwise
from lowtide.rewrite.editor import Editor
from lowtide.rewrite.tiles.exactness import fills_lanes

_ROWS = 64


def find_row_updates(graph: Graph, tile_bytes: int, exact: bool) -> Iterator[RowUpdate]:
    for operator in graph.operators:
        if isinstance(call := operator.call, UpdateCall) and _can_split(call):
            layout = call.members[0].parameter.layout
            length, row = layout.shape[0], math.prod(layout.shape[1:])
            rows = _ROWS * 2 ** max(0, int(math.log2(max(1, tile_bytes / (_ROWS * row * layout.item_bytes)))))
            if length >= 2 * rows and layout.span_bytes >= 2 * tile_bytes and (splits_alike(call, rows) or not exact):
                yield RowUpdate(str(operator.name), rows)


def splits_alike(call: UpdateCall, rows: int) -> bool:
    """Whether this many rows at a time give the same bits."""
    layout = call.members[0].parameter.layout
    if not _is_by_element(call) or layout.shape[0] < 2 * rows:
        return False
    length, row = layout.shape[0], math.prod(layout.shape[1:])
    counts = (length * row, rows * row, length % rows * row)
    return layout.device != "cpu" or all(fills_lanes(count, call.switches) for count in counts)


def _is_by_element(call: UpdateCall) -> bool:
    (parameter, _, gradient, _), *others = call.members
    layouts = [view.layout for view in (parameter, gradient) if view]
    is_plain = all(each.is_contiguous and each.is_floating and each.span_bytes and each.shape for each in layouts)
    return not others and is_plain and is_elementwise(call.optimizer)


def _can_split(call: UpdateCall) -> bool:
    """A fused one has no temporaries."""
    return _is_by_element(call) and not dict(call.members[0].options).get("fused")


def split_updates(graph: Graph, updates: Sequence[RowUpdate]) -> Graph:
    editor, rows = Editor(graph), {each.operator: each.rows for each in updates}
    for operator in graph.operators if rows else ():
        if operator.name in rows and isinstance(call := operator.call, UpdateCall) and _can_split(call):
            editor.replace(operator.name, replace(operator, call=replace(call, rows=rows[str(operator.name)])))
    return editor.finish()

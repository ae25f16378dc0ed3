"""Gives each use of a scratch matrix a matrix of its own, as in a loss that a library has chunked by hand.

An operator that overwrites all that is then read needs none of the old content. While it seems to, all of the matrix
must last from one use to the next, and no tile of it can go. Kernels and layouts stay as they were, so the bits do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from lowtide.core.graph import Graph, Narrowing, Operator
from lowtide.ir.calls import KernelCall, Layout, View, derived, views, with_views
from lowtide.rewrite.editor import Editor, kernel_like
from lowtide.rewrite.factories import factory_call
from lowtide.rewrite.tiles.buffers import scratch_matrices, uses
from lowtide.rewrite.tiles.members import with_own_shape

_OVERWRITES = "aten.mm.out", "aten.copy_.default"


def find_renewals(graph: Graph, least_bytes: int, taken: set[str]) -> Iterator[Narrowing]:
    for operators in scratch_matrices(graph, least_bytes):
        if operators[0].name not in taken and len(operators) > 1 and holds(operators):
            width = next(views(operators[0].call)).layout.shape[-1]
            yield Narrowing(tuple(str(each.name) for each in operators), width, renewed=True)


def holds(operators: Sequence[Operator]) -> bool:
    """Whether each uses the very elements that were last overwritten. `operators` may be the first few."""
    latest = None
    for operator, call, own in list(uses(operators))[1:]:
        layouts = [view.layout for view in views(call) if view.value in own]
        if not isinstance(call, KernelCall) or not layouts:
            return False
        if _overwrites(operator, own):
            latest = _elements(layouts[0])
        if any(each.offset or _elements(each) != latest for each in layouts):
            return False
    return True


def _overwrites(operator: Operator, own: set[int]) -> bool:
    is_written = any(old in own for old, _ in operator.writes)
    return (
        operator.target in _OVERWRITES and is_written and sum(view.value in own for view in views(operator.call)) == 1
    )


def _elements(layout: Layout) -> object:
    return layout.dtype, sorted(
        (step, size) for size, step in zip(layout.shape, layout.stride, strict=True) if size > 1
    )


def _same(layout: Layout) -> Layout:
    return layout


def _nothing(layout: Layout) -> Layout:
    return layout._replace(shape=(0,) * len(layout.shape), stride=(1,) * len(layout.shape))


def renew(graph: Graph, renewals: Sequence[Narrowing]) -> Graph:
    for renewal in renewals:
        editor, by_name = Editor(graph), {operator.name: operator for operator in graph.operators}
        maker, *_ = operators = [by_name[name] for name in renewal.operators]
        made = derived(next(views(maker.call)), _nothing)
        call = replace(cast(KernelCall, maker.call), results=(editor.new_view(made, made.value, made.value),))
        editor.replace(maker.name, replace(maker, call=with_own_shape(maker.target, call)))
        for operator, _, own in list(uses(operators))[1:]:
            parts = _renewed(editor, operator, own) if _overwrites(operator, own) else [operator]
            for old, new in parts[-1].writes:
                if new in own:
                    editor.next_value(old, new)
            editor.replace(operator.name, *parts)
        graph = editor.finish()
    return graph


def _renewed(editor: Editor, operator: Operator, own: set[int]) -> list[Operator]:
    call, ((old, new),) = cast(KernelCall, operator.call), operator.writes
    fresh = editor.new_view(derived(next(view for view in views(call) if view.value in own), _same), old)

    def moved(view: View) -> View:
        return view._replace(value=fresh.value) if view.value == old else view

    target, empty = factory_call(fresh, None, call)
    reads = tuple(fresh.value if value == old else value for value in operator.reads)
    writer = replace(operator, reads=reads, writes=((fresh.value, new),), call=with_views(call, moved))
    return [kernel_like(operator, "fresh", target, with_own_shape(target, empty)), writer]

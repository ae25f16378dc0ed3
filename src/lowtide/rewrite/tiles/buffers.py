"""Narrows a scratch matrix of which a step uses only the first columns, as in a chunked loss on few classes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lowtide.core.graph import Graph, Narrowing, Operator
from lowtide.ir import kernels
from lowtide.ir.calls import KernelCall, Layout, Part, Trial, View, derived, views, with_views
from lowtide.ir.tensors import find_operator
from lowtide.rewrite.editor import Editor
from lowtide.rewrite.tiles.exactness import Tester
from lowtide.rewrite.tiles.members import with_own_shape

_MAKER = "aten.empty.memory_format"
_UNIT = 64
"""A row stays longer than what is used of it, and keeps its alignment, so pointwise loops stay as they were."""


@dataclass(frozen=True, slots=True)
class _Narrowed:
    width: int

    def __call__(self, layout: Layout) -> Layout:
        shape = tuple(
            min(n, self.width) if step == 1 else n for n, step in zip(layout.shape, layout.stride, strict=True)
        )
        return layout._replace(shape=shape, stride=tuple(1 if step == 1 else self.width for step in layout.stride))


def scratch_matrices(graph: Graph, least_bytes: int) -> Iterator[list[Operator]]:
    """For each that has this many bytes or more: its maker, and then all that use it."""
    users, lasting = defaultdict(list), {graph.values[value] for value in graph.outputs}
    for operator in graph.operators:
        for storage in {graph.values[value] for value in operator.reads + operator.makes}:
            users[storage].append(operator)
    for storage, operators in users.items():
        if (
            operators[0].target == _MAKER
            and storage not in lasting
            and graph.storages[storage].size_bytes >= least_bytes
        ):
            yield operators


def find_narrowings(graph: Graph, least_bytes: int, tester: Tester | None) -> Iterator[Narrowing]:
    """Each saves half of a buffer that has `least_bytes` or more."""
    for maker, *others in scratch_matrices(graph, least_bytes):
        storage = graph.values[maker.makes[0]]
        used = [view.layout for each in others for view in views(each.call) if graph.values[view.value] == storage]
        columns = [size for each in used for size, step in zip(each.shape, each.stride, strict=True) if step == 1]
        old = next(views(maker.call)).layout.shape[-1]
        narrowing = Narrowing(
            tuple(str(each.name) for each in (maker, *others)),
            (max(columns, default=old) // _UNIT + 1) * _UNIT + old % _UNIT,
        )
        if 2 * narrowing.width <= old and holds(narrowing, [maker, *others], tester):
            yield narrowing


def holds(narrowing: Narrowing, operators: Sequence[Operator], tester: Tester | None) -> bool:
    """`operators` are the narrowing's, or its first few."""
    made = next(views(operators[0].call)).layout
    for operator, call, own in list(uses(operators))[1:]:
        layouts = [view.layout for view in views(call) if view.value in own]
        if not isinstance(call, KernelCall) or not all(_is_left_part(each, made, narrowing.width) for each in layouts):
            return False
        if tester and not kernels.is_pointwise(find_operator(operator.target)):
            part = Part(_narrowed(call, own, narrowing), tuple(view.layout for view in views(call)))
            if operator.random or not tester(Trial(operator.target, call, (part,))):
                return False
    return len(made.shape) == 2


def _is_left_part(layout: Layout, made: Layout, width: int) -> bool:
    if layout.offset or layout.dtype != made.dtype or sorted(layout.stride) != [1, made.shape[-1]]:
        return False
    return layout.shape[layout.stride.index(1)] < width


def uses(operators: Sequence[Operator]) -> Iterator[tuple[Operator, object, set[int]]]:
    """Each with its call, and with the buffer's values so far."""
    own = set(operators[0].makes)
    for operator in operators:
        own = own | {new for old, new in operator.writes if old in own}
        yield operator, operator.call, own


def _narrowed(call: KernelCall, own: set[int], narrowing: Narrowing) -> KernelCall:
    return with_views(call, lambda view: derived(view, _Narrowed(narrowing.width)) if view.value in own else view)


def narrow(graph: Graph, narrowings: Sequence[Narrowing]) -> Graph:
    for narrowing in narrowings:
        editor, by_name = Editor(graph), {operator.name: operator for operator in graph.operators}
        operators, values = [by_name[name] for name in narrowing.operators], set[int]()
        for operator, call, values in uses(operators):
            assert isinstance(call, KernelCall)
            narrowed = with_own_shape(operator.target, _narrowed(call, values, narrowing))
            editor.replace(operator.name, replace(operator, call=narrowed, overwrites=None))
        made: View = derived(next(views(operators[0].call)), _Narrowed(narrowing.width))
        editor.new_view(made, made.value, made.value)
        for value in values - {made.value}:
            editor.next_value(made.value, value)
        graph = editor.finish()
    return graph

"""Splits an operator on lists of tensors, such as `_foreach_norm`, so that it never needs all gradients at once.

Each part is the same kernel on a few of the tensors. On the CPU that kernel is a loop over them. On CUDA one odd tensor
takes a whole list off the fast path, which rounds differently, so only lists that have none are split there.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from lowtide.core.graph import LEAST_HOME_BYTES, Graph, Operator
from lowtide.ir.calls import READ, KernelCall, View, views, with_views
from lowtide.ir.kernels import bound, written_names
from lowtide.ir.tensors import find_operator
from lowtide.rewrite.editor import Editor

_PREFIXES = "aten._foreach_", "aten._amp_foreach_", "aten._fused_adam", "aten._fused_sgd", "aten._fused_adagrad"
_MOST_PARTS = 256


def split_lists(graph: Graph, commits: Collection[str], reluctant: Collection[str]) -> Graph:
    """A write to state is split only if it waits for the end of the step's Python: half of one cannot be skipped."""
    editor = Editor(graph)
    last_read = max((at for at, each in enumerate(graph.operators) if each.target == READ), default=-1)
    for index, operator in enumerate(graph.operators):
        if not operator.target.startswith(_PREFIXES) or not isinstance(call := operator.call, KernelCall):
            continue
        writes_state = any(graph.values[old] in graph.held_storages for old, _ in operator.writes)
        waits = operator.name in commits or (operator.name in reluctant and index > last_read)
        if (waits or not writes_state) and _splits_alike(operator, call) and len(runs := list(_runs(call))) > 1:
            editor.replace(operator.name, *_parts(editor, operator, call, runs))
    return editor.finish()


def _lists(call: KernelCall) -> list[tuple[Any, ...]]:
    return [item for item in call.args if type(item) is tuple and item]


def _splits_alike(operator: Operator, call: KernelCall) -> bool:
    lists = _lists(call)
    if (
        not lists
        or len({*map(len, lists), len(call.results if any(call.results) else lists[0])}) > 1
        or operator.random
    ):
        return False
    if operator.target.startswith("aten._foreach_addc") and operator.target.endswith(".Tensor"):
        return False  # one tensor holds a number for each
    if any(type(item) is tuple for _, item in call.kwargs):
        return False
    for layouts in ([view.layout for view in views(each)] for each in lists):
        if any(each.device != "cpu" for each in layouts):
            is_usual = all(each.is_contiguous and each.is_floating and each.span_bytes for each in layouts)
            shapes = [each.shape for each in layouts] == [view.layout.shape for view in views(lists[0])]
            if not is_usual or len({each[3:] for each in layouts}) > 1 or not (shapes or not layouts[0].shape):
                return False
    return True


def _runs(call: KernelCall) -> Iterator[slice]:
    """Neighbours, of about equal bytes. Small tensors stay together."""
    sizes_bytes = [view.layout.span_bytes for view in views(_lists(call)[0])]
    least_bytes, start, total_bytes = max(LEAST_HOME_BYTES, sum(sizes_bytes) // _MOST_PARTS), 0, 0
    for at, size_bytes in enumerate(sizes_bytes):
        if total_bytes >= least_bytes and size_bytes >= LEAST_HOME_BYTES:
            yield slice(start, at)
            start, total_bytes = at, 0
        total_bytes += size_bytes
    yield slice(start, len(sizes_bytes))


def _parts(editor: Editor, operator: Operator, call: KernelCall, runs: list[slice]) -> Iterator[Operator]:
    """A storage that several parts write gets a version for each."""
    kernel, finals = find_operator(operator.target), dict(operator.writes)
    calls = [
        replace(
            call,
            args=tuple(x[run] if type(x) is tuple else x for x in call.args),
            results=call.results[run] if any(call.results) else call.results,
        )
        for run in runs
    ]
    named = [bound(kernel, each.args, dict(each.kwargs)) for each in calls]
    written = [{view.value for name in written_names(kernel) for view in views(each.get(name))} for each in named]
    left, current = Counter(value for each in written for value in each), dict[int, int]()
    total_bytes = max(1, sum(view.layout.span_bytes for view in views(call)))

    def latest(view: View) -> View:
        return view._replace(value=current.get(view.value, view.value))

    for number, (own, changed) in enumerate(zip(calls, written, strict=True)):
        own, writes = with_views(own, latest), []
        for value in sorted(changed):
            left[value] -= 1
            writes.append((current.get(value, value), editor.next_value(value) if left[value] else finals[value]))
            current[value] = writes[-1][1]
        share = sum(view.layout.span_bytes for view in views(own)) / total_bytes
        yield replace(
            operator,
            name=f"{operator.name}/item{number}",
            reads=tuple(dict.fromkeys(view.value for view in views((own.args, own.kwargs)))),
            makes=tuple(view.value for view in own.results if view),
            writes=tuple(writes),
            flops=int(share * operator.flops),
            moved_bytes=int(share * operator.moved_bytes),
            call=own,
        )

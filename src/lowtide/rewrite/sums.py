"""Autograd adds two gradients in place. This gives the sum a storage of its own, where others read the first term too.

In place, all those readers must run before the sum. At a residual connection one of them makes a weight's gradient,
which is better made late. Where the term dies at the sum, the plan still writes the result over it.
"""

import math
from collections import defaultdict
from dataclasses import replace

from lowtide.core.graph import Graph, Operator, Phase
from lowtide.ir.calls import KernelCall, UpdateCall, View
from lowtide.rewrite.editor import Editor


def separate_sums(graph: Graph) -> Graph:
    readers, versions = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for index, operator in enumerate(graph.operators):
        for value in operator.reads:
            readers[value].append(index)
    for value, storage in enumerate(graph.values):
        versions[storage].append(value)
    editor, outputs, ends = Editor(graph), set(graph.outputs), {}
    for operator in graph.operators:
        if not (term := _whole_term(graph, operator, versions)) or len(readers[term.value]) < 2:
            continue
        storage, call = graph.values[term.value], operator.call
        later = [value for value in versions[storage] if value >= operator.writes[0][1]]
        users = [at for value in versions[storage] for at in readers[value]]
        if outputs.isdisjoint(later) and all(
            isinstance(graph.operators[at].call, KernelCall | UpdateCall) for at in users
        ):
            assert isinstance(call, KernelCall)
            total = editor.new_value(replace(graph.storages[storage], eager_until=None), spare=later[0])
            for value in later[1:]:
                editor.next_value(total, spare=value)
            apart = replace(call, results=(term._replace(value=total),))
            editor.replace(
                operator.name, replace(operator, target="aten.add.Tensor", makes=(total,), writes=(), call=apart)
            )
            ends[storage] = max(*users, graph.storages[storage].eager_until or 0)
    graph = editor.finish()
    storages = (replace(each, eager_until=ends[at]) if at in ends else each for at, each in enumerate(graph.storages))
    return replace(graph, storages=tuple(storages)) if ends else graph


def _whole_term(graph: Graph, operator: Operator, versions: dict[int, list[int]]) -> View | None:
    """The written term of such a sum, if both terms are dense and laid out as that one was made."""
    call = operator.call
    is_sum = operator.target == "aten.add_.Tensor" and operator.phase is Phase.BACKWARD and not operator.once
    if not is_sum or not isinstance(call, KernelCall) or not isinstance(other := call.args[1], View):
        return None
    term, layout = call.args[0], call.args[0].layout
    first = versions[graph.values[term.value]][0]
    maker = graph.operators[graph.producers[first]].call if first in graph.producers else None
    is_whole = isinstance(maker, KernelCall) and any(each and each[:2] == (first, layout) for each in maker.results)
    is_dense = layout.span_bytes == math.prod(layout.shape) * layout.item_bytes and not layout.offset
    is_plain = layout.is_floating and "complex" not in layout.dtype and not layout.neg
    return term if is_whole and is_dense and is_plain and other.layout == layout else None

"""An order in which all work on one piece of state comes together, and as soon as it can, so that one fetch serves it.

Forward and backward keep their listed order. Clipping, accumulation and updates *float*. One that ends a chain, or that
reduces a tensor to a few numbers, runs as soon as it can. The others wait for the first that needs them. O(reads).
"""

from collections import defaultdict

from lowtide.core.graph import COLLECTIVE, Graph, Operator, Phase
from lowtide.ir.calls import READ, RELEASE

_REDUCTION = 16


def floating(graph: Graph) -> list[bool]:
    """By operator."""
    backward = (index for index, each in enumerate(graph.operators) if each.phase is Phase.BACKWARD)
    last = max(backward, default=len(graph.operators) if _has_modules(graph) else -1)
    return [
        (index > last or each.phase is Phase.UPDATE or _writes_state(graph, each))
        and not each.target.startswith((COLLECTIVE, READ, RELEASE))
        and not (index > last >= 0 and each.module and each.phase is Phase.FORWARD)
        for index, each in enumerate(graph.operators)
    ]


def _has_modules(graph: Graph) -> bool:
    return any(each.module and each.phase is Phase.FORWARD for each in graph.operators)


def _writes_state(graph: Graph, operator: Operator) -> bool:
    return any(graph.values[old] in graph.held_storages for old, _ in operator.writes)


def gathered_order(graph: Graph) -> list[int]:
    earlier, floats, soonest = _predecessors(graph), floating(graph), list[int]()
    for index, own in enumerate(earlier):
        soonest.append(max((soonest[at] for at in own), default=-1) if floats[index] else index)
    turns, wanted_at = [(0, 0)] * len(earlier), dict[int, tuple[int, int]]()
    for index in reversed(range(len(earlier))):
        waits = floats[index] and index in wanted_at and not _reduces(graph, graph.operators[index])
        turns[index] = turn = wanted_at[index] if waits else (soonest[index], index)
        for at in earlier[index]:
            wanted_at[at] = min(turn, wanted_at.get(at, turn))
    return sorted(range(len(earlier)), key=turns.__getitem__)


def _reduces(graph: Graph, operator: Operator) -> bool:
    read_bytes, made_bytes = (sum(graph.sizes_bytes[v] for v in each) for each in (operator.reads, operator.makes))
    return not operator.writes and _REDUCTION * made_bytes < read_bytes


def _predecessors(graph: Graph) -> list[set[int]]:
    found, readers = [set[int]() for _ in graph.operators], defaultdict[int, list[int]](list)
    for earlier, later in graph.first_run_order:
        found[later].add(earlier)
    for index, operator in enumerate(graph.operators):
        found[index].update(graph.producers[value] for value in operator.reads if value in graph.producers)
        found[index].update(at for old, _ in operator.writes for at in readers[old])
        for value in operator.reads:
            readers[value].append(index)
    return found

"""Lists a graph's operators again once some of them have become one."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from lowtide.core.graph import Graph


def predecessors(graph: Graph) -> list[set[int]]:
    """For each operator, those that must be listed before it."""
    found, readers = list[set[int]](), defaultdict[int, list[int]](list)
    for at, operator in enumerate(graph.operators):
        found.append({graph.producers[value] for value in operator.reads if value in graph.producers})
        found[at].update(reader for old, _ in operator.writes for reader in readers[old])
        for value in operator.reads:
            readers[value].append(at)
    for earlier, later in graph.first_run_order:
        found[later].add(earlier)
    return found


def sorted_heads(earlier: Sequence[set[int]], heads: Sequence[int]) -> list[int] | None:
    """`heads` has for each operator the one that stands for it. They keep their order where they can.

    None if they form a cycle. Kahn's algorithm, in O(edges + operators log operators).
    """
    needs, later = {head: set[int]() for head in heads}, defaultdict(list)
    for at, head in enumerate(heads):
        needs[head].update(heads[each] for each in earlier[at] if heads[each] != head)
    for head, others in needs.items():
        for other in others:
            later[other].append(head)
    ready, order = sorted(head for head, others in needs.items() if not others), []
    while ready:
        order.append(done := heapq.heappop(ready))
        for head in later[done]:
            needs[head].remove(done)
            if not needs[head]:
                heapq.heappush(ready, head)
    return order if len(order) == len(needs) else None

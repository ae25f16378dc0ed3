"""Adds spills and fetches to a list of runs: whenever memory is short, what is needed latest goes (Belady, 1966).

Transfers block here. A value that has a copy elsewhere goes for nothing. O(reads × log values).
"""

import heapq
from collections.abc import Collection, Sequence

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Instruction

_NEVER = 2**62


def with_transfers(
    graph: Graph, costs: Costs, runs: Sequence[int], movable: Collection[int], limit_bytes: int
) -> list[Instruction]:
    """Only `movable` storages leave. Where that is not enough, the limit is passed."""
    sizes, away, outputs = graph.sizes_bytes, graph.away, set(graph.outputs)
    staying = {value for value in outputs if graph.values[value] not in away}
    first_uses, later_uses = _next_uses(graph, runs)
    stored = {value for value in graph.initial if graph.values[value] in away}
    resident = {v: first_uses.get(v, _NEVER) for v in set(graph.initial) - stored if v in staying or v in first_uses}
    live_bytes, latest, found = sum(sizes[value] for value in resident), list[tuple[int, int]](), list[Instruction]()
    for turn, (index, uses) in enumerate(zip(runs, later_uses, strict=True)):
        operator, workspace_bytes = graph.operators[index], costs.operators[index].workspace_bytes
        missing = [value for value in operator.reads if value not in resident]
        live_bytes -= sum(sizes[value] for value in operator.results if resident.pop(value, None) is not None)
        live_bytes += sum(sizes[value] for value in (*missing, *operator.makes))
        donor = operator.overwrites
        needed_bytes = workspace_bytes - (sizes[donor] if donor in uses and uses[donor] == _NEVER else 0)
        while live_bytes + needed_bytes > limit_bytes and latest and -latest[0][0] > turn:
            use, value = heapq.heappop(latest)
            if resident.get(value) == -use:
                found += [Instruction(Action.SPILL, value)] * (value not in stored)
                stored.add(value)
                live_bytes -= sizes[value]
                del resident[value]
        found += [Instruction(Action.FETCH, value) for value in missing]
        found.append(Instruction(Action.RUN, index, workspace_bytes))
        live_bytes += sum(sizes[new] for _, new in operator.writes)
        for value, use in uses.items():
            at = graph.values[value]
            if at in away and value in outputs and value not in stored:
                found.append(Instruction(Action.SPILL, value))
                stored.add(value)
            if use == _NEVER and value not in staying:
                live_bytes -= sizes[value]
                resident.pop(value, None)
            else:
                resident[value] = use
                if at in movable and value not in staying:
                    heapq.heappush(latest, (-use, value))
    return found


def _next_uses(graph: Graph, runs: Sequence[int]) -> tuple[dict[int, int], list[dict[int, int]]]:
    """The first turn that reads each initial value; and for each turn, the next that reads each of its own copies."""
    upcoming, found = dict[int, int](), list[dict[int, int]]()
    for turn in reversed(range(len(runs))):
        operator = graph.operators[runs[turn]]
        uses = {value: upcoming.get(value, _NEVER) for value in operator.reads}
        uses.update((old, _NEVER) for old, _ in operator.writes)
        uses.update((value, upcoming.pop(value, _NEVER)) for value in operator.results)
        upcoming.update(dict.fromkeys(operator.reads, turn))
        found.append(uses)
    return upcoming, found[::-1]

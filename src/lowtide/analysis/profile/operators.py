"""Time by operator type, and by chain of operators: the candidates for fusion.

Every selected operator is counted in exactly one row of each table, so a table's shares add up to one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph, Operator

Row = dict[str, Any]

CHAINS = {"successors1": 1, "successors2": 2, "predecessors1": -1, "predecessors2": -2}
"""How many links each table follows; backward where negative."""


def operator_type(operator: Operator) -> str:
    """`aten.add.Tensor` is `add`. Other namespaces are kept."""
    return ".".join(operator.target.split(".")[:2]).removeprefix("aten.")


def type_rows(graph: Graph, costs: Costs, selected: Sequence[int]) -> list[Row]:
    groups = defaultdict(list)
    for index in selected:
        groups[operator_type(graph.operators[index])].append(index)
    total_s = time_s(costs, selected)
    return [{"operator": name, **_figures(costs, members, total_s)} for name, members in groups.items()]


def chain_rows(graph: Graph, costs: Costs, selected: Sequence[int], links: int) -> list[Row]:
    """Each operator with what follows it, or with what precedes it if `links` is negative. Chains read as data flows.

    `share` counts the operator that a chain is followed from. `chain_share` counts every selected member, once a row.
    """
    following = links > 0
    neighbours, types = _neighbours(graph, following), [operator_type(operator) for operator in graph.operators]
    none, many = ("(end)", "(fan-out)") if following else ("(start)", "(fan-in)")
    origins, members = defaultdict(list), defaultdict(set)
    for index in selected:
        chain = [index]
        while len(chain) <= abs(links) and len(neighbours[chain[-1]]) == 1:
            chain += neighbours[chain[-1]]
        names = [types[member] for member in chain]
        if len(chain) <= abs(links):
            names.append(many if neighbours[chain[-1]] else none)
        name = " -> ".join(names if following else reversed(names))
        origins[name].append(index)
        members[name].update(chain)
    total_s, counted = time_s(costs, selected), set(selected)
    return [
        {
            "chain": name,
            **_figures(costs, found, total_s),
            "chain_share": share(time_s(costs, members[name] & counted), total_s),
        }
        for name, found in origins.items()
    ]


def time_s(costs: Costs, operators: Iterable[int]) -> float:
    return math.fsum(costs.operators[index].time_s for index in operators)


def share(part_s: float, total_s: float) -> float:
    return part_s / total_s if total_s else 0.0


def _figures(costs: Costs, members: Sequence[int], total_s: float) -> Row:
    own_s = time_s(costs, members)
    return {"count": len(members), "time_s": own_s, "share": share(own_s, total_s)}


def _neighbours(graph: Graph, following: bool) -> list[set[int]]:
    """Links within one phase. Backward reads nearly every forward result, which would make each one a fan-out."""
    found: list[set[int]] = [set() for _ in graph.operators]
    for reader, operator in enumerate(graph.operators):
        for maker in (graph.producers[value] for value in operator.reads if value in graph.producers):
            if graph.operators[maker].phase is operator.phase:
                found[maker if following else reader].add(reader if following else maker)
    return found

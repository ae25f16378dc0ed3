"""A tiled graph's costs where its tiles cannot be measured: they follow from a stored profile of the whole graph."""

import math
from dataclasses import replace

from lowtide.core.costs import ROOFLINES, Cost, Costs
from lowtide.core.graph import Graph
from lowtide.measure.rates import Rates


def costs_from_whole(whole: Graph, costs: Costs, tiled: Graph) -> Costs:
    """A tile gets its share of the workspace, and the time that the profile's rates predict."""
    if tiled is whole:
        return costs
    rates, known = Rates(ROOFLINES[costs.device]), {}
    for operator, cost in zip(whole.operators, costs.operators, strict=True):
        rates.add(operator, cost.time_s)
        known[operator.name] = operator, cost
    least_bytes, found = min((cost.workspace_bytes for cost in costs.operators), default=0), []
    for operator in tiled.operators:
        old, cost = (
            known.get(operator.name)
            or known.get(str(operator.name).rpartition("/")[0].partition("/block")[0])
            or (None, Cost(0))
        )
        if old is None or (old.name, old.call) != (operator.name, operator.call):
            share = min(1.0, operator.moved_bytes / max(1, old.moved_bytes)) if old else 0
            cost = Cost(rates.time_s(operator), least_bytes + math.ceil(share * (cost.workspace_bytes - least_bytes)))
        found.append(cost)
    return replace(costs, graph_digest=tiled.digest, operators=tuple(found))

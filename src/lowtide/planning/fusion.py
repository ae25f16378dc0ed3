"""Decides which runs of small operators to fuse: those that compile, are faster, and find room."""

import math
from collections import Counter
from collections.abc import Callable

from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.graph import Fusion, Graph
from lowtide.ir.calls import KernelCall
from lowtide.measure.operators import operand_bytes
from lowtide.planning.tiling import Level
from lowtide.rewrite.fusion import find_fusions, fused, name_of

_SHARE_OF_ROOM = 0.5


def with_fusion(level: Level, budget: Budget, costs_of: Callable[[Graph], Costs] | None) -> Graph:
    """`budget` is in bytes. With no `costs_of` nothing runs, and every run is assumed to compile and to be faster."""
    graph, unfused = level.graph, set[str]()
    room_bytes = math.inf if budget == Budget() else (budget.size_bytes or 0) - graph.resident_bytes
    most_bytes = max(level.crowded_bytes, _SHARE_OF_ROOM * room_bytes)
    while fusions := find_fusions(graph, most_bytes, unfused):
        found = fused(graph, fusions)
        if found is None or costs_of is None:
            return found or graph
        if not (failed := _failures(graph, found, fusions, costs_of, most_bytes)):
            return found
        unfused.update(name for fusion in failed for name in fusion.operators)
    return graph


def _failures(
    apart: Graph, together: Graph, fusions: tuple[Fusion, ...], costs_of: Callable[[Graph], Costs], most_bytes: float
) -> list[Fusion]:
    """Runs of one form are judged together, so that equal layers stay equal."""
    before = dict(zip((op.name for op in apart.operators), costs_of(apart).operators, strict=True))
    after = {op.name: (op, cost) for op, cost in zip(together.operators, costs_of(together).operators, strict=True)}
    gains_s, forms, least_bytes = Counter[str](), [], min(cost.workspace_bytes for cost in before.values())
    for fusion in fusions:
        operator, cost = after[name_of(fusion)]
        assert isinstance(operator.call, KernelCall)
        forms.append(form := operator.call.args[0])
        workspace_bytes = cost.workspace_bytes - least_bytes
        fits = workspace_bytes <= max(most_bytes - operand_bytes(together, operator), most_bytes / 8)
        apart_s = sum(before[name].time_s for name in (*fusion.operators, *fusion.repeated[-1:]))
        gains_s[form] += apart_s - cost.time_s if cost.measured and fits else -math.inf  # type: ignore[assignment]
    return [fusion for fusion, form in zip(fusions, forms, strict=True) if gains_s[form] <= 0]

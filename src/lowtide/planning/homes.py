"""What `plan` does differently where state has to live at home: when that is, and which tiles it then takes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph, Homes
from lowtide.ir.calls import UpdateCall
from lowtide.planning.request import PlanRequest
from lowtide.solve.homes import HomeChoices, plan_with_homes
from lowtide.solve.homes.search import lowest_floor
from lowtide.solve.remat.floor import Floor, peak_floor

if TYPE_CHECKING:
    from lowtide.planning.tiling import Level

_ROOMY = 0.3
"""Once the largest operator takes this share of the room, smaller tiles gain nothing."""
_WORTHWHILE_TIME = 0.02


def splits(call: UpdateCall, rows: int) -> bool:
    """A stored graph may be planned with no torch, and then nothing is streamed."""
    try:
        from lowtide.rewrite.tiles.updates import splits_alike
    except ImportError:
        return False
    return splits_alike(call, rows)


def needs_homes(graph: Graph, choices: HomeChoices, request: PlanRequest, budget_bytes: int | None) -> bool:
    """Whether no plan can do without."""
    if choices.taken or not (request.levers.homes and choices.possible and budget_bytes):
        return bool(choices.taken)
    return budget_bytes < max(sum(graph.sizes_bytes[v] for v in each) for each in (graph.initial, set(graph.outputs)))


def floor_with_homes(graph: Graph, costs: Costs, choices: HomeChoices) -> Floor:
    return peak_floor(*lowest_floor(graph, costs, choices, splits), spill=False)


def levels_for_homes(graph: Graph, choices: HomeChoices, request: PlanRequest, budget: Budget) -> Iterator["Level"]:
    """The tiles whose plan is fastest by estimated costs; and then the finest, in case that does not fit."""
    from lowtide.planning import tiling

    bare = replace(graph, homes=Homes(choices.possible))
    sizes, found = (_undecided(each) for each in tiling.levels(bare, request.exact)), list["Level"]()
    room_bytes = (budget.size_bytes or 0) - bare.resident_bytes
    for level in sizes:
        found.append(level)
        if level.crowded_bytes <= _ROOMY * room_bytes:
            break
    floors = [floor_with_homes(each.graph, each.costs, choices).size_bytes for each in found]
    possible = [each for each, size in zip(found, floors, strict=True) if size <= 0.9 * (budget.size_bytes or 0)]
    best, best_s = found[-1], float("inf")
    for level in possible if len(possible) > 1 else ():
        limits = request.limits.anew(1 / len(possible))
        plan = plan_with_homes(level.graph, level.costs, choices, budget, limits, request.levers, splits, place=False)
        if plan.peak_bytes <= (budget.size_bytes or 0) and plan.time_s < (1 - _WORTHWHILE_TIME) * best_s:
            best, best_s = level, plan.time_s
    yield best
    *_, finest = found[-1], *sizes
    if finest is not best:
        yield finest


def _undecided(level: "Level") -> "Level":
    return replace(level, graph=replace(level.graph, homes=Homes()))

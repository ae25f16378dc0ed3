"""What `plan` does differently where state has to live at home: when that is, and which tiles it then takes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph, Homes
from lowtide.ir.calls import UpdateCall
from lowtide.planning.request import PlanRequest
from lowtide.solve.homes import HomeChoices
from lowtide.solve.homes.search import fastest_time_s, lowest_floor
from lowtide.solve.remat.floor import Floor, peak_floor

if TYPE_CHECKING:
    from lowtide.planning.tiling import Level

_SMALL, _ROOMY, _CROWDED = 0.12, 0.35, 0.75
"""Shares of the room. A small tensor is not cut at first. Once the largest operator is roomy, smaller tiles gain
nothing, and one that is crowded leaves none for transfers."""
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

    bare, found = replace(graph, homes=Homes(choices.possible)), list["Level"]()
    room_bytes = max(0, (budget.size_bytes or 0) - bare.resident_bytes)
    for level in map(_undecided, tiling.levels(bare, request.exact, least_bytes=int(_SMALL * room_bytes))):
        found.append(level)
        if level.crowded_bytes <= _ROOMY * room_bytes:
            break
    best, best_s = found[-1], math.inf
    possible = [each for each in found if each.crowded_bytes <= _CROWDED * room_bytes]
    for level in possible if len(possible) > 1 else ():
        terms = budget.size_bytes or 0, request.limits.anew(1 / len(possible)), request.levers, splits
        if (time_s := fastest_time_s(level.graph, level.costs, choices, *terms)) < (1 - _WORTHWHILE_TIME) * best_s:
            best, best_s = level, time_s
    yield best
    *_, finest = map(_undecided, tiling.levels(bare, request.exact) if room_bytes else [best])
    if finest.crowded_bytes < best.crowded_bytes:
        yield finest


def _undecided(level: "Level") -> "Level":
    return replace(level, graph=replace(level.graph, homes=Homes()))

"""The price in time of each saving in memory, for recomputation, spills, both together, tiles, and homes.

Each point is what `plan` gives for its target, starting from its neighbours' plans. A plan for a tighter target is
valid for a looser one, and a plan for one lever is valid for both. So overheads never fall along a sweep, and the joint
plan is never the worse.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from lowtide.compiled import clock_s
from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.errors import InputError, unknown
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.planning.plan import Hints, plan, solved
from lowtide.planning.request import Outcome, PlanRequest, Target
from lowtide.planning.tiled_costs import costs_from_whole
from lowtide.solve.limits import Limits
from lowtide.solve.remat import NEGLIGIBLE_SAVING, Levers
from lowtide.solve.remat.floor import peak_floor

LEVERS = {
    "remat": Levers(),
    "spill": Levers(False, True),
    "joint": Levers(True, True),
    "tiles": Levers(),
    "offload": Levers(True, True, True),
}


@dataclass(frozen=True)
class Point:
    saving: float
    """The share of the reordered peak that was asked for."""
    reached: float
    """The share of it that the plan really saves, gaps included."""
    elapsed_s: float
    outcome: Outcome
    """If it does not fit, it has the lowest peak found. If no plan can meet its target, no point follows."""


def sweep(
    graph: Graph,
    costs: Costs,
    ordered: Plan,
    savings: Sequence[float],
    limits: Limits,
    levers: Sequence[str] = ("remat", "spill", "joint"),
    exact: bool = True,
) -> dict[str, list[Point]]:
    """Each lever's points, in rising order of saving. `limits` are for one point. Tiles are left out if none help."""
    for name in levers:
        if name not in LEVERS:
            raise unknown("lever", name, LEVERS)
    for saving in savings:
        if not 0 <= saving <= 1:
            raise InputError(f"a saving is a share of the peak from 0 to 1, not {saving}")
    target, found = Target.named(costs.device), dict[str, list[Point]]()
    unchanged = solved(graph, costs, target, PlanRequest(Budget(), limits), [ordered])
    for name in (name for name in LEVERS if name in levers):
        request, hints = PlanRequest(Budget(), limits, LEVERS[name], exact, tiles=name == "tiles"), Hints()
        if request.tiles:
            from lowtide.planning.tiling import levels

            if len(sizes := list(levels(graph, exact))) < 2:
                continue
            hints = Hints(levels=sizes)
        allowed = {"joint": ("remat", "spill"), "tiles": ("remat",), "offload": ("joint",)}.get(name, ())
        known = [unchanged, *(point.outcome for lever in allowed for point in found.get(lever, ()))]
        found[name] = _points(graph, costs, target, request, hints, known, sorted(set(savings)))
    return found


def _points(
    graph: Graph,
    costs: Costs,
    target: Target,
    request: PlanRequest,
    hints: Hints,
    known: list[Outcome],
    savings: list[float],
) -> list[Point]:
    """`known` begins with the plan that only reorders."""
    base, points = known[0].plan, []
    for saving in savings:
        started_s, target_bytes = clock_s(), int(base.peak_bytes * (1 - saving))
        # Those that come nearest to the target are enough.
        nearest = sorted(known[1:], key=lambda each: (max(each.plan.promise_bytes, target_bytes), each.plan.time_s))
        hints = replace(hints, plans=[base, *((each.ungrouped or each).plan for each in nearest[:2])])
        request = replace(request, budget=Budget(target_bytes))
        own = plan(graph, target, request, partial(costs_from_whole, graph, costs), hints)
        known.append(own := replace(own, plan=replace(own.plan, eager_time_s=base.eager_time_s)))
        points.append(Point(saving, 0.0, clock_s() - started_s, own))
        if target_bytes < peak_floor(own.graph, own.costs, request.levers.spill).size_bytes:
            break
    return [_best_known(point, known, base.peak_bytes) for point in points]


def _best_known(point: Point, known: list[Outcome], base_bytes: int) -> Point:
    """The point with the fastest plan that meets its target, or else with the fastest of about the lowest peak."""
    own, lowest_bytes = point.outcome, min(each.plan.promise_bytes for each in known)
    limit_bytes = float(own.budget_bytes or 0)
    if lowest_bytes > limit_bytes:
        limit_bytes = min(lowest_bytes * (1 + NEGLIGIBLE_SAVING), known[0].plan.promise_bytes)
    best = min((each for each in (own, *known) if each.plan.promise_bytes <= limit_bytes), key=lambda x: x.plan.time_s)
    if best is not own:  # its bound was for another target or lever, and does not hold here
        solves = (replace(s, bound=0.0, bound_for="every plan") if s.problem in LEVERS else s for s in best.plan.solves)
        found = replace(best.plan, solves=tuple(solves), cut_short=best.plan.cut_short or own.plan.cut_short)
        best = replace(best, plan=found, budget_bytes=own.budget_bytes)
    return replace(point, reached=1 - best.plan.promise_bytes / base_bytes if base_bytes else 0.0, outcome=best)

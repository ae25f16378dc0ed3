"""The price in time of each saving in memory, for recomputation, spills, and both together.

Each point starts from its neighbour's plan. A plan for a tighter target is valid for a looser one, and a plan for one
lever is valid for both, so overheads never fall along a sweep and the joint plan is never the worse.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowtide.core.check import check
from lowtide.core.costs import Costs
from lowtide.core.errors import InputError, unknown
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.core.simulate import with_instructions
from lowtide.solve.address import place
from lowtide.solve.compiled import clock_s
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.solve.remat import Levers, Search
from lowtide.solve.tradeoff import bounded, fastest, lowest, with_ilps

LEVERS = {each.name: each for each in (Levers(), Levers(recompute=False, spill=True), Levers(spill=True))}
_EFFORT = 0.2
"""Of a single plan's: a sweep has many points, and each has a warm start."""
_FRAGMENTATION = 0.01


@dataclass(frozen=True)
class Point:
    saving: float
    """The share of the reordered peak that was asked for."""
    reached: float
    """The share of it that the plan's live bytes really save."""
    clipped: bool
    """The target was out of reach, and the plan has the lowest peak found. No point follows this one."""
    elapsed_s: float
    plan: Plan


def sweep(
    graph: Graph,
    costs: Costs,
    ordered: Plan,
    savings: Sequence[float],
    timeout_s: float,
    limits: Limits,
    levers: Sequence[str] = ("remat", "spill", "joint"),
) -> dict[str, list[Point]]:
    """Each lever's points, in rising order of saving. `timeout_s` is for one point, and replaces the deadline."""
    for name in levers:
        if name not in LEVERS:
            raise unknown("lever", name, LEVERS)
    for saving in savings:
        if not 0 <= saving <= 1:
            raise InputError(f"a saving is a share of the peak from 0 to 1, not {saving}")
    ordered = with_instructions(
        graph, costs, ordered, [replace(instruction, release_to=None) for instruction in ordered.instructions]
    )
    found: dict[str, list[Point]] = {}
    for name in (name for name in LEVERS if name in levers):
        known = [point.plan for points in found.values() for point in points] if name == "joint" else []
        sweeper = _Sweeper(Search(graph, costs, LEVERS[name]), ordered, ordered.peak_bytes, known, timeout_s, limits)
        found[name] = sweeper.points(sorted(set(savings)))
    return {name: found[name] for name in levers}


def sweep_tiles(
    tiled: Graph, costs: Costs, ordered: Plan, savings: Sequence[float], timeout_s: float, limits: Limits
) -> list[Point]:
    """Tiles with recomputation. `ordered` is the whole graph's plan: savings and added time are counted from it."""
    start = reorder(tiled, costs, replace(limits, deadline_s=clock_s() + timeout_s))
    sweeper = _Sweeper(Search(tiled, costs, Levers()), start, ordered.peak_bytes, [], timeout_s, limits)
    points = sweeper.points(sorted(set(savings)))
    return [replace(point, plan=replace(point.plan, eager_time_s=ordered.eager_time_s)) for point in points]


@dataclass(frozen=True)
class _Sweeper:
    search: Search
    ordered: Plan
    base_bytes: int
    """What savings are shares of."""
    known: list[Plan]
    """Placed plans that these levers allow."""
    timeout_s: float
    limits: Limits

    def points(self, savings: list[float]) -> list[Point]:
        points: list[Point] = []
        for saving in savings:
            started_s = clock_s()
            limits = replace(self.limits, deadline_s=started_s + self.timeout_s)
            plan = self.solve(self.target_bytes(saving), limits)
            self.known.append(plan)
            points.append(Point(saving, 0.0, plan.peak_bytes > self.target_bytes(saving), clock_s() - started_s, plan))
            if points[-1].clipped:
                break
        return [self.best_known(point) for point in points]

    def target_bytes(self, saving: float) -> int:
        return int(self.base_bytes * (1 - saving))

    def solve(self, target_bytes: int, limits: Limits) -> Plan:
        search = self.search
        plan = min([self.ordered, *self.known], key=lambda plan: (max(plan.peak_bytes, target_bytes), plan.time_s))
        if target_bytes >= search.floor.size_bytes:
            plan = fastest(search, plan, target_bytes, limits.share(0.5), _EFFORT)
        if plan.peak_bytes > target_bytes:
            plan = lowest(search, plan, limits.share(0.7), effort=_EFFORT)
            if plan.peak_bytes < target_bytes:
                plan = fastest(search, plan, target_bytes, limits.share(0.5), _EFFORT)
        plan = with_ilps(search, plan, max(target_bytes, plan.peak_bytes), limits.share(0.6))
        plan = place(search.graph, search.costs, plan, limits, int(plan.peak_bytes * (1 + _FRAGMENTATION)))
        check(search.graph, plan, search.costs)
        return plan

    def best_known(self, point: Point) -> Point:
        """The point with the fastest of all the plans that meet its target."""
        limit_bytes = max(self.target_bytes(point.saving), point.plan.peak_bytes)
        plan = min([point.plan, *(p for p in self.known if p.peak_bytes <= limit_bytes)], key=lambda p: p.time_s)
        if plan is not point.plan:  # its bound was for another target or lever, and does not hold here
            limits = replace(self.limits, deadline_s=clock_s() + self.timeout_s - point.elapsed_s)
            solves = (
                bounded(self.search, plan, solve, limit_bytes, limits) if solve.problem in LEVERS else solve
                for solve in plan.solves
            )
            plan = replace(plan, solves=tuple(solves))
        reached = 1 - plan.peak_bytes / self.base_bytes if self.base_bytes else 0.0
        return replace(point, reached=reached, plan=plan)

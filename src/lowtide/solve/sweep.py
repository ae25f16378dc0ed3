"""The price in time of each saving in memory, for recomputation, spills, and both together.

A target is judged on the placed peak, gaps included. Each point starts from its neighbour's plan. A plan for a tighter
target is valid for a looser one, and a plan for one lever is valid for both. So overheads never fall along a sweep, and
the joint plan is never the worse.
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
from lowtide.solve.remat import NEGLIGIBLE_SAVING, Levers, Search
from lowtide.solve.tradeoff import bounded, fastest, lowest, with_ilps

LEVERS = {each.name: each for each in (Levers(), Levers(recompute=False, spill=True), Levers(spill=True))}
_EFFORT = 0.2
"""Of a single plan's: a sweep has many points, and each has a warm start."""
_FRAGMENTATION = 0.01
_GAP_ROOM = 0.003
"""The share of a target that is first left for the arena's gaps."""
_TIGHTENINGS = 3


@dataclass(frozen=True)
class Point:
    saving: float
    """The share of the reordered peak that was asked for."""
    reached: float
    """The share of it that the placed plan really saves."""
    clipped: bool
    """It misses its target, and has the lowest peak found. If no plan can meet that target, no point follows."""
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
        graph, costs, ordered, [replace(instruction, release_to=None, holes=()) for instruction in ordered.instructions]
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
    """Tiles with recomputation. `ordered` is the whole graph's plan: savings and added time are counted from it.

    There are no points if tiles save nothing.
    """
    start = reorder(tiled, costs, replace(limits, deadline_s=clock_s() + timeout_s))
    sweeper = _Sweeper(Search(tiled, costs, Levers()), start, ordered.peak_bytes, [], timeout_s, limits)
    points = sweeper.points(sorted(set(savings)))
    if all(point.reached <= NEGLIGIBLE_SAVING for point in points):
        return []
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
            plan = self.solve(target_bytes := self.target_bytes(saving), limits)
            points.append(Point(saving, 0.0, True, clock_s() - started_s, plan))
            if target_bytes < self.search.floor.size_bytes:
                break
        most_bytes = min((each.promise_bytes for each in self.known), default=0) * (1 + NEGLIGIBLE_SAVING)
        if most_bytes >= self.ordered.peak_bytes:  # the levers gain next to nothing, and may lose to reordering alone
            self.known.append(unchanged := self.unchanged())
            most_bytes = min(most_bytes, unchanged.promise_bytes)
        return [self.best_known(point, int(most_bytes)) for point in points]

    def unchanged(self) -> Plan:
        """The reordered plan, placed as tightly as it can be, with this lever's record of adding no time."""
        search, limits = self.search, replace(self.limits, deadline_s=clock_s() + self.timeout_s)
        plan = place(search.graph, search.costs, self.within(self.ordered, self.ordered.peak_bytes, limits), limits)
        check(search.graph, plan, search.costs)
        return plan

    def target_bytes(self, saving: float) -> int:
        return int(self.base_bytes * (1 - saving))

    def solve(self, target_bytes: int, limits: Limits) -> Plan:
        """Whatever gaps take a placed plan over the target is taken off the next aim for its live bytes."""
        search, cuts, placed = self.search, limits.cuts, list[Plan]()
        room_bytes = 0 if search.graph.alignment_bytes is None else int(_GAP_ROOM * target_bytes)
        aim_bytes = max(target_bytes - room_bytes, min(target_bytes, search.floor.size_bytes))
        plan = min([self.ordered, *self.known], key=lambda plan: (max(plan.peak_bytes, aim_bytes), plan.time_s))
        for _ in range(_TIGHTENINGS):
            if placed:  # a late point is better than one that misses by a few gaps
                limits = replace(limits, deadline_s=max(limits.deadline_s, clock_s() + self.timeout_s / 4))
            plan = self.within(plan, aim_bytes, limits)
            enough_bytes = int(plan.peak_bytes * (1 + _FRAGMENTATION))
            enough_bytes = min(enough_bytes, target_bytes) if plan.peak_bytes <= target_bytes else enough_bytes
            placed.append(place(search.graph, search.costs, plan, limits, enough_bytes))
            if (over_bytes := placed[-1].promise_bytes - target_bytes) <= 0 or plan.peak_bytes > aim_bytes:
                break
            aim_bytes = plan.peak_bytes - 3 * over_bytes // 2 - room_bytes
        placed = [replace(each, cut_short=limits.cuts > cuts) for each in placed]
        for each in placed:
            check(search.graph, each, search.costs)
        self.known.extend(placed)
        return min(placed, key=lambda each: each.promise_bytes)

    def within(self, plan: Plan, aim_bytes: int, limits: Limits) -> Plan:
        """Unplaced, with at most these live bytes, or else with the fewest found."""
        search = self.search
        if aim_bytes >= search.floor.size_bytes:
            plan = fastest(search, plan, aim_bytes, limits.share(0.5), _EFFORT)
        if plan.peak_bytes > aim_bytes:
            plan = lowest(search, plan, limits.share(0.7), effort=_EFFORT)
            if plan.peak_bytes < aim_bytes:
                plan = fastest(search, plan, aim_bytes, limits.share(0.5), _EFFORT)
        return with_ilps(search, plan, max(aim_bytes, plan.peak_bytes), limits.share(0.6))

    def best_known(self, point: Point, missed_bytes: int) -> Point:
        """The point with the fastest plan that meets its target, or else with the fastest within `missed_bytes`."""
        target_bytes = self.target_bytes(point.saving)
        limit_bytes = target_bytes if any(each.promise_bytes <= target_bytes for each in self.known) else missed_bytes
        fitting = (each for each in (point.plan, *self.known) if each.promise_bytes <= limit_bytes)
        plan = min(fitting, key=lambda each: each.time_s)
        if plan is not point.plan:  # its bound was for another target or lever, and does not hold here
            limits = replace(self.limits, deadline_s=clock_s() + self.timeout_s - point.elapsed_s)
            solves = (
                bounded(self.search, plan, solve, limit_bytes, limits) if solve.problem in LEVERS else solve
                for solve in plan.solves
            )
            plan = replace(plan, solves=tuple(solves), cut_short=plan.cut_short or point.plan.cut_short)
        reached = 1 - plan.promise_bytes / self.base_bytes if self.base_bytes else 0.0
        return replace(point, reached=reached, clipped=plan.promise_bytes > target_bytes, plan=plan)

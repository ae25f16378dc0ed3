"""From a graph and a budget to a checked plan: reorder, recompute and spill, place, and tighten until it fits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from lowtide.core.budget import Budget, format_bytes
from lowtide.core.check import check
from lowtide.core.costs import Costs
from lowtide.core.errors import BudgetError
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.core.progress import working
from lowtide.core.simulate import added_s, eager_plan
from lowtide.core.waiting import charged
from lowtide.solve import address
from lowtide.solve.compiled import clock_s
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.solve.remat import NEGLIGIBLE_SAVING, Levers, Search
from lowtide.solve.tradeoff import fastest, lowest, with_ilps

Candidate = TypeVar("Candidate")
Found = TypeVar("Found")
CHOOSING_SHARE = 0.2
"""Of the solvers' time, for comparing tile sizes."""
LOWEST_TIME_RATIO = 2.0
"""The budget "min" allows a step this many times as long as eager's."""
_LEAST_S = 1.0
"""A budget gets this long whatever the timeout: a late plan is better than none."""
_LAST_TRY_S = 5.0
"""A short search that the clock stopped with nothing to show gets this long again: the machine may have stalled."""
_SHORT_S = _LAST_TRY_S / 2
_TIGHTENINGS = 5
_RETRY_EFFORT = 0.1
_GAP_ROOM = 0.004
"""The share of a budget that is first left for the arena's gaps: closing the last of them is slow."""
_GAP_ROOM_WITH_SPILLS = 0.025
"""State that comes and goes outside the arena leaves wider gaps."""
_WORTHWHILE_TIME = 0.003
"""The share of a step's time for which that room is given up."""
_CLOSING_PASSES = 6
"""Scoring, placing and checking the last plan take about as long as this many passes over the graph."""


@working("searching for a plan")
def make_plan(
    graph: Graph, costs: Costs, budget: Budget, limits: Limits, spill: bool = False, place: bool = True
) -> Plan:
    """The plan for this budget, or `BudgetError`.

    Without `place`, or for a graph with no alignment, the plan has no addresses and the budget applies to its live
    bytes. So does a budget that eager meets but no arena can, because of alignment or gaps.
    """
    started_s, cuts, own_costs, costs = clock_s(), limits.cuts, costs, charged(graph, costs)
    budget_bytes = budget.resolve(eager_plan(graph, costs).eager_peak_bytes)
    reserve_s = min(_CLOSING_PASSES * (clock_s() - started_s), limits.remaining_s / 2)
    limits = replace(limits, deadline_s=limits.deadline_s - reserve_s)
    placing = place and graph.alignment_bytes is not None
    free = budget_bytes is None and not budget.lowest
    ordered = reorder(graph, costs, limits.share(0.25 if not free else 0.6 if placing else 1.0))
    if not free:
        limits = replace(limits, deadline_s=max(limits.deadline_s, started_s + _LEAST_S))
    levers = (Levers(), Levers(spill=True)) if spill else (Levers(),)
    planner = _Planner(graph, costs, ordered, tuple(Search(graph, costs, each) for each in levers), placing)

    def finished(plan: Plan) -> Plan:
        plan = replace(plan, cut_short=limits.cuts > cuts)
        if costs is own_costs:
            return plan
        time_s = own_costs.total_s + sum(added_s(graph, own_costs, plan.instructions))
        return replace(plan, time_s=time_s, eager_time_s=own_costs.total_s)

    if budget_bytes is not None:
        try:
            plan = planner.within_or_late(budget_bytes, limits)
        except BudgetError as refusal:
            refusal._plan = finished(cast(Plan, refusal._plan))
            raise
    elif budget.lowest:
        plan = planner.lowest_or_late(limits, LOWEST_TIME_RATIO * costs.total_s)
    else:
        plan = address.place(graph, costs, ordered, limits) if placing else ordered
    check(graph, plan, costs, budget_bytes)
    return finished(plan)


def first_that_fits(candidates: Iterable[Candidate], plan_for: Callable[[Candidate], Found]) -> Found:
    """If all are refused, the refusal is the one that names the lowest peak."""
    refusals = []
    for candidate in candidates:
        try:
            return plan_for(candidate)
        except BudgetError as refusal:
            refusals.append(refusal.with_traceback(None))
    raise min(refusals, key=lambda refusal: refusal.minimum_bytes)


def _last_try(limits: Limits) -> Limits:
    return replace(limits, deadline_s=clock_s() + _LAST_TRY_S)


@dataclass(frozen=True)
class _Planner:
    graph: Graph
    costs: Costs
    ordered: Plan
    searches: tuple[Search, ...]
    """Recomputation alone comes first even when spills are allowed, so that allowing them never gives a worse plan."""
    placing: bool

    def placed(self, plan: Plan, limits: Limits, budget_bytes: int | None = None) -> Plan:
        if not self.placing:
            return plan
        enough_bytes = int(plan.peak_bytes * (1 + _GAP_ROOM)) if budget_bytes is None else budget_bytes
        return address.place(self.graph, self.costs, plan, limits.share(0.5), enough_bytes)

    def within_or_late(self, budget_bytes: int, limits: Limits) -> Plan:
        cuts, is_short = limits.cuts, limits.remaining_s < _SHORT_S
        try:
            return self.within(budget_bytes, limits)
        except BudgetError:
            if not is_short or limits.cuts == cuts or budget_bytes < self.searches[-1].floor.size_bytes:
                raise
        return self.within(budget_bytes, _last_try(limits))

    def lowest_or_late(self, limits: Limits, most_s: float) -> Plan:
        cuts, is_short = limits.cuts, limits.remaining_s < _SHORT_S
        plan = self.lowest(limits, most_s)
        if is_short and limits.cuts > cuts and plan.peak_bytes >= self.ordered.peak_bytes:
            return self.lowest(_last_try(limits), most_s)
        return plan

    def within(self, budget_bytes: int, limits: Limits) -> Plan:
        if self.ordered.peak_bytes <= budget_bytes:
            plan = self.placed(self.ordered, limits, budget_bytes)
            if plan.promise_bytes <= budget_bytes:
                return plan
        # A budget that is not met falls back on a descent that does not depend on it, and so finds the same peak again.
        fallback_s = 0.25 * limits.remaining_s
        direct, best = limits.share(0.75), None
        searches = [search for search in self.searches if search.floor.size_bytes <= budget_bytes]
        for at, search in enumerate(searches):
            if best is None or best.time_s > self.costs.total_s:
                found = self.tightened(
                    search, best or self.ordered, budget_bytes, direct.share(1 / (len(searches) - at))
                )
                best = found if found and (best is None or found.time_s < best.time_s) else best
        if best:
            return best
        if self.ordered.eager_peak_bytes <= budget_bytes:
            return self.ordered
        plan = self.lowest(replace(limits, deadline_s=min(limits.deadline_s, clock_s() + fallback_s)), float("inf"))
        if plan.promise_bytes > budget_bytes:
            error = self.refusal(budget_bytes, min(plan.promise_bytes, plan.eager_peak_bytes), limits)
            error._plan = plan
            raise error
        faster = self.tightened(self.searches[-1], plan, budget_bytes, limits)
        return faster if faster and faster.time_s < plan.time_s else plan

    def tightened(self, search: Search, plan: Plan, budget_bytes: int, limits: Limits) -> Plan | None:
        """A placed plan within the budget. Whatever gaps and alignment add is taken off the next target."""
        floor_bytes, started_s = search.floor.size_bytes, clock_s()
        target_bytes = budget_bytes
        if self.placing:
            room, effort = (_GAP_ROOM_WITH_SPILLS, 0.6) if search.levers.spill else (_GAP_ROOM, 1.0)
            target_bytes = max(floor_bytes, int(budget_bytes * (1 - room)))
            plan = fastest(search, plan, target_bytes, limits.share(0.85), effort)
            worthwhile_s = _WORTHWHILE_TIME * self.costs.total_s
            if plan.peak_bytes > target_bytes or any(cost.time_s >= worthwhile_s for cost in self.costs.operators):
                looser = fastest(search, plan, budget_bytes, limits.share(0.3), _RETRY_EFFORT)
                if plan.peak_bytes > target_bytes or looser.time_s < plan.time_s - worthwhile_s:
                    plan, target_bytes = looser, budget_bytes
        else:
            plan = fastest(search, plan, target_bytes, limits.share(0.8 if limits.solver else 1.0))
        for attempt in range(_TIGHTENINGS):
            if attempt:
                plan = fastest(search, plan, target_bytes, limits.share(0.5), _RETRY_EFFORT)
            plan = with_ilps(search, plan, max(target_bytes, min(plan.peak_bytes, budget_bytes)), limits.share(0.5))
            if plan.peak_bytes > budget_bytes:
                break
            plan = replace(plan, solves=(*plan.solves[:-1], replace(plan.solves[-1], elapsed_s=clock_s() - started_s)))
            placed = self.placed(plan, limits, budget_bytes)
            if placed.promise_bytes <= budget_bytes:
                return placed
            if plan.peak_bytes > target_bytes or plan.peak_bytes == floor_bytes:
                break
            over_bytes = placed.promise_bytes - budget_bytes
            target_bytes = max(floor_bytes, plan.peak_bytes - over_bytes * (3 + attempt) // 2)
        return None

    def lowest(self, limits: Limits, most_s: float) -> Plan:
        """The lowest promise within this time; among promises that barely differ, the fastest."""
        plans, plan = [], self.ordered
        for at, search in enumerate(self.searches):
            share = limits.share(1 / (len(self.searches) - at))
            start, cap_s = plan, most_s
            for _ in range(2):  # again if releases of the arena's pages take it past the time
                plan = lowest(search, start, share.share(0.75), cap_s, effort=1 / len(self.searches))
                plans.append(self.placed(with_ilps(search, plan, plan.peak_bytes, share.share(0.5)), share))
                if plans[-1].time_s <= most_s:
                    break
                start, cap_s = self.ordered, most_s - 1.5 * (plans[-1].time_s - plan.time_s)
                plans.append(address.place(self.graph, self.costs, plan, share.share(0.25), releasing=False))
        plans = [plan for plan in plans if plan.time_s <= most_s]
        enough_bytes = min((plan.promise_bytes for plan in plans), default=float("inf")) * (1 + NEGLIGIBLE_SAVING)
        if self.ordered.peak_bytes <= enough_bytes:
            plans.insert(0, self.placed(self.ordered, limits))
            enough_bytes = min(enough_bytes, plans[0].promise_bytes * (1 + NEGLIGIBLE_SAVING))
        return min((plan for plan in plans if plan.promise_bytes <= enough_bytes), key=lambda plan: plan.time_s)

    def refusal(self, budget_bytes: int, minimum_bytes: int, limits: Limits) -> BudgetError:
        search = self.searches[-1]
        proven = budget_bytes < search.floor.size_bytes
        verdict = "no plan can fit" if proven else "no plan was found that fits"
        cause = "" if proven else f"None can go below {format_bytes(search.floor.size_bytes)}, as "
        ways = [f"ask for {minimum_bytes} bytes or more"]
        if self.graph.alignment_bytes is not None and self.graph.resident_bytes < budget_bytes:
            ways.append("use a smaller batch")
        if (
            not search.levers.spill
            and Search(self.graph, self.costs, Levers(spill=True)).floor.size_bytes <= budget_bytes
        ):
            ways.append("allow spills")
        if not proven and limits.cuts:
            ways.append("raise the timeout")
        reason = f". {cause}{search.floor.reason}" if cause else f": {search.floor.reason}"
        return BudgetError(
            f"{verdict} in {format_bytes(budget_bytes)}{reason}. The lowest peak found is "
            f"{format_bytes(minimum_bytes)}; {', or '.join(ways)}",
            minimum_bytes,
        )

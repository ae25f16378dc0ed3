"""From one graph, its costs and a budget to a checked plan: reorder, recompute and spill, place, and tighten.

This is the only place where an arena's gaps are taken off a target and the search is run again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowtide.compiled import clock_s
from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Instruction, Plan
from lowtide.core.progress import working
from lowtide.core.simulate import added_s, with_instructions
from lowtide.core.waiting import charged
from lowtide.solve import address
from lowtide.solve.limits import WORK_PER_S, Limits
from lowtide.solve.order import reorder
from lowtide.solve.quick.greedy import reads_late, replanned
from lowtide.solve.relax import relaxed
from lowtide.solve.remat import NEGLIGIBLE_SAVING, Levers, Search
from lowtide.solve.tradeoff import fastest, lowest, recorded, with_ilps

LOWEST_TIME_RATIO = 2.0
"""The budget "min" allows a step this many times as long as eager's."""
_LEAST_S = 1.0
"""A search for a budget from nothing gets this long whatever the timeout: a late plan is better than none."""
_TIGHTENINGS = 5
_RETRY_EFFORT, _WARM_EFFORT = 0.1, 0.3
_GAP_ROOM = 0.004
"""The share of a budget that is first left for the arena's gaps: closing the last of them is slow."""
_GAP_ROOM_WITH_SPILLS = 0.025
"""State that comes and goes outside the arena leaves wider gaps."""
_SNUG, _LOOSE_GAP_ROOMS = 0.93, (0.015, 0.06)
_WORTHWHILE_TIME = 0.003
"""The share of a step's time for which that room is given up."""
_CLOSING_PASSES = 8
"""Scoring, placing and checking the last plan take about as long as this many passes over the graph."""
_RECOMPUTING = Levers()


@working("searching for a plan")
def make_plan(
    graph: Graph,
    costs: Costs,
    budget: Budget,
    limits: Limits,
    levers: Levers = _RECOMPUTING,
    place: bool = True,
    starts: Sequence[Plan] = (),
    slowdown: float = LOWEST_TIME_RATIO,
) -> Plan:
    """The plan for this budget, which is in bytes. If none fits, it is the lowest found.

    Without `place`, or for a graph with no alignment, the plan has no addresses and the budget applies to its live
    bytes. So does a budget that eager meets but no arena can, because of alignment or gaps.
    `starts` are known plans within these levers. `slowdown` is what the budget "min" may cost.
    """
    cuts, own_costs, costs, count = limits.cuts, costs, charged(graph, costs), len(graph.operators)
    placing, is_free = place and graph.alignment_bytes is not None, budget == Budget()
    if not is_free and not starts:
        limits = limits.allowing(max(limits.left, _LEAST_S * WORK_PER_S))
    closing = limits.beside()
    closing.spend_passes(_CLOSING_PASSES, count)
    limits = limits.allowing(max(closing.left, limits.left / 2))
    starts = [_without_addresses(graph, costs, each) for each in starts]
    limits.spend_passes(2 * len(starts), count)
    ordered = next((each for each in starts if len(each.instructions) == count), None)
    share = 0.25 if not is_free else 0.6 if placing else 1.0
    ordered = ordered or reorder(graph, costs, limits.share(share), quick=bool(starts))
    starts = [each for each in starts if len(each.instructions) > count]
    # Recomputation alone comes first, so that allowing spills never gives a worse plan.
    stages = [_RECOMPUTING] * (levers.recompute and levers.spill and not starts)
    stages += [levers] * (levers.recompute or levers.spill)
    fitter = _BudgetSearch(graph, costs, ordered, starts, [Search(graph, costs, each) for each in stages], placing)
    if budget.size_bytes is not None:
        plan = fitter.within(budget.size_bytes, limits)
        plan = fitter.loosened(plan, budget.size_bytes, limits) if limits.cuts > cuts else plan
    elif budget.lowest:
        plan = fitter.lowest(limits, slowdown * costs.total_s)
    else:
        plan = address.place(graph, costs, ordered, limits) if placing else ordered
    check(graph, plan, costs)
    plan = replace(plan, cut_short=limits.cuts > cuts)
    if costs is own_costs:
        return plan
    faults_s = max(0.0, plan.time_s - costs.total_s - sum(added_s(graph, costs, plan.instructions)))
    time_s = own_costs.total_s + sum(added_s(graph, own_costs, plan.instructions)) + faults_s
    return replace(plan, time_s=time_s, eager_time_s=own_costs.total_s)


def _without_addresses(graph: Graph, costs: Costs, plan: Plan) -> Plan:
    instructions = [
        Instruction(each.action, each.index, each.workspace_bytes, each.overlap) for each in plan.instructions
    ]
    solves = tuple(solve for solve in plan.solves if solve.problem != "address")
    return with_instructions(graph, costs, replace(plan, solves=solves, eager_time_s=costs.total_s), instructions)


@dataclass(frozen=True)
class _BudgetSearch:
    graph: Graph
    costs: Costs
    ordered: Plan
    starts: list[Plan]
    """Those that recompute or spill."""
    searches: list[Search]
    placing: bool

    @property
    def effort(self) -> float:
        return _WARM_EFFORT if self.starts else 1.0

    def placed(self, plan: Plan, limits: Limits, budget_bytes: int | None = None) -> Plan:
        if not self.placing:
            return plan
        enough_bytes = int(plan.peak_bytes * (1 + _GAP_ROOM)) if budget_bytes is None else budget_bytes
        return address.place(self.graph, self.costs, plan, limits.share(0.5), enough_bytes)

    def within(self, budget_bytes: int, limits: Limits) -> Plan:
        # A budget that is not met falls back on a descent that does not depend on it, and so finds the same peak again.
        fallback_work = 0.25 * limits.left
        if self.ordered.peak_bytes <= budget_bytes:
            plan = self.placed(self.ordered, limits, budget_bytes)
            if plan.promise_bytes <= budget_bytes:
                return plan
        start = min([self.ordered, *self.starts], key=lambda plan: (max(plan.peak_bytes, budget_bytes), plan.time_s))
        direct, best = limits.share(0.9 if self.starts else 0.75), None
        searches = [search for search in self.searches if search.floor.size_bytes <= budget_bytes]
        for at, search in enumerate(searches):
            if best is None or best.time_s > self.costs.total_s:
                found = self.tightened(search, best or start, budget_bytes, direct.share(1 / (len(searches) - at)))
                best = found if found and (best is None or found.time_s < best.time_s) else best
        if best:
            return best
        if self.ordered.eager_peak_bytes <= budget_bytes:
            return self.ordered
        plan = self.lowest(limits.allowing(max(fallback_work, limits.left * bool(self.starts))), math.inf)
        if plan.promise_bytes > budget_bytes or not self.searches:
            return plan
        faster = self.tightened(self.searches[-1], plan, budget_bytes, limits)
        return faster if faster and faster.time_s < plan.time_s else plan

    def loosened(self, plan: Plan, budget_bytes: int, limits: Limits) -> Plan:
        """A search that was cut short may miss the budget, or repeat too much. Its repeats are then chosen again."""
        most_s, started_s = plan.time_s if plan.promise_bytes <= budget_bytes else math.inf, clock_s()
        if not self.searches or limits.only_ilps or most_s <= self.costs.total_s:
            return plan
        bare, search = _without_addresses(self.graph, self.costs, plan), self.searches[-1]
        is_loose = plan.promise_bytes <= _SNUG * budget_bytes
        ordered = self.ordered if reads_late(self.graph, bare) else bare
        for room in _LOOSE_GAP_ROOMS:
            limit_bytes = int(budget_bytes * (1 - room * self.placing))
            plans = (
                relaxed(self.graph, self.costs, bare, limit_bytes) if is_loose else None,
                replanned(self.graph, self.costs, ordered, limit_bytes) if search.levers.recompute else None,
            )
            found = min(filter(None, plans), key=lambda each: each.time_s, default=None)
            if found is None or found.time_s >= most_s:
                break
            found = self.placed(
                recorded(search, found, started_s), limits.allowing(_LEAST_S * WORK_PER_S / 5), budget_bytes
            )
            if found.promise_bytes <= budget_bytes:
                return found if found.time_s < most_s else plan
        return plan

    def tightened(self, search: Search, plan: Plan, budget_bytes: int, limits: Limits) -> Plan | None:
        """A placed plan within the budget. Whatever gaps and alignment add is taken off the next target."""
        floor_bytes, target_bytes = search.floor.size_bytes, budget_bytes
        if self.placing:
            room, effort = (_GAP_ROOM_WITH_SPILLS, 0.6) if search.levers.spill else (_GAP_ROOM, 1.0)
            target_bytes = max(floor_bytes, int(budget_bytes * (1 - room)))
            plan = fastest(search, plan, target_bytes, limits.share(0.85), effort * self.effort)
            worthwhile_s = _WORTHWHILE_TIME * self.costs.total_s
            if plan.peak_bytes > target_bytes or any(cost.time_s >= worthwhile_s for cost in self.costs.operators):
                looser = fastest(search, plan, budget_bytes, limits.share(0.3), _RETRY_EFFORT)
                if plan.peak_bytes > target_bytes or looser.time_s < plan.time_s - worthwhile_s:
                    plan, target_bytes = looser, budget_bytes
        else:
            plan = fastest(search, plan, target_bytes, limits.share(0.8 if limits.solver else 1.0), self.effort)
        for attempt in range(_TIGHTENINGS):
            if attempt:
                plan = fastest(search, plan, target_bytes, limits.share(0.5), _RETRY_EFFORT)
            aim_bytes = target_bytes if limits.only_ilps else max(target_bytes, min(plan.peak_bytes, budget_bytes))
            plan = with_ilps(search, plan, aim_bytes, limits.share(0.9 if limits.only_ilps else 0.5))
            if plan.peak_bytes > budget_bytes:
                break
            placed = self.placed(plan, limits, budget_bytes)
            if placed.promise_bytes <= budget_bytes:
                return placed
            if plan.peak_bytes > target_bytes or plan.peak_bytes == floor_bytes:
                break
            over_bytes = placed.promise_bytes - budget_bytes
            target_bytes = max(floor_bytes, plan.peak_bytes - over_bytes * (3 + attempt) // 2)
            limits = limits.allowing(max(limits.left, _LEAST_S * WORK_PER_S / 2))  # rather late than a few gaps over
        return None

    def lowest(self, limits: Limits, most_s: float) -> Plan:
        """The lowest promise within this time; among promises that barely differ, the fastest."""
        in_time = (each for each in self.starts if each.time_s <= most_s)
        plans, plan = [], min([self.ordered, *in_time], key=lambda each: each.peak_bytes)
        for at, search in enumerate(self.searches):
            share = limits.share(1 / (len(self.searches) - at))
            start, cap_s = plan, most_s
            for _ in range(2):  # again if releases of the arena's pages take it past the time
                plan = lowest(search, start, share.share(0.75), cap_s, self.effort / len(self.searches))
                plans.append(self.placed(with_ilps(search, plan, plan.peak_bytes, share.share(0.5)), share))
                if plans[-1].time_s <= most_s:
                    break
                start, cap_s = self.ordered, most_s - 1.5 * (plans[-1].time_s - plan.time_s)
                plans.append(address.place(self.graph, self.costs, plan, share.share(0.25), releasing=False))
        plans = [plan for plan in plans if plan.time_s <= most_s]
        enough_bytes = min((plan.promise_bytes for plan in plans), default=math.inf) * (1 + NEGLIGIBLE_SAVING)
        if self.ordered.peak_bytes <= enough_bytes:
            plans.insert(0, self.placed(self.ordered, limits))
            enough_bytes = min(enough_bytes, plans[0].promise_bytes * (1 + NEGLIGIBLE_SAVING))
        return min((plan for plan in plans if plan.promise_bytes <= enough_bytes), key=lambda plan: plan.time_s)

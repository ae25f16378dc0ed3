"""Fits a family's schedules to one of its graphs, with no solver."""

import math
from dataclasses import replace

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.core.simulate import adopted, eager_plan
from lowtide.planning.families import Family
from lowtide.planning.plan import QUICK_S
from lowtide.solve import address
from lowtide.solve.limits import Limits
from lowtide.solve.relax import relaxed

_FREE_HEADROOMS = 2.0, 1.4
"""Room for a batch this many times as large is taken if the plan then still repeats nothing."""
_HEADROOM = 1.15
_LEAST_GAP_ROOM = 0.01
_GAP_ROOMS = 0.015, 0.05
"""The share of the limit that is left for the arena's gaps, and what is tried if that was too little."""

Fitted = tuple[Graph, Costs, Plan]


class ScheduleFitter:
    def __init__(self, family: Family, graph: Graph, costs: Costs, placing: bool) -> None:
        self._family, self._graph, self._costs, self._placing = family, graph, costs, placing

    def within(self, limit_bytes: int) -> Fitted | None:
        """The fastest that fits. It has room for a larger batch, if that is to be had."""
        plain = self._plans(self._graph, self._costs)
        lowest = min((relaxed(self._graph, self._costs, each, math.inf) for each in plain), key=_repeats_and_peak)
        growing_bytes = lowest.peak_bytes - self._graph.resident_bytes
        for factor in _FREE_HEADROOMS:
            if self._graph.resident_bytes + 0.8 * factor * growing_bytes <= limit_bytes:  # some of it may not vary
                graph, costs = self._family.with_headroom(self._graph, self._costs, factor)
                plan = adopted(graph, costs, eager_plan(graph, costs), lowest.instructions)
                if plan.peak_bytes <= limit_bytes and (found := self._placed(graph, costs, plan, limit_bytes)):
                    return found
        if all(plan.peak_bytes > limit_bytes for plan in plain):
            return None
        for factor in dict.fromkeys([self._most_headroom(plain, limit_bytes), 1.0]):
            graph, costs = self._family.with_headroom(self._graph, self._costs, factor)
            fitting = [each for each in self._plans(graph, costs) if each.peak_bytes <= limit_bytes]
            for room in (_GAP_ROOMS if self._placing else (0,)) if fitting else ():
                candidates = (relaxed(graph, costs, each, limit_bytes * (1 - room)) for each in fitting)
                plan = min(candidates, key=lambda each: (each.time_s, each.peak_bytes))
                if found := self._placed(graph, costs, plan, limit_bytes):
                    return found
        return None

    def _most_headroom(self, plain: list[Plan], limit_bytes: int) -> float:
        """Peaks are about linear in it."""
        roomy = self._plans(*self._family.with_headroom(self._graph, self._costs, _HEADROOM))
        low, high = (min(plan.peak_bytes for plan in plans) for plans in (plain, roomy))
        share = (limit_bytes * (1 - _LEAST_GAP_ROOM * self._placing) - low) / max(1, high - low)
        return 1 + (_HEADROOM - 1) * min(1.0, max(0.0, share))

    def as_solved(self) -> Fitted | None:
        """The latest schedule, whatever its peak."""
        graph, costs = self._family.with_headroom(self._graph, self._costs, _HEADROOM)
        plan = adopted(graph, costs, eager_plan(graph, costs), self._family.schedules[0])
        return graph, costs, _quickly_placed(graph, costs, plan, Limits.after(QUICK_S)) if self._placing else plan

    def _plans(self, graph: Graph, costs: Costs) -> list[Plan]:
        eager = eager_plan(graph, costs)
        return [eager, *(adopted(graph, costs, eager, each) for each in self._family.schedules)]

    def _placed(self, graph: Graph, costs: Costs, plan: Plan, limit_bytes: int) -> Fitted | None:
        if self._placing:
            limits = replace(Limits.after(QUICK_S), address_gap=min(0.03, limit_bytes / max(1, plan.peak_bytes) - 1))
            plan = _quickly_placed(graph, costs, plan, limits, limit_bytes)
        return (graph, costs, plan) if plan.promise_bytes <= limit_bytes else None


def _quickly_placed(graph: Graph, costs: Costs, plan: Plan, limits: Limits, limit_bytes: int | None = None) -> Plan:
    """It is not marked as cut short, since no timeout would give it longer, and it is never stored."""
    return replace(address.place(graph, costs, plan, limits, limit_bytes), cut_short=False)


def _repeats_and_peak(plan: Plan) -> tuple[int, int]:
    return len(plan.instructions), plan.peak_bytes

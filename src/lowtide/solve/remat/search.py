"""The search over recomputation, spills and order: the fastest plan within a budget, or the lowest peak.

Both start from a valid plan and never return a worse one. Work is counted in moves, and is linear in the graph.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.core.simulate import with_steps
from lowtide.solve.limits import Limits
from lowtide.solve.remat.chain import Chain, Found, run_pair
from lowtide.solve.remat.floor import Floor, peak_floor
from lowtide.solve.remat.overlap import overlap_transfers
from lowtide.solve.remat.tasks import LEAST_TIME, Levers, Tasks, lower

_FIT_MOVES = 4_000_000
"""The most that a chain spends on one budget, unless the graph is too large for `_FEWEST_SWEEPS`."""
_DESCENT_MOVES = 250_000
"""For each step of a descent."""
_FEWEST_SWEEPS, _FIRST_SWEEPS, _DESCENT_SWEEPS = 60, 150, 400
_DESCENT_STEPS = 12
_SMALL_ROUND_MOVES = 100_000
"""A round shorter than this is too little evidence that the search has stopped improving."""
NEGLIGIBLE_SAVING = 0.003
"""Of the peak."""
_NEGLIGIBLE_TIME = 1e-4
"""Of the step's time."""
_OVERLAP_GUESSES = ((0.4, 0.0), (0.1, 0.1))
"""The share of transfer time that stays exposed, and the share of the budget's slack left to transfers in flight."""


@dataclass(frozen=True)
class Search:
    graph: Graph
    costs: Costs
    levers: Levers

    @cached_property
    def floor(self) -> Floor:
        return peak_floor(self.graph, self.costs, self.levers.spill)

    @cached_property
    def tasks(self) -> Tasks:
        return lower(self.graph, self.costs, self.levers)

    @property
    def overlaps(self) -> bool:
        return self.levers.spill and self.costs.transfers.overlap

    def fit(self, start: Plan, budget_bytes: int, limits: Limits, effort: float = 1.0) -> Plan:
        """The fastest plan found within the budget, or else the nearest to it. It is not placed."""
        best = start if start.arena_peak_bytes is None else with_steps(self.graph, self.costs, start, start.steps)
        guesses = ((1.0, 0.0), *(_OVERLAP_GUESSES if self.overlaps else ()))
        for at, (exposed, headroom) in enumerate(guesses):
            if limits.expired or (best.peak_bytes <= budget_bytes and best.time_s <= self.costs.total_s):
                break
            tasks = self.tasks if exposed == 1 else lower(self.graph, self.costs, self.levers, exposed)
            target_bytes = budget_bytes - int(headroom * max(0, budget_bytes - self.floor.size_bytes))
            share = limits.share(1 / (len(guesses) - at))
            found = _fit(tasks, self._found(tasks, best), target_bytes, share, effort / len(guesses))
            plan = self._plan(tasks, found, start, budget_bytes)
            best = min(best, plan, key=lambda plan: (max(plan.peak_bytes, budget_bytes), plan.time_s))
        return best

    def descend(self, start: Plan, limits: Limits, most_s: float = math.inf, effort: float = 1.0) -> Plan:
        """The lowest peak found in a step of at most `most_s`. The plan is not placed, and `fit` may yet speed it up.

        Each target lies part of the way down to the floor: further after a success, and nearer after a failure.
        """
        tasks, floor_bytes = self.tasks, self.floor.size_bytes
        lowest = met = self._found(tasks, start)
        cap = most_s / tasks.unit_s + LEAST_TIME * (len(self.graph.operators) + 2.5)
        sweeps = max(_FEWEST_SWEEPS, min(_DESCENT_SWEEPS, int(effort * _DESCENT_MOVES / tasks.event_count)))
        seeds, stride = _seeds(limits), 0.6
        for _ in range(_DESCENT_STEPS):
            room_bytes = lowest.peak_bytes - floor_bytes
            if limits.expired or room_bytes <= 0:
                break
            if stride < 0.2 and stride * room_bytes < NEGLIGIBLE_SAVING * lowest.peak_bytes:
                break
            target_bytes = lowest.peak_bytes - math.ceil(stride * room_bytes)
            found = run_pair(
                tasks,
                Chain(met, target_bytes, sweeps, 0.3, 1.0, next(seeds), cap),
                Chain(lowest, target_bytes, sweeps, 1.0, 0.0, next(seeds), cap),
                limits.share(0.5).deadline_s,
            )
            lowest = min(lowest, found, key=lambda found: found.rank(0))
            met, stride = (found, min(1.0, 1.5 * stride)) if found.peak_bytes <= target_bytes else (met, stride / 3)
        return self._plan(tasks, lowest, start, lowest.peak_bytes)

    def _found(self, tasks: Tasks, plan: Plan) -> Found:
        sequence = tasks.encode(plan.steps)
        if any(step.overlap for step in plan.steps):
            plan = with_steps(self.graph, self.costs, plan, tasks.decode(sequence))
        return Found(sequence, plan.peak_bytes, float(tasks.tasks["time"][sequence].sum()))

    def _plan(self, tasks: Tasks, found: Found, start: Plan, budget_bytes: int) -> Plan:
        plan = with_steps(self.graph, self.costs, start, tasks.decode(found.sequence))
        if not self.overlaps:
            return plan
        steps = overlap_transfers(self.graph, self.costs, plan.steps, max(budget_bytes, plan.peak_bytes))
        return min(plan, with_steps(self.graph, self.costs, start, steps), key=lambda plan: plan.time_s)


def _seeds(limits: Limits) -> Iterator[int]:
    return count(abs(limits.seed) << 16)


def _fit(tasks: Tasks, start: Found, budget_bytes: int, limits: Limits, effort: float) -> Found:
    """Rounds of two chains, a hot one and a cool one, each round three times as long as the last, while they gain."""
    best, seeds = start, _seeds(limits)
    left = max(_FEWEST_SWEEPS, int(effort * _FIT_MOVES / tasks.event_count))
    sweeps = _FIRST_SWEEPS
    small_round = min(effort * _SMALL_ROUND_MOVES / tasks.event_count, 10 * _FIRST_SWEEPS)
    while left and not limits.expired:
        sweeps = left if left < 2 * sweeps else sweeps
        left -= sweeps
        hot = Chain(replace(best, price=0.0), budget_bytes, sweeps, 0.5, 0.0, next(seeds))
        cool = Chain(best, budget_bytes, sweeps, 0.08, 1.0, next(seeds))
        last, best = best, run_pair(tasks, hot, cool, limits.deadline_s)
        added = best.time - tasks.least_time
        if best.peak_bytes <= budget_bytes:
            if added < LEAST_TIME / 2:
                break
            worthwhile = max(limits.overhead_gap * added, _NEGLIGIBLE_TIME * tasks.least_time)
            gained = last.peak_bytes > budget_bytes or last.time - best.time > worthwhile
        else:
            gained = best.peak_bytes < last.peak_bytes - (last.peak_bytes - budget_bytes) / 10
        if not gained and sweeps >= small_round:
            break
        sweeps *= 3
    return best

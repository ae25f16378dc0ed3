"""The search over recomputation, spills and order: the fastest plan within a budget, or the lowest peak.

Both start from a valid plan and never return a worse one. Work is counted in moves, and is linear in the graph.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from random import Random

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.core.simulate import with_instructions
from lowtide.solve.limits import Limits
from lowtide.solve.remat.chain import SWEEPS, Chain, Found, run_pair
from lowtide.solve.remat.floor import Floor, peak_floor
from lowtide.solve.remat.overlap import overlap_transfers
from lowtide.solve.remat.tasks import LEAST_TIME, Levers, Tasks, lower

_FIT_MOVES = 3_500_000
"""The most that each thread spends on one budget, unless a single chain takes more."""
_TARGET_MOVES = 400_000
"""The same for each target of a descent."""
_DESCENT_TARGETS = 10
_PATIENCE_MOVES, _PATIENCE_ROUNDS = 1_500_000, 8
"""With no gain, the search ends after a round for every other operator, or these moves, but at least these rounds."""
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
        return self.levers.spill and self.costs.transfers.can_hide

    def fit(self, start: Plan, budget_bytes: int, limits: Limits, effort: float = 1.0) -> Plan:
        """The fastest plan found within the budget, or else the nearest to it. It is not placed."""
        best = (
            start
            if start.arena_peak_bytes is None
            else with_instructions(self.graph, self.costs, start, start.instructions)
        )
        guesses = ((1.0, 0.0), *(_OVERLAP_GUESSES if self.overlaps else ()))
        for at, (exposed, headroom) in enumerate(guesses):
            if (best.peak_bytes <= budget_bytes and best.time_s <= self.costs.total_s) or limits.expired:
                break
            tasks = self.tasks if exposed == 1 else lower(self.graph, self.costs, self.levers, exposed)
            target_bytes = budget_bytes - int(headroom * max(0, budget_bytes - self.floor.size_bytes))
            share = limits.share(1 / (len(guesses) - at))
            found = _fit(tasks, self._found(tasks, best), target_bytes, share, effort / len(guesses))
            plan = self._plan(tasks, found, start, budget_bytes, limits)
            best = min(best, plan, key=lambda plan: (max(plan.peak_bytes, budget_bytes), plan.time_s))
        return best

    def descend(self, start: Plan, limits: Limits, most_s: float = math.inf, effort: float = 1.0) -> Plan:
        """The lowest peak found in a step of at most `most_s`. The plan is not placed, and `fit` may yet speed it up.

        Each target lies part of the way down to the floor: further after a success, and nearer after a failure.
        """
        tasks, floor_bytes = self.tasks, self.floor.size_bytes
        lowest = self._found(tasks, start)
        # Only added time compares: a task takes as long as a repeat, and a first run may take longer.
        cap = tasks.least_time + (most_s - self.costs.total_s) / tasks.unit_s + LEAST_TIME / 2
        rounds = max(1, min(4, int(effort * _TARGET_MOVES / (SWEEPS * tasks.event_count))))
        rng, stride = Random(limits.seed), 0.7
        for _ in range(_DESCENT_TARGETS):
            room_bytes = lowest.peak_bytes - floor_bytes
            settled = stride < 0.2 and stride * room_bytes < NEGLIGIBLE_SAVING * lowest.peak_bytes
            if room_bytes <= 0 or settled or limits.expired:
                break
            target_bytes = lowest.peak_bytes - math.ceil(stride * room_bytes)
            for _ in range(rounds):
                found = _round(tasks, lowest, target_bytes, rng, limits.share(0.7), cap)
                lowest = min(lowest, found, key=lambda found: found.rank(0))
                if lowest.peak_bytes <= target_bytes:
                    break
            stride = min(1.0, 1.5 * stride) if lowest.peak_bytes <= target_bytes else stride / 2.5
        return self._plan(tasks, lowest, start, lowest.peak_bytes, limits)

    def _found(self, tasks: Tasks, plan: Plan) -> Found:
        sequence = tasks.encode(plan.instructions)
        if any(instruction.overlap for instruction in plan.instructions):
            plan = with_instructions(self.graph, self.costs, plan, tasks.decode(sequence))
        return Found(sequence, plan.peak_bytes, float(tasks.tasks["time"][sequence].sum()))

    def _plan(self, tasks: Tasks, found: Found, start: Plan, budget_bytes: int, limits: Limits) -> Plan:
        limits.spend_passes(6 if self.overlaps else 2, len(found.sequence))
        plan = with_instructions(self.graph, self.costs, start, tasks.decode(found.sequence))
        if not self.overlaps:
            return plan
        instructions = overlap_transfers(self.graph, self.costs, plan.instructions, max(budget_bytes, plan.peak_bytes))
        return min(plan, with_instructions(self.graph, self.costs, start, instructions), key=lambda plan: plan.time_s)


def _round(tasks: Tasks, start: Found, budget_bytes: int, rng: Random, limits: Limits, cap: float = math.inf) -> Found:
    """Two chains. One starts at a price that suits most graphs, and one well below where the last chain ended."""

    def between(low: float, high: float) -> float:
        return low * (high / low) ** rng.random()

    def chain(price: float) -> Chain:
        return Chain(start, budget_bytes, price, between(0.03, 1.0), between(0.2, 3.0), rng.getrandbits(32), cap)

    usual = between(0.2, 30) / tasks.mean_bytes
    learned = start.price * between(1e-3, 0.1) if start.price else 0.1 / tasks.mean_bytes
    return run_pair(tasks, chain(usual), chain(learned), limits)


def _fit(tasks: Tasks, start: Found, budget_bytes: int, limits: Limits, effort: float) -> Found:
    """Rounds from the best sequence so far, until they add no time, stop gaining, or have spent their moves."""
    round_moves = SWEEPS * tasks.event_count
    patience = max(_PATIENCE_ROUNDS, min(tasks.operator_count / 2, _PATIENCE_MOVES / round_moves))
    patience = max(2.0, math.sqrt(effort) * patience)
    best = mark = start
    rng, marked_at = Random(f"{limits.seed} {budget_bytes}"), 0
    for at in range(1, 1 + max(1, round(effort * _FIT_MOVES / round_moves))):
        best = _round(tasks, best, budget_bytes, rng, limits)
        added = best.time - tasks.least_time
        if mark.peak_bytes > budget_bytes:
            gained = best.peak_bytes - budget_bytes < 0.9 * (mark.peak_bytes - budget_bytes)
        else:
            gained = mark.time - best.time > max(limits.overhead_gap * added, _NEGLIGIBLE_TIME * tasks.least_time)
        if gained:
            mark, marked_at = best, at
        optimal = best.peak_bytes <= budget_bytes and added < LEAST_TIME / 2
        if optimal or at - marked_at >= patience or limits.expired:
            break
    return best

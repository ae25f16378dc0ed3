"""Chooses together what stays on the device, what is recomputed, and when each transfer runs.

A plan is built in near-linear time from a `_Recipe`: recompute the cheapest activations until the rest take a share of
their peak, evict by Belady's rule down to the budget less some headroom, and give that headroom to transfers in flight.
The search changes one number of the recipe at a time, and the scorer judges each plan.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np

from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.costs import Costs
from lowtide.core.graph import LEAST_HOME_BYTES, Graph, Homes, Role
from lowtide.core.plan import Plan
from lowtide.core.progress import working
from lowtide.core.simulate import (
    blocks,
    eager_peak_bytes,
    live_bytes,
    run_instructions,
    spill_store_bytes,
    with_instructions,
)
from lowtide.core.structure import structure_of
from lowtide.ir.calls import UpdateCall
from lowtide.solve import address
from lowtide.solve.homes.choices import HomeChoices, dropped, homed, streamable
from lowtide.solve.homes.eviction import with_transfers
from lowtide.solve.homes.order import floating, gathered_order
from lowtide.solve.limits import WORK_PER_S, Limits
from lowtide.solve.quick.greedy import LEAST_S, recomputing
from lowtide.solve.remat import Levers
from lowtide.solve.remat.floor import peak_floor
from lowtide.solve.remat.overlap import overlap_transfers

_KEPT_SHARES = 1.0, 0.7, 0.5, 0.35, 0.25, 0.17, 0.12, 0.08, 0.05, 0.03
_HEADROOMS = 0.2, 0.1, 0.35, 0.5
_STAYING_SHARES = 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0
_GAP_ROOMS = 0.03, 0.07, 0.15, 0.3
_ABOVE_THE_FLOOR = 1.02, 1.05, 1.1, 1.2, 1.4, 1.7, 2, 3, 5, 9
_WHOLE_SHARE = 0.6
"""An operator streams its state if it would otherwise need more of the room than this."""
_MARGIN = 1.5
"""Real transfers are not as even as predicted ones."""
_NEGLIGIBLE_TIME = 0.01
_PASSES = 4
_PLACING_S = 0.3

Splits = Callable[[UpdateCall, int], bool]


class _Recipe(NamedTuple):
    staying: float = 0.0
    """The share of the room for state that could go home, and stays."""
    kept: float = 1.0
    """The share of the activations' peak that is not recomputed."""
    headroom: float = _HEADROOMS[0]
    """The share of the room that is left for transfers in flight."""


@working("planning transfers")
def plan_with_homes(
    graph: Graph,
    costs: Costs,
    choices: HomeChoices,
    budget: Budget,
    limits: Limits,
    levers: Levers,
    splits: Splits,
    place: bool = True,
    slowdown: float = math.inf,
) -> Plan:
    """As `solve.budgets.make_plan`. The plan is for `homed(graph, costs, plan.homes)`.

    With no budget it adds only the transfers of state that it must.
    """
    cuts, search = limits.cuts, _Search(graph, costs, choices, levers, splits, place, limits)
    if budget.size_bytes is not None:
        plan = search.within(budget.size_bytes) or search.lowest(math.inf)
    elif budget.lowest:
        plain = search.plain()
        plan = min(plain, search.lowest(plain.time_s + (slowdown - 1) * costs.total_s), key=lambda x: x.promise_bytes)
    else:
        plan = search.plain()
    check(graph, plan, homed(graph, costs, plan.homes)[1])
    return replace(plan, cut_short=limits.cuts > cuts)


def fastest_time_s(
    graph: Graph, costs: Costs, choices: HomeChoices, budget_bytes: int, limits: Limits, levers: Levers, splits: Splits
) -> float:
    """For comparing graphs. Infinite if no plan fits."""
    plan = _Search(graph, costs, choices, levers, splits, False, limits).within(budget_bytes)
    return plan.time_s if plan else math.inf


def lowest_floor(graph: Graph, costs: Costs, choices: HomeChoices, splits: Splits) -> tuple[Graph, Costs]:
    """With all at home and in pieces that can be."""
    streamed = streamable(graph, 0, splits).intersection(choices.possible)
    return homed(graph, costs, Homes(tuple(sorted(set(choices.possible) - streamed)), tuple(sorted(streamed))))


class _Search:
    def __init__(
        self,
        graph: Graph,
        costs: Costs,
        choices: HomeChoices,
        levers: Levers,
        splits: Splits,
        place: bool,
        limits: Limits,
    ) -> None:
        choices = choices if levers.homes else replace(choices, possible=tuple(sorted(choices.taken)))
        self.graph, self.costs, self.choices, self.levers, self.splits = graph, costs, choices, levers, splits
        self.placing, self.limits = place and graph.alignment_bytes is not None, limits
        self.floor = peak_floor(*lowest_floor(graph, costs, choices, splits), spill=False)
        self.empty = Plan(graph.digest, (), eager_peak_bytes(graph, costs), 0, costs.total_s, 0.0)
        self.order = gathered_order(graph)
        floats = (each for each, flag in zip(graph.operators, floating(graph), strict=True) if flag)
        waiting = {graph.values[value] for each in floats for value in each.reads} - graph.held_storages
        self.gradients = {at for at in waiting if graph.storages[at].role is Role.GRADIENT}
        """Those of weights. They may wait at home for clipping, whatever the levers."""
        made = {at for at, each in enumerate(graph.storages) if each.spillable and each.size_bytes >= LEAST_HOME_BYTES}
        self.spillable = (made if levers.spill else made & self.gradients) - graph.held_storages
        self.idle = (
            set(choices.possible)
            - choices.taken
            - {graph.values[v] for op in graph.operators for v in op.reads + op.makes}
        )
        self._runs: dict[float, list[int] | None] = {1.0: self.order}
        self._graphs: dict[Homes, tuple[Graph, Costs]] = {}
        self._activations = self._activations_alone()

    def _activations_alone(self) -> tuple[np.ndarray, int]:
        """The size of each storage that counts as one, and their peak."""
        graph = self.graph
        others = {*graph.held_storages, *self.gradients, *(graph.values[value] for value in graph.outputs)}
        found = blocks(graph, run_instructions(self.costs, self.order))
        own = (block for block in found if block.values and graph.values[block.values[0][1]] not in others)
        sizes = [each.size_bytes * (at not in others) for at, each in enumerate(graph.storages)]
        return np.array(sizes, np.int64), max(live_bytes(own, len(self.order)))

    def runs(self, kept: float) -> list[int] | None:
        if kept not in self._runs:
            (sizes_bytes, peak_bytes), order = self._activations, np.array(self.order, np.int32)
            times_s = np.array([max(cost.rerun_s, LEAST_S) for cost in self.costs.operators])
            terms = sizes_bytes, np.zeros(len(order), np.int64), times_s, int(kept * peak_bytes)
            found = recomputing(structure_of(self.graph), order, *terms)
            self._runs[kept] = None if found is None else found.tolist()
        return self._runs[kept]

    def homes(self, staying: float, room_bytes: float) -> Homes:
        """`room_bytes` is what the budget leaves beside all that cannot go home."""
        choices, storages = self.choices, self.graph.storages
        free = [at for at in reversed(choices.possible) if at not in choices.taken]
        most_bytes = staying * (room_bytes - self.floor.size_bytes + self.floor.state_bytes) if staying else 0
        totals = zip(free, accumulate(storages[at].size_bytes for at in free), strict=True)
        stays = {at for at, _ in takewhile(lambda pair: pair[1] <= most_bytes, totals)}
        left_bytes = room_bytes - sum(storages[at].size_bytes for at in stays)
        away = set(choices.possible) - stays
        streamed = away & streamable(self.graph, _WHOLE_SHARE * left_bytes, self.splits)
        return Homes(tuple(sorted(away - streamed)), tuple(sorted(streamed)))

    def homed(self, homes: Homes) -> tuple[Graph, Costs]:
        if homes not in self._graphs:
            self._graphs[homes] = homed(self.graph, self.costs, homes)
        return self._graphs[homes]

    def built(self, recipe: _Recipe, target_bytes: int) -> Plan | None:
        """Unplaced. It may be over the target."""
        if (runs := self.runs(recipe.kept)) is None:
            return None
        graph, costs = self.homed(homes := self.homes(recipe.staying, target_bytes - self.floor.state_bytes))
        headroom_bytes = int(recipe.headroom * max(0, target_bytes - graph.resident_bytes))
        blocking = with_transfers(graph, costs, runs, self.spillable | graph.away, target_bytes - headroom_bytes)
        self.limits.spend_passes(_PASSES, len(blocking))
        instructions = overlap_transfers(graph, costs, blocking, target_bytes, _MARGIN, headroom_bytes // 3)
        return with_instructions(graph, costs, replace(self.empty, homes=homes), instructions)

    def _score(self, plan: Plan | None, target_bytes: int) -> tuple[float, float]:
        """By how much it is too large, on the device or at home; and its time.

        What this graph leaves idle at home, another call will fetch and put back.
        """
        if plan is None:
            return math.inf, math.inf
        graph = self.homed(plan.homes)[0]
        idle_bytes = sum(graph.storages[at].size_bytes for at in self.idle.intersection(plan.homes.storages))
        home_bytes = graph.home_bytes + spill_store_bytes(graph, plan.instructions)
        excess = max(0, plan.peak_bytes - target_bytes) or max(0.0, 1 - self.choices.room_bytes / max(1, home_bytes))
        return excess, plan.time_s + self.costs.transfers.fetch_s(2 * idle_bytes)

    def fastest(self, target_bytes: int) -> tuple[_Recipe, Plan]:
        best, plan = _Recipe(), self.built(_Recipe(), target_bytes)
        score = self._score(plan, target_bytes)

        def improve(recipes: Iterable[_Recipe], slack: float = 0.0, patience: int = 2) -> None:
            """Until this many in a row are worse. With `slack`, a later one wins if it is nearly the fastest."""
            nonlocal best, plan, score
            misses = 0
            for recipe in recipes:
                if not score[0] and (misses == patience or self.limits.expired):
                    break
                own = self._score(found := self.built(recipe, target_bytes), target_bytes)
                if is_better := own < (score[0], score[1] * (1 + slack)):
                    best, plan, score = recipe, found, min(own, score)
                misses = 0 if is_better or score[0] else misses + 1

        shares = _KEPT_SHARES[1:] if self.levers.recompute else ()
        improve([best._replace(kept=share) for share in shares], _NEGLIGIBLE_TIME / 2)  # it spills less
        if len(self.choices.taken) < len(self.choices.possible):
            improve(
                [best._replace(staying=share) for share in _STAYING_SHARES], 2 * _NEGLIGIBLE_TIME, len(_STAYING_SHARES)
            )
        if best.staying:
            improve([best._replace(kept=share) for share in shares if share < best.kept])
        if self.costs.transfers.can_hide or score[0]:
            improve([best._replace(headroom=share) for share in _HEADROOMS[1:]])
        assert plan
        return best, plan

    def placed(self, plan: Plan, budget_bytes: int | None) -> Plan:
        limits = self.limits.allowing(_PLACING_S * WORK_PER_S).beside()
        return address.place(*self.homed(plan.homes), plan, limits, budget_bytes) if self.placing else plan

    def within(self, budget_bytes: int) -> Plan | None:
        """Whatever the arena's gaps add is taken off the next target."""
        recipe = None
        for room in (*_GAP_ROOMS, 0) if self.placing else (0,):
            target_bytes = budget_bytes - int(room * (budget_bytes - self.floor.state_bytes))
            if target_bytes < self.floor.size_bytes:
                continue
            if not (recipe and (plan := self.built(recipe, target_bytes)) and plan.peak_bytes <= target_bytes):
                recipe, plan = self.fastest(target_bytes)
            if (
                plan.peak_bytes <= budget_bytes
                and (plan := self.placed(plan, budget_bytes)).promise_bytes <= budget_bytes
            ):
                return plan
        return None

    def _taken(self) -> Homes:
        gone = self.choices.taken & dropped(self.graph)
        return Homes(tuple(sorted(self.choices.taken - gone)), tuple(sorted(gone)))

    def plain(self) -> Plan:
        """Nothing is recomputed, and only what is at home already is moved. There is room to fetch a little ahead."""
        graph, costs = self.homed(homes := self._taken())
        blocking = with_transfers(graph, costs, self.order, graph.away | (self.gradients & self.spillable), 0)
        ahead_bytes = 2 * max((graph.storages[at].size_bytes for at in graph.away), default=0)
        plan = with_instructions(graph, costs, replace(self.empty, homes=homes), blocking)
        blocking = with_transfers(
            graph, costs, self.order, graph.away | (self.gradients & self.spillable), plan.peak_bytes
        )
        instructions = overlap_transfers(graph, costs, blocking, plan.peak_bytes + ahead_bytes, _MARGIN)
        return self.placed(with_instructions(graph, costs, plan, instructions), None)

    def lowest(self, most_s: float) -> Plan:
        """It does not depend on any budget, so one that a refusal names is met."""
        work_bytes, found = self.floor.size_bytes - self.floor.state_bytes, list[Plan]()
        for factor in _ABOVE_THE_FLOOR:
            target_bytes = self.floor.state_bytes + int(factor * work_bytes)
            if (plan := self.fastest(target_bytes)[1]).time_s <= most_s:
                found.append(plan)
                if plan.peak_bytes <= target_bytes or most_s == math.inf:
                    break
        return self.placed(min(found, key=lambda each: each.peak_bytes), None) if found else self.plain()

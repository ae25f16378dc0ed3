"""The one way from a graph to a plan: tiles, fusion, order, recomputation, spills, homes, addresses and groups.

`optimize`, `plan`, `fit` and the pipeline's sweep all call `plan`. It changes nothing and reads no clock, so equal
arguments give an equal outcome. It imports torch only to cut or fuse.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.costs import Costs, estimate
from lowtide.core.graph import NO_HOMES, Graph
from lowtide.core.plan import Plan
from lowtide.ir.calls import UPDATE
from lowtide.planning.homes import levels_for_homes, needs_homes, splits
from lowtide.planning.request import Outcome, PlanRequest, Target
from lowtide.solve import address
from lowtide.solve.budgets import make_plan
from lowtide.solve.groups import group_updates
from lowtide.solve.homes import HomeChoices, choices_in, homed, plan_with_homes
from lowtide.solve.limits import SAFETY_FACTOR

if TYPE_CHECKING:
    from lowtide.planning.tiling import Level

_LOG = logging.getLogger("lowtide")
_CHOOSING_SHARE = 0.2
"""Of the timeout, for comparing tile sizes."""
_UPDATE_CALL_S = 5e-5
"""About what the host spends on one call of an optimizer, apart from its kernels."""
_WORTH_GROUPING = 0.02
"""On the CPU, updates are grouped if their calls take this share of a step. It costs one more placement."""
SHORT_S, QUICK_S = 2.0, 0.1
"""For a placement, with measured costs and with scaled ones."""

CostsOf = Callable[[Graph], Costs]


@dataclass(frozen=True)
class Hints:
    """What the caller knows from earlier work."""

    plans: Sequence[Plan] = ()
    """Searches start from those that are for their graph."""
    levels: "Sequence[Level] | None" = None
    """The graph in tiles of each size."""
    tile_bytes: int | None = None
    """What was chosen for the same request."""
    recall: Callable[[Graph, HomeChoices | None], Outcome] | None = None
    """Stands in for `solved`, where the caller keeps its outcomes."""
    homes: HomeChoices | None = None
    """What can live at home, and what does already. By default, all state can and none does."""


def plan(graph: Graph, target: Target, request: PlanRequest, costs_of: CostsOf, hints: Hints | None = None) -> Outcome:
    """`costs_of` is asked about the graph, or about that graph in tiles. Nothing is raised if no plan fits."""
    hints = hints or Hints()
    choices = hints.homes or (choices_in(graph) if request.levers.homes else HomeChoices())
    budget_bytes = (
        request.budget_for(graph, target.completed(graph, estimate(graph))).size_bytes if choices.possible else 0
    )
    if needs_homes(graph, choices, request, budget_bytes):
        return _planned(graph, target, request, costs_of, hints, choices)
    found = _planned(graph, target, request, costs_of, hints, None)
    if found.fits or not (request.levers.homes and choices.possible):
        return found
    other = _planned(graph, target, request, costs_of, hints, choices)
    return other if other.fits or other.minimum_bytes < found.minimum_bytes else found


def _planned(
    graph: Graph, target: Target, request: PlanRequest, costs_of: CostsOf, hints: Hints, homes: HomeChoices | None
) -> Outcome:
    refused, choosing = [], request.limits.anew(_CHOOSING_SHARE)
    for candidate, tile_bytes in _candidates(graph, target, replace(request, limits=choosing), costs_of, hints, homes):
        starts = [each for each in hints.plans if each.graph_digest == candidate.digest and each.homes == NO_HOMES]
        if hints.recall:
            found = hints.recall(candidate, homes)
        else:
            found = solved(candidate, costs_of(candidate), target, request, starts, homes)
        found = replace(
            found,
            plan=replace(found.plan, cut_short=found.plan.cut_short or choosing.cuts > 0),
            was_stopped=found.was_stopped or choosing.account.was_stopped,
            tile_bytes=tile_bytes,
        )
        if found.was_stopped:
            _LOG.warning("A search took over %d times its timeout and was stopped. Its plan may vary", SAFETY_FACTOR)
        if found.fits:
            return grouped(found, target, request)
        refused.append(found)
    return min(refused, key=lambda each: each.minimum_bytes)


def _candidates(
    graph: Graph, target: Target, request: PlanRequest, costs_of: CostsOf, hints: Hints, homes: HomeChoices | None
) -> Iterator[tuple[Graph, int]]:
    """The graph to plan, and then those to plan if it does not fit, each with the size of its tiles."""
    may_change = request.tiles and (request.budget != Budget() or not request.exact)
    if not may_change or not all(operator.call for operator in graph.operators):
        yield graph, 0
        return
    from lowtide.planning import fusion, tiling

    budget = request.budget_for(graph, target.completed(graph, estimate(graph)))  # the workspaces are still unknown
    budget = Budget(max(1, budget.size_bytes - target.own_bytes)) if budget.size_bytes else budget
    levels: Iterable[Level]
    if homes and budget != Budget():
        levels = levels_for_homes(graph, homes, request, budget)
        away_bytes = sum(graph.storages[at].size_bytes for at in graph.held_storages.intersection(homes.possible))
        budget = Budget(budget.size_bytes + away_bytes) if budget.size_bytes else budget  # as trials and fusion count
    else:
        terms = request.levers.spill, request.limits, hints.tile_bytes, hints.levels
        levels = tiling.choose(graph, budget, request.exact, *terms)
    for level in levels:
        candidate = level.graph
        if request.exact and target.runs_kernels:
            candidate = tiling.confirmed(graph, level, budget.size_bytes)
        elif request.fusion and not request.exact:
            candidate = fusion.with_fusion(level, budget, costs_of if target.runs_kernels else None)
        yield candidate, level.tile_bytes
    if not request.exact and candidate is not level.graph:  # a fused run needs all of its tensors at once
        yield level.graph, level.tile_bytes


def solved(
    graph: Graph,
    costs: Costs,
    target: Target,
    request: PlanRequest,
    starts: Sequence[Plan] = (),
    homes: HomeChoices | None = None,
) -> Outcome:
    """For the graph as it is. With `homes`, some of its state may live there."""
    costs, limits = target.completed(graph, costs), request.limits.anew()
    budget, places = request.budget_for(graph, costs), target.places(graph, request.levers.spill or bool(homes))
    if homes:
        found = plan_with_homes(graph, costs, homes, budget, limits, request.levers, splits, places, request.slowdown)
    else:
        found = make_plan(graph, costs, budget, limits, request.levers, places, starts, request.slowdown)
    return Outcome(*homed(graph, costs, found.homes), found, budget.size_bytes, was_stopped=limits.account.was_stopped)


def grouped(outcome: Outcome, target: Target, request: PlanRequest) -> Outcome:
    """Groups use what the budget leaves; with no budget, what the plan leaves below its own peak."""
    graph, costs, apart, budget_bytes = outcome.graph, outcome.costs, outcome.plan, outcome.budget_bytes
    updates = sum(operator.target == UPDATE for operator in graph.operators) * (graph.homes == NO_HOMES)
    if updates < 2 or not (target.is_asynchronous or updates * _UPDATE_CALL_S > _WORTH_GROUPING * costs.total_s):
        return outcome
    spare_bytes = max(0, min(budget_bytes or 0, apart.eager_peak_bytes) - apart.promise_bytes)
    slack = 0 if request.budget.lowest and not target.is_asynchronous else address.SMALL_FRAGMENTATION
    most_bytes = max(budget_bytes or int(apart.peak_bytes * (1 + slack)), apart.promise_bytes)
    room_bytes = apart.peak_bytes + spare_bytes - graph.resident_bytes
    for share in (1.0, 0.9, 0.6):  # the arena's gaps may need some of the room
        limit_bytes = graph.resident_bytes + int(share * room_bytes)
        merged, totals, found = group_updates(graph, costs, apart, limit_bytes)
        if len(merged.operators) == len(graph.operators):
            break
        if apart.arena_peak_bytes is not None:
            limits = request.limits.anew().at_most(SHORT_S if outcome.measured else QUICK_S)
            found = replace(address.place(merged, totals, found, limits, most_bytes), cut_short=apart.cut_short)
        if found.promise_bytes <= most_bytes:
            check(merged, found, totals)
            return replace(outcome, graph=merged, costs=totals, plan=found, ungrouped=outcome)
    return outcome

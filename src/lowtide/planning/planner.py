"""From a graph to a checked plan for this machine: profile, solve and group. No state changes on the way."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import cast

from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.costs import Costs, estimate
from lowtide.core.describe import headline
from lowtide.core.errors import BudgetError
from lowtide.core.graph import Graph, Phase, Tiling
from lowtide.core.plan import Plan
from lowtide.core.progress import working
from lowtide.core.simulate import eager_peak_bytes, eager_plan
from lowtide.device.find import require_device
from lowtide.distributed.agreement import Agreement
from lowtide.formats.records import from_json, to_json
from lowtide.ir.calls import UPDATE
from lowtide.planning.families import Family, structure_of
from lowtide.planning.fitting import QUICK_S, Fitter
from lowtide.planning.fusion import candidates
from lowtide.planning.graphs import with_overhead
from lowtide.planning.options import Options
from lowtide.planning.profiler import Profiler, Surroundings, for_all, with_own_requests
from lowtide.planning.solving import is_in_time, stored_or_solved
from lowtide.planning.store import Entry, Lowest, digest, keep_latest
from lowtide.planning.tiling import (
    Level,
    assume_same_bits,
    choose,
    inexact_would_help,
    tester_within,
    with_small_operators,
)
from lowtide.rewrite import tiles
from lowtide.rewrite.recipes import applied
from lowtide.rewrite.updates import group_updates
from lowtide.solve import address
from lowtide.solve.limits import Limits
from lowtide.solve.planner import CHOOSING_SHARE, first_that_fits, make_plan

_LOG = logging.getLogger("lowtide")
_MAX_TILINGS = 3
_UPDATE_CALL_S = 5e-5
"""About what the host spends on one call of an optimizer, apart from its kernels."""
_WORTH_GROUPING = 0.02
"""On the CPU, updates are grouped if their calls take this share of a step. It costs one more placement."""
_SHORT_SOLVE_S = 2.0
_HEADROOM_OF_A_SOLVE = 1.5
"""A batch that outgrows all schedules gets one for this many times its size, so that rising lengths need few."""
_GROWTH_FOR_A_NEW_SOLVE = 2.0
"""With no limit in bytes, a schedule serves until eager's peak is this many times what it was solved for."""


@dataclass(frozen=True)
class Planned:
    graph: Graph
    """It may have larger storages than the call has, so that the plan serves later calls too."""
    costs: Costs
    plan: Plan
    measured: bool = True
    """False where its costs follow from those of another shape."""
    ungrouped: tuple[Graph, Costs] | None = None
    """Before its updates were merged. Only that graph knows eager's peak."""


class Part(Enum):
    """Which part of a call a graph is."""

    WHOLE = auto()
    FIRST = auto()
    """More follows, so eager's peak may still rise."""
    LATER = auto()
    """It follows a planned part, or ends in an exception. If it fits as it is, it needs no solver."""


class Planner:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.budget, self._spill, self._timeout_s = options.budget, options.spill, options.timeout_s
        self.solves = 0
        self.profiler = Profiler(options)
        self._schedules: dict[str, Plan] = {}
        self._families: dict[str, Family] = {}
        self._tilings: dict[str, list[Tiling | None]] = {}
        """By the structure of a whole graph, the latest first."""
        self._eager_peak_bytes = self._highest_promise_bytes = 0

    @property
    def budget_bytes(self) -> int | None:
        """A share is of the largest peak so far: half of a short last batch's peak may be less than the weights."""
        return self.budget.resolve(self._eager_peak_bytes)

    def plan(self, graph: Graph, part: Part, around: Surroundings) -> Planned:
        graph = with_overhead(graph)
        with working("planning"):
            solves, entry = self.solves, self._entry(graph)
            known = self._tilings.get(kinship := self._kinship(graph, entry), [])
            planned = self._with_known_schedule(graph, known, part, around) or self._tiled(graph, entry, part, around)
            tiling = planned.graph.tiling and planned.graph.tiling.recipe()
            keep_latest(self._tilings, kinship, list(dict.fromkeys([tiling, *known]))[:_MAX_TILINGS])
            self._highest_promise_bytes = max(self._highest_promise_bytes, planned.plan.promise_bytes)
            self.profiler.has_fitted = True
            check(planned.graph, planned.plan, planned.costs)
            planned = self._grouped(planned, around)
        self._log(planned, solves, bool(known))
        return planned

    def _entry(self, graph: Graph) -> Entry:
        return Entry(graph, self._spill, self._has_arena(graph))

    def _kinship(self, graph: Graph, entry: Entry) -> str:
        """Spills name values, so there the storages that no operator uses count too, as does what can move."""
        movable = self._spill and [graph.storages[at].spillable for at in graph.values]
        sizes = entry.tunes_kernels and graph.digest  # another size may get a kernel with quite another workspace
        return digest(structure_of(graph), entry.machine, movable, sizes)

    def _with_known_schedule(
        self, whole: Graph, tilings: Sequence[Tiling | None], part: Part, around: Surroundings
    ) -> Planned | None:
        found = []
        for tiling in tilings:
            graph = applied(whole, tiling, assume_same_bits if tiling.exact else None) if tiling else whole
            if graph is None:
                continue
            family = self._families.get(kinship := self._kinship(graph, entry := self._entry(graph)))
            if (own := self.profiler.known.get(entry.key)) and self._schedule_key(
                graph, own, self._wanted
            ) in self._schedules:
                found.append(self._measured(graph, entry, kinship, part, around))
                continue
            costs = family and family.costs_for(graph)
            if family and costs and (planned := self._from_family(family, graph, costs, may_solve=False)):
                found.append(planned)
        for planned in sorted(found, key=lambda each: each.plan.time_s):
            tiling, tester = planned.graph.tiling, tester_within(planned.plan.promise_bytes - whole.resident_bytes)
            if not tiling or not tiling.exact or tiles.holds(whole, tiling, tester):
                return planned
        return None

    def _tiled(self, whole: Graph, entry: Entry, part: Part, around: Surroundings) -> Planned:
        """With tiles, if they help."""
        budget = self.budget
        if budget.share:  # with the workspaces still unknown
            budget = Budget(budget.resolve(max(self._eager_peak_bytes, eager_peak_bytes(whole, estimate(whole)))))
        exact, limits = self.options.exact, Limits.after(CHOOSING_SHARE * self._timeout_s)
        chosen = choose(whole, budget, exact, self._spill, limits, entry.tile_bytes(budget, exact))

        def costs_of(graph: Graph) -> Costs:
            return self.profiler.costs(graph, self._entry(graph), around)

        def plan_for(candidate: tuple[Level, Graph]) -> Planned:
            level, graph = candidate
            try:
                planned = self._as_rewritten(graph, part, around)
            except BudgetError as refusal:
                entry.save_tile_bytes(Budget(refusal.minimum_bytes), exact, level.tile_bytes)
                raise
            if not limits.cuts:
                entry.save_tile_bytes(budget, exact, level.tile_bytes)
            return planned

        try:
            planned = first_that_fits(candidates(whole, chosen, budget, exact, costs_of), plan_for)
        except BudgetError as lowest:
            if exact and inexact_would_help(whole, chosen[-1]):
                lowest.args = f"{lowest}, or set exact=False for tiles that round differently", lowest.minimum_bytes
            raise
        planned = replace(planned, plan=replace(planned.plan, cut_short=planned.plan.cut_short or limits.cuts > 0))
        return self._beside_the_lowest_known(whole, entry, planned, part, around)

    def _beside_the_lowest_known(
        self, whole: Graph, entry: Entry, planned: Planned, part: Part, around: Surroundings
    ) -> Planned:
        """Another budget may have found a lower peak than `"min"` has, with other tiles."""
        known, plan, tiling = entry.lowest(self.options.exact), planned.plan, planned.graph.tiling
        if not known or plan.promise_bytes < known.promise_bytes:
            if planned.measured and is_in_time(plan):
                entry.save_lowest(self.options.exact, Lowest(plan.promise_bytes, tiling and tiling.recipe()))
        # Ranks may know of different ones.
        elif self.budget.lowest and known.promise_bytes < plan.promise_bytes and type(around.agreement) is Agreement:
            theirs, tester = known.tiling, tester_within(known.promise_bytes - whole.resident_bytes)
            if graph := applied(whole, theirs, tester if theirs.exact else None) if theirs else whole:
                return min(planned, self._as_rewritten(graph, part, around), key=lambda each: each.plan.promise_bytes)
        return planned

    def _as_rewritten(self, graph: Graph, part: Part, around: Surroundings) -> Planned:
        planned, family = None, self._families.get(kinship := self._kinship(graph, entry := self._entry(graph)))
        if family and entry.key not in self.profiler.known and (costs := family.costs_for(graph)):
            planned = self._from_family(family, graph, costs, may_solve=True)
        return planned or self._measured(graph, entry, kinship, part, around)

    def _log(self, planned: Planned, solves_before: int, known: bool) -> None:
        if self.solves == solves_before:
            level, why = logging.DEBUG, "new sizes, with a known plan" if known else "work that fits as it is"
        elif known:
            level, why = logging.INFO, "no known plan fits at these sizes"
        else:
            level, why = logging.INFO, "the step ran other operators than before" if solves_before else "the first call"
        figures = "; ".join(line[0].lower() + line[1:] for line in headline(planned.plan, self.budget_bytes))
        _LOG.log(level, "New plan for %s (%s): %s", planned.graph.name or "the step", why, figures)

    def _measured(self, graph: Graph, entry: Entry, kinship: str, part: Part, around: Surroundings) -> Planned:
        """Of the ranks that need the same profile or plan, one makes it and the others take it."""
        key, ranks, was_known = digest(entry.key, self.budget), around.agreement, entry.key in self.profiler.known
        profiled = partial(self.profiler.costs, graph, entry, around)
        own = ranks.once(
            key, profiled, to_json, lambda data: keep_latest(self.profiler.known, entry.key, from_json(Costs, data))
        )
        common = for_all([from_json(Costs, each) for each in ranks.results_of_other_ranks(graph.digest, key)], own)
        costs, unsolved = with_own_requests(common, own), eager_plan(graph, common)
        self._eager_peak_bytes = max(self._eager_peak_bytes, unsolved.eager_peak_bytes)
        if family := self._families.get(kinship):
            has_outgrown = family.costs_for(graph) is None  # so no schedule with headroom has been sought yet
            family.note_costs(graph, costs)
            is_solved = was_known and self._schedule_key(graph, common, self._wanted) in self._schedules
            if not is_solved and (planned := self._from_family(family, graph, costs, has_outgrown)):
                return planned
        family = keep_latest(self._families, kinship, family or Family(graph, costs))
        plan = self._as_it_is(graph, common, unsolved) if part is Part.LATER else None
        if plan is None:
            try:
                plan = self._schedule(graph, entry, common, self._wanted, ranks)
            except BudgetError:
                if self.budget.share is None or part is not Part.FIRST:
                    raise
                plan = self._schedule(graph, entry, common, Budget(lowest=True), ranks)
            family.note_schedule(plan.instructions, unsolved.eager_peak_bytes)
        return Planned(graph, costs, plan)

    @property
    def _wanted(self) -> Budget:
        return self.budget if self.budget_bytes is None else Budget(self.budget_bytes)

    def _from_family(self, family: Family, graph: Graph, costs: Costs, may_solve: bool) -> Planned | None:
        """A known schedule, with as few repeats as fit. None if the graph must be measured and solved."""
        eager_bytes = eager_peak_bytes(graph, costs)
        self._eager_peak_bytes = max(self._eager_peak_bytes, eager_bytes)
        fitter, budget_bytes = Fitter(family, graph, costs, self._has_arena(graph)), self.budget_bytes
        found = fitter.within(budget_bytes or self._highest_promise_bytes)
        if not found and budget_bytes is None and eager_bytes <= _GROWTH_FOR_A_NEW_SOLVE * family.solved_bytes:
            found = fitter.as_solved()
        if not found and budget_bytes is not None and may_solve:
            solves = self.solves
            roomy, roomy_costs = family.with_headroom(graph, costs, _HEADROOM_OF_A_SOLVE)
            try:
                plan = self._schedule(roomy, self._entry(roomy), roomy_costs, self._wanted, Agreement())
            except BudgetError as refusal:  # its lowest plan may fit the present batch
                plan = cast(Plan, refusal._plan)
            family.note_schedule(plan.instructions, eager_bytes)
            found = fitter.within(budget_bytes)
            self.solves = solves + bool(found)
        return found and Planned(*found, measured=False)

    def plan_for_value(self, graph: Graph, around: Surroundings) -> Planned:
        """For the work behind a value that is read on a new path. It runs once, so as a rule it gets no solver."""
        graph, budget_bytes = with_overhead(graph), self.budget.size_bytes
        if self.budget != Budget():
            graph = with_small_operators(graph, budget_bytes, self.options.exact)
        costs = estimate(graph)
        plan = eager_plan(graph, costs)
        trains = any(operator.phase is Phase.BACKWARD for operator in graph.operators)
        if plan.peak_bytes > budget_bytes if budget_bytes else trains and self.budget != Budget():
            costs = self.profiler.costs(graph, self._entry(graph), around)
            budget = self.budget if budget_bytes else Budget(lowest=True)
            limits = Limits.after(min(self._timeout_s, _SHORT_SOLVE_S))
            plan = make_plan(graph, costs, budget, limits, self._spill, self._has_arena(graph))
        check(graph, plan, costs)
        return Planned(graph, costs, plan)

    def _as_it_is(self, graph: Graph, costs: Costs, plan: Plan) -> Plan | None:
        limit_bytes = self.budget_bytes or self._highest_promise_bytes
        if plan.peak_bytes <= limit_bytes and self._has_arena(graph):
            plan = address.place(graph, costs, plan, Limits.after(min(self._timeout_s, _SHORT_SOLVE_S)), limit_bytes)
        return plan if plan.promise_bytes <= limit_bytes else None

    def _schedule_key(self, graph: Graph, costs: Costs, budget: Budget) -> str:
        workspaces = [cost.workspace_bytes for cost in costs.operators]
        return digest(
            graph.digest, costs.total_s, workspaces, budget, self._timeout_s, self._spill, self._has_arena(graph)
        )

    def _schedule(self, graph: Graph, entry: Entry, costs: Costs, budget: Budget, ranks: Agreement) -> Plan:
        key = self._schedule_key(graph, costs, budget)
        if key not in self._schedules:
            solve = partial(self._solved, graph, entry, costs, budget)
            keep_latest(self._schedules, key, ranks.once(key, solve, to_json, partial(from_json, Plan)))
            self.solves += 1
        return self._schedules[key]

    def _solved(self, graph: Graph, entry: Entry, costs: Costs, budget: Budget) -> Plan:
        def solve() -> Plan:
            return make_plan(graph, costs, budget, Limits.after(self._timeout_s), self._spill, self._has_arena(graph))

        return stored_or_solved(entry, costs, budget, self._timeout_s, solve)

    def _grouped(self, solved: Planned, around: Surroundings) -> Planned:
        """Groups use what the budget leaves; with no budget, what the plan leaves below its own peak."""
        graph, costs, plan, budget_bytes = solved.graph, solved.costs, solved.plan, self.budget_bytes
        device, updates = require_device(graph.device), sum(operator.target == UPDATE for operator in graph.operators)
        if updates > 1 and (device.asynchronous or updates * _UPDATE_CALL_S > _WORTH_GROUPING * costs.total_s):
            spare_bytes = max(0, min(budget_bytes or 0, plan.eager_peak_bytes) - plan.promise_bytes)
            slack = 0 if self.budget.lowest and not device.asynchronous else address.SMALL_FRAGMENTATION
            most_bytes = max(budget_bytes or int(plan.promise_bytes * (1 + slack)), plan.promise_bytes)
            room_bytes = plan.peak_bytes + spare_bytes - graph.resident_bytes
            for share in (1.0, 0.9, 0.6):  # the arena's gaps may need some of the room
                limit_bytes = graph.resident_bytes + int(share * room_bytes)
                merged, totals, found = group_updates(graph, costs, plan, limit_bytes, around.step_of)
                if plan.arena_peak_bytes is not None:
                    timeout_s = min(self._timeout_s, _SHORT_SOLVE_S if solved.measured else QUICK_S)
                    found = address.place(merged, totals, found, Limits.after(timeout_s), most_bytes)
                    found = found if solved.measured else replace(found, cut_short=plan.cut_short)
                if found.promise_bytes <= most_bytes:
                    check(merged, found, totals)
                    return Planned(merged, totals, found, solved.measured, (graph, costs))
        return solved

    def _has_arena(self, graph: Graph) -> bool:
        """An arena that is one block cannot make room for tensors that come and go outside it."""
        arena = require_device(graph.device).prepare_allocator(self.options.static)
        return arena is not None and (arena.has_pages or (not self._spill and address.fits_one_block(graph)))

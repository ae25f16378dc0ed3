"""A step's memory of its plans. It answers from them where it can, and asks `planning.plan` where it cannot."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

from lowtide.capture.segment import Segment
from lowtide.core.account import Account
from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.costs import Costs, estimate
from lowtide.core.describe import log_plan
from lowtide.core.graph import Graph, Phase, Tiling
from lowtide.core.progress import working
from lowtide.core.simulate import eager_peak_bytes, eager_plan
from lowtide.device import homes
from lowtide.device.find import require_device
from lowtide.distributed.agreement import Agreement
from lowtide.planning.families import Family, structure_of
from lowtide.planning.fitting import ScheduleFitter
from lowtide.planning.graphs import with_overhead
from lowtide.planning.homes import needs_homes
from lowtide.planning.options import Options
from lowtide.planning.peaks import Peaks
from lowtide.planning.plan import QUICK_S, SHORT_S, Hints, grouped, plan, solved
from lowtide.planning.profiler import LiveCall, Profiler, with_own_requests
from lowtide.planning.quick.tier import QuickTier
from lowtide.planning.refusal import refusal, spills_would_fit
from lowtide.planning.request import PYTHON_S, ArenaKind, Outcome, PlanRequest, Target
from lowtide.planning.residents import with_room
from lowtide.planning.schedules import Schedules
from lowtide.planning.store import Entry, digest, keep_latest
from lowtide.planning.tiling import assume_same_bits, tester_within, with_small_operators
from lowtide.rewrite import tiles
from lowtide.rewrite.recipes import applied
from lowtide.solve import address
from lowtide.solve.homes import HomeChoices, homed
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers

_INEXACT = "set exact=False for tiles that round differently"
_MAX_TILINGS = 3
_HEADROOM_OF_A_SOLVE = 1.5
"""A batch that outgrows all schedules gets one for this many times its size, so that rising lengths need few."""
_HEADROOM_WITH_HOMES = 1.15
_GROWTH_FOR_A_NEW_SOLVE = 2.0
"""With no limit in bytes, a schedule serves until eager's peak is this many times what it was solved for."""


class CallPart(Enum):
    """Which part of a call a graph is."""

    WHOLE = auto()
    FIRST = auto()
    """More follows, so eager's peak may still rise."""
    LATER = auto()
    """It follows a planned part, or ends in an exception. If it fits as it is, it needs no solver."""


class Planner:
    def __init__(self, options: Options) -> None:
        self.given = self.options = options
        """As the user gave them, and as they are now."""
        self.profiler, self._limits = Profiler(options), Limits.after(options.timeout_s)
        self._schedules, self._peaks, self.account = Schedules(), Peaks(self.budget), Account()
        self._families: dict[str, Family] = {}
        self._tilings: dict[str, list[Tiling | None]] = {}
        """By the family of a whole graph, the latest first."""
        self.quick = QuickTier(options, self._peaks, self.profiler)
        self.has_room_ahead = True
        """For gathers in flight. False once a plan has fitted only without that."""

    def change(self, **changes: Any) -> None:
        """The budget, or whether it spills. What was measured is kept."""
        self.options = replace(self.options, **changes)
        self._peaks.budget = self.budget
        self.profiler.set_options(self.options)
        self.quick.set_options(self.options)

    @property
    def budget(self) -> Budget:
        return self.options.budget

    @property
    def limit_bytes(self) -> int:
        """The budget, or else the highest peak of any plan."""
        return self._peaks.limit_bytes()

    @property
    def solves(self) -> int:
        return self._schedules.count + self.quick.came_first

    @property
    def budget_bytes(self) -> int | None:
        return self._peaks.budget_bytes

    @property
    def _request(self) -> PlanRequest:
        options = self.options
        request = PlanRequest(self.budget, self._limits, Levers(True, options.spill, options.spill), options.exact)
        return replace(request, fusion=options.fuses, earlier_peak_bytes=self._peaks.eager_bytes)

    def __str__(self) -> str:
        searches = self._schedules.count + self._schedules.refused_count
        return self.account.text(self.budget_bytes, searches, self.quick.count)

    def expect(self, segment: Segment) -> None:
        """Before a segment that no known plan serves is planned."""

    def plan(self, graph: Graph, part: CallPart, call: LiveCall, difference: str = "") -> Outcome:
        graph = with_overhead(graph)
        with working("planning"):
            self._turn_to_homes(graph, call)
            solves, entry = self.solves, self._entry(graph)
            known = self._tilings.get(family_key := self._family_key(graph, entry), [])
            outcome = None if self._needs_homes(graph, call) else self._with_known_tiling(graph, known, part, call)
            outcome = outcome or self._anew(graph, entry, part, call)
            tiling = outcome.graph.tiling and outcome.graph.tiling.recipe()
            keep_latest(self._tilings, family_key, list(dict.fromkeys([tiling, *known]))[:_MAX_TILINGS])
            self._peaks.note(promise_bytes=(outcome.ungrouped or outcome).plan.promise_bytes)
            self.profiler.has_fitted = True
            check(outcome.graph, outcome.plan, outcome.costs)
        if self.solves == solves:
            level, why = logging.DEBUG, "new sizes, with a known plan" if known else "work that fits as it is"
        else:
            level, why = logging.INFO, "no known plan fits at these sizes" if known else difference
        log_plan(level, "New", graph.name, why, outcome.plan, self.budget_bytes)
        return outcome

    def plan_for_value(self, graph: Graph, call: LiveCall) -> Outcome:
        """For the work behind a value that is read on a new path. It runs once, so as a rule it gets no solver."""
        graph, budget_bytes = with_overhead(graph), self.budget.size_bytes
        self._turn_to_homes(graph, call)
        if self._needs_homes(graph, call):
            return self._for_value_with_homes(graph, call)
        if self.budget != Budget():
            graph = with_small_operators(graph, budget_bytes, self.options.exact)
        outcome = Outcome(graph, costs := estimate(graph), eager_plan(graph, costs), budget_bytes)
        trains = any(operator.phase is Phase.BACKWARD for operator in graph.operators)
        if not outcome.fits or (trains and not budget_bytes and self.budget != Budget()):
            budget, limits = self.budget if budget_bytes else Budget(lowest=True), self._request.limits.at_most(SHORT_S)
            request = replace(self._request, budget=budget, limits=limits, tiles=False)
            outcome = solved(graph, self._costs(call, graph), self._target(graph), request)
            if not outcome.fits and self._turns_to_spills(outcome):
                request = replace(request, levers=self._request.levers)
                outcome = solved(graph, self._costs(call, graph), self._target(graph), request)
            outcome = outcome if outcome.fits else self._over_budget(graph, outcome, request, call)
        check(graph, outcome.plan, outcome.costs)
        return outcome

    def _for_value_with_homes(self, graph: Graph, call: LiveCall) -> Outcome:
        """Its costs are estimated, and it gets no addresses."""
        request = replace(self._request, budget=Budget(self.budget.size_bytes), limits=self._limits.at_most(QUICK_S))
        target = replace(self._target(graph), arena=ArenaKind.NONE)
        outcome = plan(graph, target, replace(request, fusion=False), estimate, Hints(homes=call.homes()))
        return outcome if outcome.fits else self._over_budget(graph, outcome, request, call)

    def _needs_homes(self, graph: Graph, call: LiveCall) -> bool:
        return needs_homes(graph, self._choices(call), self._request, self.budget_bytes)

    def _choices(self, call: LiveCall) -> HomeChoices:
        return call.homes() if self.options.spill or homes.are_in_use() else HomeChoices()

    def _turn_to_homes(self, graph: Graph, call: LiveCall) -> None:
        """Under "auto" if the state alone is over the budget; and under any limit if some is at home already."""
        options, request = self.options, replace(self._request, levers=Levers(homes=True))
        if options.spill or options.forbids_spills or not (self.budget.size_bytes or self.budget.share):
            return
        if self._choices(call).taken or (
            options.may_spill and needs_homes(graph, call.homes(), request, self.budget_bytes)
        ):
            self._allow_spills()

    def _allow_spills(self) -> None:
        logging.getLogger("lowtide").info("Nothing else fits in the budget, so plans may spill from now on")
        self.change(spill=True)

    def _target(self, graph: Graph) -> Target:
        """The device's own bytes are a storage of the graph."""
        device, static = require_device(graph.device), self.options.static
        arena = device.prepare_allocator(static)
        kind = ArenaKind.NONE if arena is None else ArenaKind.PAGES if arena.has_pages else ArenaKind.BLOCK
        return Target(kind, device.asynchronous, 0, PYTHON_S * (device.asynchronous and not static), runs_kernels=True)

    def _places(self, graph: Graph) -> bool:
        return self._target(graph).places(graph, self.options.spill)

    def _entry(self, graph: Graph) -> Entry:
        return Entry(graph, self.options.spill, self._places(graph))

    def _costs(self, call: LiveCall, graph: Graph) -> Costs:
        return self.profiler.costs(graph, self._entry(graph), call)

    def _family_key(self, graph: Graph, entry: Entry) -> str:
        """Spills name values, so there the storages that no operator uses count too, as does what can move."""
        movable = self.options.spill and [graph.storages[at].spillable for at in graph.values]
        sizes = entry.tunes_kernels and graph.digest  # another size may get a kernel with quite another workspace
        return digest(structure_of(graph), entry.machine, movable, sizes)

    def _note_peak(self, graph: Graph, costs: Costs) -> int:
        peak_bytes = eager_peak_bytes(graph, costs)
        self._peaks.note(peak_bytes)
        return peak_bytes

    def _with_known_tiling(
        self, whole: Graph, tilings: Sequence[Tiling | None], part: CallPart, call: LiveCall
    ) -> Outcome | None:
        """With no search."""
        found, target = [], self._target(whole)
        for tiling in tilings:
            graph = applied(whole, tiling, assume_same_bits if tiling.exact else None) if tiling else whole
            if graph is None:
                continue
            family = self._families.get(self._family_key(graph, entry := self._entry(graph)))
            if (own := self.profiler.known.get(entry.key)) and self._schedules.knows(graph, own, target, self._request):
                found.append(self._recall(part, call, graph, None))
            elif family and (costs := family.costs_for(graph)) and (each := self._from_family(family, graph, costs)):
                found.append(each)
        for outcome in sorted(found, key=lambda each: each.plan.time_s):
            tiling, tester = outcome.graph.tiling, tester_within(outcome.plan.promise_bytes - whole.resident_bytes)
            if outcome.fits and (not tiling or not tiling.exact or tiles.holds(whole, tiling, tester)):
                return grouped(outcome, target, self._request)
        return None

    def _anew(self, whole: Graph, entry: Entry, part: CallPart, call: LiveCall) -> Outcome:
        request = self._request
        hints = Hints(
            tile_bytes=entry.tile_bytes(request), recall=partial(self._recall, part, call), homes=self._choices(call)
        )
        outcome = plan(whole, self._target(whole), request, partial(self._costs, call), hints)
        if not outcome.was_stopped:  # after a refusal, for whoever asks for the budget that it names
            asked = request if outcome.fits else replace(request, budget=Budget(outcome.minimum_bytes))
            entry.save_tile_bytes(asked, outcome.tile_bytes)
        if not outcome.fits and self._turns_to_spills(outcome):
            return self._anew(whole, self._entry(whole), part, call)
        return outcome if outcome.fits else self._over_budget(whole, outcome, request, call)

    def _turns_to_spills(self, refused: Outcome) -> bool:
        if turns := self.options.may_spill and not self.options.spill and spills_would_fit(refused, 1):
            self._allow_spills()
        return turns

    def _over_budget(self, whole: Graph, lowest: Outcome, request: PlanRequest, call: LiveCall) -> Outcome:
        raise refusal(whole, lowest, request, _INEXACT, call.line_of)

    def _with_homes(self, call: LiveCall, graph: Graph, choices: HomeChoices) -> Outcome:
        """Each size gets a plan of its own, since that is quick. It has room for a somewhat larger batch if it can."""
        entry, target = self._entry(graph), self._target(graph)
        search = partial(self._schedules.outcome, target=target, request=self._request, homes=with_room(graph, choices))
        family = self._families.get(key := self._family_key(graph, entry))
        if family and entry.key not in self.profiler.known and (scaled := family.costs_for(graph)):
            self._note_peak(graph, scaled)
            for factor in (_HEADROOM_WITH_HOMES, 1):
                roomy, costs = family.with_headroom(graph, scaled, factor)
                if (found := search(roomy, costs, entry=self._entry(roomy), ranks=Agreement())).fits:
                    return replace(found, measured=False)
        common, own = self.profiler.agreed_costs(graph, entry, call, self.budget)
        costs = target.completed(graph, with_own_requests(common, own))
        self._note_peak(graph, common)
        keep_latest(self._families, key, family or Family(graph, costs)).note_costs(graph, costs)
        found = search(graph, common, entry=entry, ranks=call.agreement)
        return replace(found, costs=homed(graph, costs, found.plan.homes)[1])

    def _recall(self, part: CallPart, call: LiveCall, graph: Graph, choices: HomeChoices | None) -> Outcome:
        """From the graph's family if that serves, and otherwise measured and searched for."""
        if choices:
            return self._with_homes(call, graph, choices)
        entry, target = self._entry(graph), self._target(graph)
        family, was_measured = (
            self._families.get(key := self._family_key(graph, entry)),
            entry.key in self.profiler.known,
        )
        scaled = family and family.costs_for(graph)
        if family and scaled and not was_measured and (found := self._from_family(family, graph, scaled, True)):
            return found
        common, own = self.profiler.agreed_costs(graph, entry, call, self.budget)
        costs = target.completed(graph, with_own_requests(common, own))
        eager_bytes = self._note_peak(graph, common)
        if family:
            family.note_costs(graph, costs)
            is_solved = was_measured and self._schedules.knows(graph, common, target, self._request)
            # If it has outgrown its measurements, no schedule with headroom has been sought yet.
            if not is_solved and (found := self._from_family(family, graph, costs, may_search=not scaled)):
                return found
        family = keep_latest(self._families, key, family or Family(graph, costs))
        if part is CallPart.LATER and (found := self._in_eager_order(graph, common)):
            return replace(found, costs=costs)
        search = partial(self._schedules.outcome, graph, common, target, entry=entry, ranks=call.agreement)
        found = search(self._request)
        if not found.fits and self.budget.share and part is CallPart.FIRST:
            found = search(replace(self._request, budget=Budget(lowest=True)))
        if found.fits:
            family.note_schedule(found.plan.instructions, eager_bytes)
        return replace(found, costs=costs)

    def _from_family(self, family: Family, graph: Graph, costs: Costs, may_search: bool = False) -> Outcome | None:
        """A known schedule, with as few repeats as fit. None if the graph must be measured and solved."""
        eager_bytes = self._note_peak(graph, costs)
        fitter, budget_bytes = ScheduleFitter(family, graph, costs, self._places(graph)), self.budget_bytes
        found = fitter.within(self._peaks.limit_bytes())
        if (
            not found
            and budget_bytes is None
            and family.schedules
            and eager_bytes <= _GROWTH_FOR_A_NEW_SOLVE * family.solved_bytes
        ):
            found = fitter.as_solved()
        if not found and budget_bytes is not None and may_search:
            solves, request = self._schedules.count, replace(self._request, budget=Budget(budget_bytes))
            roomy, roomy_costs = family.with_headroom(graph, costs, _HEADROOM_OF_A_SOLVE)
            terms = self._target(roomy), request, self._entry(roomy), Agreement()
            # If the larger batch is refused, its lowest plan may still fit the present one.
            family.note_schedule(self._schedules.outcome(roomy, roomy_costs, *terms).plan.instructions, eager_bytes)
            found = fitter.within(budget_bytes)
            self._schedules.count = solves + bool(found)
        return found and Outcome(*found, budget_bytes, measured=False)

    def _in_eager_order(self, graph: Graph, costs: Costs) -> Outcome | None:
        limit_bytes, found = self._peaks.limit_bytes(), eager_plan(graph, costs)
        if found.peak_bytes <= limit_bytes and self._places(graph):
            found = address.place(graph, costs, found, self._request.limits.anew().at_most(SHORT_S), limit_bytes)
        return Outcome(graph, costs, found, self.budget_bytes) if found.promise_bytes <= limit_bytes else None

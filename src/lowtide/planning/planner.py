"""From a graph to a checked plan for this machine: profile, solve and group. No state changes on the way."""

import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, TypeVar, cast

import torch

from lowtide.capture import shapes
from lowtide.core.budget import Budget
from lowtide.core.check import check
from lowtide.core.costs import Costs, estimate
from lowtide.core.errors import BudgetError, CaptureError
from lowtide.core.graph import Graph, Operator, Phase
from lowtide.core.plan import Plan
from lowtide.core.simulate import eager_plan
from lowtide.device.find import require_device
from lowtide.distributed.agreement import Agreement
from lowtide.formats.records import from_json, to_json
from lowtide.ir import switches
from lowtide.ir.calls import UPDATE, KernelCall, cost_key
from lowtide.measure.operators import Measurement, operand_bytes
from lowtide.measure.profile import Live, ProfileSettings, profile
from lowtide.planning.store import Entry, digest
from lowtide.rewrite.updates import group_updates
from lowtide.solve import address
from lowtide.solve.limits import Limits
from lowtide.solve.planner import make_plan

MAX_MEASUREMENTS = 5000
MAX_SCHEDULES = 32
_LOWEST_FOUND = "lowest found"
_UPDATE_CALL_S = 5e-5
"""About what the host spends on one call of an optimizer, apart from its kernels."""
_WORTH_GROUPING = 0.02
"""On the CPU, updates are grouped if their calls take this share of a step. It costs one more placement."""
_SHORT_SOLVE_S = 2.0
Kept = TypeVar("Kept")


class Planned(NamedTuple):
    graph: Graph
    costs: Costs
    plan: Plan


class Part(Enum):
    """Which part of a call a graph is."""

    WHOLE = auto()
    FIRST = auto()
    """More follows, so eager's peak may still rise."""
    LATER = auto()
    """It follows a planned part, or ends in an exception. If it fits as it is, it needs no solver."""


@dataclass(frozen=True)
class Surroundings:
    """What a real call lends to planning."""

    weights: Mapping[int, torch.Tensor]
    """By storage. They are read in place of scratch copies."""
    state_spilled: Callable[[], AbstractContextManager[object]]
    step_of: Callable[[Operator], Hashable]
    """Equal for updates that one `optimizer.step()` made for one group."""
    agreement: Agreement
    """Among the ranks that must end with the same plan."""


class LayoutSurprise(CaptureError):
    """The paths that are known rest on a wrong layout, and must be forgotten."""


class Planner:
    def __init__(self, budget: Budget, spill: bool, timeout_s: float) -> None:
        self.budget, self._spill, self._timeout_s = budget, spill, timeout_s
        self.solves = 0
        self._known: dict[object, dict[str, Measurement]] = {}
        self._profiles: dict[str, Costs] = {}
        self._schedules: dict[str, Plan] = {}
        self._surprises: set[str] = set()
        self._eager_peak_bytes = self._highest_promise_bytes = 0

    @property
    def max_operator_bytes(self) -> float:
        """A huge operator that is far over the budget is not run for a measurement."""
        return max(2 * (self.budget.size_bytes or math.inf), require_device("cpu").memory_bytes() / 8)

    def plan(self, graph: Graph, part: Part, around: Surroundings) -> Planned:
        """Of the ranks that need the same profile or plan, one makes it and the others take it."""
        entry, ranks = Entry(graph, self._spill, _has_arena(graph)), around.agreement
        key = digest(entry.key, self.budget)
        costs = ranks.once(key, partial(self._profiled, graph, entry, around), to_json, partial(from_json, Costs))
        common = _for_all([from_json(Costs, each) for each in ranks.results_of_other_ranks(graph.digest, key)], costs)
        unsolved = eager_plan(graph, common)
        # A share is of the largest peak so far: half of a short last batch's peak may be less than the weights.
        self._eager_peak_bytes = max(self._eager_peak_bytes, unsolved.eager_peak_bytes)
        budget_bytes = self.budget.resolve(self._eager_peak_bytes)
        plan = self._as_it_is(graph, common, unsolved, budget_bytes) if part is Part.LATER else None
        if plan is None:
            budget = self.budget if budget_bytes is None else Budget(budget_bytes)
            try:
                plan = self._schedule(graph, entry, common, budget, ranks)
            except BudgetError:
                if self.budget.share is None or part is not Part.FIRST:
                    raise
                plan, budget_bytes = self._schedule(graph, entry, common, Budget(lowest=True), ranks), None
        self._highest_promise_bytes = max(self._highest_promise_bytes, plan.promise_bytes)
        check(graph, plan, costs)
        return self._grouped(Planned(graph, _with_own_requests(common, costs), plan), budget_bytes, around)

    def plan_for_value(self, graph: Graph, around: Surroundings) -> Planned:
        """For the work behind a value that is read on a new path. It runs once, so as a rule it gets no solver."""
        costs = estimate(graph, graph.device.partition(":")[0])
        plan, budget_bytes = eager_plan(graph, costs), self.budget.size_bytes
        trains = any(operator.phase is Phase.BACKWARD for operator in graph.operators)
        if plan.peak_bytes > budget_bytes if budget_bytes else trains and self.budget != Budget():
            costs = self._profiled(graph, Entry(graph, self._spill, _has_arena(graph)), around)
            budget = self.budget if budget_bytes else Budget(lowest=True)
            limits = Limits.after(min(self._timeout_s, _SHORT_SOLVE_S))
            plan = make_plan(graph, costs, budget, limits, self._spill, _has_arena(graph))
        check(graph, plan, costs)
        return Planned(graph, costs, plan)

    def _as_it_is(self, graph: Graph, costs: Costs, plan: Plan, budget_bytes: int | None) -> Plan | None:
        limit_bytes = budget_bytes or self._highest_promise_bytes
        if plan.peak_bytes <= limit_bytes and _has_arena(graph):
            plan = address.place(graph, costs, plan, Limits.after(min(self._timeout_s, _SHORT_SOLVE_S)), limit_bytes)
        return plan if plan.promise_bytes <= limit_bytes else None

    def _schedule(self, graph: Graph, entry: Entry, costs: Costs, budget: Budget, ranks: Agreement) -> Plan:
        workspaces = [cost.workspace_bytes for cost in costs.operators]
        key = digest(graph.digest, costs.total_s, workspaces, budget, self._timeout_s, self._spill, _has_arena(graph))
        if key not in self._schedules:
            solve = partial(self._solved, graph, entry, costs, budget)
            _keep(self._schedules, key, ranks.once(key, solve, to_json, partial(from_json, Plan)))
            self.solves += 1
        return self._schedules[key]

    def _solved(self, graph: Graph, entry: Entry, costs: Costs, budget: Budget) -> Plan:
        request, budget_bytes = (budget, self._timeout_s), budget.size_bytes
        plan = entry.plan(costs, request, budget_bytes)
        if plan is None:
            try:
                plan = make_plan(graph, costs, budget, Limits.after(self._timeout_s), self._spill, _has_arena(graph))
            except BudgetError as refusal:
                # The search depends on the clock, so keep the plan behind `minimum_bytes` for whoever asks for that.
                if (plan := entry.plan(costs, _LOWEST_FOUND, budget_bytes)) is None:
                    if entry.plan(costs, _LOWEST_FOUND, refusal.minimum_bytes) is None:
                        entry.save_plan(costs, _LOWEST_FOUND, cast(Plan, refusal._plan))
                    raise
            entry.save_plan(costs, request, plan)
        return plan

    def _grouped(self, solved: Planned, budget_bytes: int | None, around: Surroundings) -> Planned:
        """Groups use what the budget leaves; with no budget, what the plan leaves below its own peak."""
        graph, costs, plan = solved
        device, updates = require_device(graph.device), sum(operator.target == UPDATE for operator in graph.operators)
        if updates > 1 and (device.asynchronous or updates * _UPDATE_CALL_S > _WORTH_GROUPING * costs.total_s):
            spare_bytes = max(0, min(budget_bytes or 0, plan.eager_peak_bytes) - plan.promise_bytes)
            most_bytes = budget_bytes or int(plan.promise_bytes * (1 + address.SMALL_FRAGMENTATION))
            room_bytes = plan.peak_bytes + spare_bytes - graph.resident_bytes
            for share in (1.0, 0.9, 0.6):  # the arena's gaps may need some of the room
                limit_bytes = graph.resident_bytes + int(share * room_bytes)
                found = Planned(*group_updates(graph, costs, plan, limit_bytes, around.step_of, device.library_bytes()))
                if plan.arena_peak_bytes is not None:
                    limits = Limits.after(min(self._timeout_s, _SHORT_SOLVE_S))
                    found = found._replace(plan=address.place(*found, limits, most_bytes))
                if found.plan.promise_bytes <= most_bytes:
                    check(found.graph, found.plan, found.costs)
                    return found
        return solved

    def _profiled(self, graph: Graph, entry: Entry, around: Surroundings) -> Costs:
        if (costs := self._profiles.get(entry.key) or entry.costs()) is None:
            known = self._known.setdefault((require_device(graph.device).hardware(), switches.current()), {})
            if len(known) > MAX_MEASUREMENTS:
                known.clear()
            costs, complete = self._measure(graph, known, around)
            costs = self._after_surprises(graph, costs, known)
            if not complete:
                return costs
            entry.save_costs(costs)
        return _keep(self._profiles, entry.key, costs)

    def _measure(self, graph: Graph, known: dict[str, Measurement], around: Surroundings) -> tuple[Costs, bool]:
        """The costs, and whether they are complete."""
        device = require_device(graph.device)
        if native := device.arena():
            native.release()
        limit_bytes = max(2 * (self.budget.size_bytes or math.inf), device.memory_bytes() / 8)
        settings = ProfileSettings(
            graph.device, repeats=2, max_operator_s=math.inf, max_operator_bytes=limit_bytes, transfers=self._spill
        )
        staying = {
            at: each for at, each in around.weights.items() if not (self._spill and graph.storages[at].spillable)
        }
        # A budget that relies on spills may leave no room for an operator beside the whole state.
        with around.state_spilled() if self._spill else nullcontext():
            costs = profile(graph, settings, known, live := Live(staying))
        if live.starved:
            warnings.warn(
                f"lowtide ran out of memory while it measured {live.starved[0]}, so the plan leaves out its workspace "
                "and may exceed the budget. Free some memory, and plan again.",
                stacklevel=1,
            )
        skipped = (op for op, cost in zip(graph.operators, costs.operators, strict=True) if not cost.measured)
        return costs, not live.starved and all(operand_bytes(graph, operator) <= limit_bytes for operator in skipped)

    def _after_surprises(self, graph: Graph, costs: Costs, known: dict[str, Measurement]) -> Costs:
        """A kernel whose real layout is not the recorded one is refused once, and recorded from a real run after that.

        If only its storage is larger, or it still differs, its cost counts as estimated.
        A plan copies the results of such a kernel into place.
        """
        operators, wrong = list(costs.operators), {key for key, found in known.items() if found.real_results}
        new = []
        for at, operator in enumerate(graph.operators if wrong else ()):
            if isinstance(call := operator.call, KernelCall) and (key := cost_key(operator.target, call)) in wrong:
                operators[at] = replace(operators[at], measured=False)
                pairs = zip(call.results, known[key].real_results or (), strict=True)
                unseen = all(real[0].addressing() == view.layout.addressing() for view, real in pairs if view and real)
                if key not in self._surprises and not unseen:  # the step cannot have seen a storage's size
                    shapes.distrust(operator.target, call, switches.changed(switches.current(), call.switches))
                    new.append((key, operator.target))
        for key, _ in new:
            self._surprises.add(key)
            known.pop(key, None)
        if new:
            raise LayoutSurprise(
                f"{new[0][1]} gives its result another layout than PyTorch said it would, and the step has seen the "
                "wrong one. lowtide knows the real one now: call the step again."
            )
        return replace(costs, operators=tuple(operators))


def _keep(latest: dict[str, Kept], key: str, item: Kept) -> Kept:
    latest[key] = item
    if len(latest) > MAX_SCHEDULES:
        del latest[next(iter(latest))]
    return item


def _has_arena(graph: Graph) -> bool:
    return require_device(graph.device).arena() is not None


def _with_own_requests(common: Costs, own: Costs) -> Costs:
    """Where a kernel allocates, and which layouts and bits it was seen to give, hold for one machine only."""
    if common is own:
        return own
    pairs = zip(common.operators, own.operators, strict=True)
    operators = (replace(mine, time_s=theirs.time_s, workspace_bytes=theirs.workspace_bytes) for theirs, mine in pairs)
    return replace(common, operators=tuple(operators))


def _for_all(profiles: list[Costs], own: Costs) -> Costs:
    """Costs whose plan suits ranks on different machines: the first one's times, and the largest workspaces."""
    profiles = [each for each in profiles if each.graph_digest == own.graph_digest]
    if profiles in ([], [own]):
        return own
    operators = (
        replace(alike[0], workspace_bytes=max(cost.workspace_bytes for cost in alike))
        for alike in zip(*(each.operators for each in (*profiles, own)), strict=True)
    )
    return replace(profiles[0], operators=tuple(operators))

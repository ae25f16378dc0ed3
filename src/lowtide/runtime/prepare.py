"""From a call that no plan covers to a plan: capture, profile and solve. No state changes on the way."""

import math
import os
from collections.abc import Callable
from typing import Any, cast

from lowtide.capture import private
from lowtide.capture.recorder import Corrections
from lowtide.capture.step import Recording, State, capture
from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.errors import BudgetError, CaptureError
from lowtide.core.graph import Role
from lowtide.core.plan import Plan
from lowtide.core.simulate import eager_plan
from lowtide.device.arena import arena
from lowtide.measure.operators import Measurement, operand_bytes
from lowtide.measure.profile import Live, Settings, hardware, profile
from lowtide.runtime.state import spilled
from lowtide.runtime.store import Entry
from lowtide.solve.limits import Limits
from lowtide.solve.planner import make_plan

MAX_CORRECTIONS = 8
_LOWEST_FOUND = "lowest found"
MAX_MEASUREMENTS = 5000


class Preparer:
    def __init__(
        self, function: Callable[..., Any], state: State, budget: Budget, spill: bool, timeout_s: float
    ) -> None:
        self._function, self._state = function, state
        self._budget, self._spill, self._timeout_s = budget, spill, timeout_s
        self._corrections: dict[str, Any] = {}
        self._known: dict[object, dict[str, Measurement]] = {}
        self._eager_peak_bytes = 0

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Recording, Costs, Plan]:
        recording, entry, costs = self._profiled(args, kwargs)
        graph, budget = recording.graph, self._budget
        # A share is of the largest peak so far: half of a short last batch's peak may be less than the weights.
        self._eager_peak_bytes = max(self._eager_peak_bytes, eager_plan(graph, costs).eager_peak_bytes)
        budget_bytes = budget.resolve(self._eager_peak_bytes)
        budget = budget if budget_bytes is None else Budget(budget_bytes)
        request = budget, self._timeout_s
        plan = entry.plan(costs, request, budget_bytes)
        if plan is None:
            try:
                plan = make_plan(graph, costs, budget, Limits.after(self._timeout_s), self._spill, arena() is not None)
            except BudgetError as refusal:
                # The search depends on the clock, so keep the plan behind `minimum_bytes` for whoever asks for that.
                if (plan := entry.plan(costs, _LOWEST_FOUND, budget_bytes)) is None:
                    if entry.plan(costs, _LOWEST_FOUND, refusal.minimum_bytes) is None:
                        entry.save_plan(costs, _LOWEST_FOUND, cast(Plan, refusal._plan))
                    raise
            entry.save_plan(costs, request, plan)
        return recording, costs, plan

    def _profiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Recording, Entry, Costs]:
        """Fake kernels get a few layouts wrong. Profiling shows which, and the step is then captured again."""
        known = self._known.setdefault((hardware(), private.kernel_switches()), {})
        if len(known) > MAX_MEASUREMENTS:
            known.clear()
        name = getattr(self._function, "__name__", "")
        for _ in range(MAX_CORRECTIONS):
            recording = capture(self._function, self._state, args, kwargs, name, self._corrections)
            entry = Entry(recording.graph, self._spill, arena() is not None)
            if costs := entry.costs():
                return recording, entry, costs
            news = self._news(entry.corrections())
            if not news:
                costs, complete = self._measure(recording, known)
                news = self._news({key: found.real_results for key, found in known.items() if found.real_results})
                if not news:
                    if complete:
                        entry.save_costs(costs)
                    return recording, entry, costs
                entry.save_corrections(news)
            self._corrections.update(news)
            for key in news.keys() & known.keys():
                del known[key]
        raise CaptureError(f"the real results of {next(iter(news))[:200]} keep differing from their recorded layouts")

    def _news(self, corrections: Corrections) -> Corrections:
        return {key: real for key, real in corrections.items() if key not in self._corrections}

    def _measure(self, recording: Recording, known: dict[str, Measurement]) -> tuple[Costs, bool]:
        """The costs, and whether they are complete: a huge operator that is far over the budget is not run."""
        graph = recording.graph
        if native := arena():
            native.release()
        machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit_bytes = max(2 * (self._budget.size_bytes or math.inf), machine_bytes / 8)
        settings = Settings(repeats=2, max_operator_s=math.inf, max_operator_bytes=limit_bytes, transfers=self._spill)
        weights = {
            graph.values[found.value]: found.tensor
            for found in recording.outside
            if graph.storages[graph.values[found.value]].role is Role.PARAMETER
        }
        homes: dict[int, Any] = weights | {graph.values[value]: slot for value, slot in recording.slots.items()}
        # A budget that relies on spills may leave no room for an operator beside the whole state.
        away = {at: home for at, home in homes.items() if self._spill and graph.storages[at].spillable}
        with spilled(away):
            staying = {at: tensor for at, tensor in weights.items() if at not in away}
            costs = profile(graph, settings, known, Live(staying, recording.updates))
        skipped = (op for op, cost in zip(graph.operators, costs.operators, strict=True) if not cost.measured)
        return costs, all(operand_bytes(graph, operator) <= limit_bytes for operator in skipped)

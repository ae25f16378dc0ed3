"""From a call that no plan covers to a plan: capture, profile and solve. No state changes on the way."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from lowtide.capture import private
from lowtide.capture.recorder import Corrections
from lowtide.capture.step import Recording, State, capture
from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.errors import BudgetError, CaptureError
from lowtide.core.graph import Graph, Role
from lowtide.core.plan import Plan
from lowtide.core.simulate import eager_plan
from lowtide.device.find import require_device
from lowtide.formats.records import from_json, to_json
from lowtide.measure.operators import Measurement, operand_bytes
from lowtide.measure.profile import Live, ProfileSettings, profile
from lowtide.runtime.peers import Alone
from lowtide.runtime.state import spilled
from lowtide.runtime.store import Entry, digest, pack_corrections, unpack_corrections
from lowtide.solve.limits import Limits
from lowtide.solve.planner import make_plan

MAX_CORRECTIONS = 8
_LOWEST_FOUND = "lowest found"
MAX_MEASUREMENTS = 5000
_Profiled = tuple[Recording, Entry, Costs]


class Preparer:
    def __init__(
        self, function: Callable[..., Any], state: State, budget: Budget, spill: bool, timeout_s: float
    ) -> None:
        self._function, self._state = function, state
        self._budget, self._spill, self._timeout_s = budget, spill, timeout_s
        self._corrections: dict[str, Any] = {}
        self._known: dict[object, dict[str, Measurement]] = {}
        self._eager_peak_bytes = 0

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], peers: Alone) -> tuple[Recording, Costs, Plan]:
        """Of the ranks that need the same profile or plan, one makes it and the others take it."""
        name = getattr(self._function, "__name__", "")
        record = partial(capture, self._function, self._state, args, kwargs, name, self._corrections)
        first = record()
        entry = self._entry(first.graph)
        key = digest(entry.key, self._budget)
        work, unpack = partial(self._profiled, record, first, entry), partial(self._unpack, record, first)
        recording, entry, costs = peers.once(key, work, self._pack, unpack)
        graph, budget = recording.graph, self._budget
        beside = peers.answers_beside(graph.digest, key) if recording.collectives else []
        common = _for_all([from_json(Costs, answer["costs"]) for answer in beside], costs)
        # A share is of the largest peak so far: half of a short last batch's peak may be less than the weights.
        self._eager_peak_bytes = max(self._eager_peak_bytes, eager_plan(graph, common).eager_peak_bytes)
        budget_bytes = budget.resolve(self._eager_peak_bytes)
        budget = budget if budget_bytes is None else Budget(budget_bytes)
        workspaces = [cost.workspace_bytes for cost in common.operators]
        key = digest(graph.digest, common.total_s, workspaces, budget, self._timeout_s, self._spill, _has_arena(graph))
        plan = peers.once(key, partial(self._solved, graph, entry, common, budget), to_json, partial(from_json, Plan))
        return recording, costs, plan

    def _entry(self, graph: Graph) -> Entry:
        return Entry(graph, self._spill, _has_arena(graph))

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

    def _pack(self, profiled: _Profiled) -> dict[str, Any]:
        return {"corrections": pack_corrections(self._corrections), "costs": to_json(profiled[2])}

    def _unpack(self, record: Callable[[], Recording], recording: Recording, packed: dict[str, Any]) -> _Profiled:
        if news := self._news(unpack_corrections(packed["corrections"])):
            self._corrections.update(news)
            recording = record()
        entry, costs = self._entry(recording.graph), from_json(Costs, packed["costs"])
        if costs.graph_digest != recording.graph.digest:
            return self._profiled(record, recording, entry)
        return recording, entry, costs

    def _profiled(self, record: Callable[[], Recording], recording: Recording, entry: Entry) -> _Profiled:
        """Fake kernels get a few layouts wrong. Profiling shows which, and the step is then captured again."""
        known = self._known.setdefault(
            (require_device(recording.graph.device).hardware(), private.kernel_switches()), {}
        )
        if len(known) > MAX_MEASUREMENTS:
            known.clear()
        for _ in range(MAX_CORRECTIONS):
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
            recording = record()
            entry = self._entry(recording.graph)
        raise CaptureError(f"the real results of {next(iter(news))[:200]} keep differing from their recorded layouts")

    def _news(self, corrections: Corrections) -> Corrections:
        return {key: real for key, real in corrections.items() if key not in self._corrections}

    def _measure(self, recording: Recording, known: dict[str, Measurement]) -> tuple[Costs, bool]:
        """The costs, and whether they are complete: a huge operator that is far over the budget is not run."""
        graph = recording.graph
        device = require_device(graph.device)
        if native := device.arena():
            native.release()
        limit_bytes = max(2 * (self._budget.size_bytes or math.inf), device.memory_bytes() / 8)
        settings = ProfileSettings(
            graph.device, repeats=2, max_operator_s=math.inf, max_operator_bytes=limit_bytes, transfers=self._spill
        )
        weights = {
            graph.values[found.value]: found.tensor
            for found in recording.outside
            if graph.storages[graph.values[found.value]].role is Role.PARAMETER
        }
        homes: dict[int, Any] = weights | {graph.values[value]: slot for value, slot in recording.slots.items()}
        # A budget that relies on spills may leave no room for an operator beside the whole state.
        away = {at: home for at, home in homes.items() if self._spill and graph.storages[at].spillable}
        with spilled(away, device):
            staying = {at: tensor for at, tensor in weights.items() if at not in away}
            costs = profile(graph, settings, known, live := Live(staying, recording.updates))
        if live.starved:
            warnings.warn(
                f"lowtide ran out of memory while it measured {live.starved[0]}, so the plan leaves out its workspace "
                "and may exceed the budget. Free some memory, and plan again.",
                stacklevel=1,
            )
        skipped = (op for op, cost in zip(graph.operators, costs.operators, strict=True) if not cost.measured)
        return costs, not live.starved and all(operand_bytes(graph, operator) <= limit_bytes for operator in skipped)


def _has_arena(graph: Graph) -> bool:
    return require_device(graph.device).arena() is not None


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

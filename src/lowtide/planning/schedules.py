"""Plans that a search has made for measured costs: from memory, from another rank, from disk, or else searched for."""

from dataclasses import replace
from functools import partial

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.distributed.agreement import Agreement
from lowtide.formats.records import from_json, to_json
from lowtide.planning.plan import solved
from lowtide.planning.request import Outcome, PlanRequest, Target
from lowtide.planning.store import Entry, digest, keep_latest
from lowtide.solve.homes import HomeChoices, homed


class Schedules:
    def __init__(self) -> None:
        self.count = 0
        """How many that fit were needed, wherever they came from."""
        self.refused_count = 0
        self._known: dict[str, Plan] = {}

    def knows(self, graph: Graph, costs: Costs, target: Target, request: PlanRequest) -> bool:
        return _key(graph, costs, target, request) in self._known

    def outcome(
        self,
        graph: Graph,
        costs: Costs,
        target: Target,
        request: PlanRequest,
        entry: Entry,
        ranks: Agreement,
        homes: HomeChoices | None = None,
    ) -> Outcome:
        """What `solved` gives. A plan that the clock has stopped is not stored."""
        key, was_stopped = _key(graph, costs, target, request), False
        key = digest(key, homes.possible, sorted(homes.taken), homes.room_bytes) if homes else key

        def stored_or_solved() -> Plan:
            nonlocal was_stopped
            if plan := entry.plan(costs, key):
                return plan
            found = solved(graph, costs, target, request, homes=homes)
            if not (was_stopped := found.was_stopped):
                entry.save_plan(found.costs, key, found.plan)
            return found.plan

        plan = self._known.get(key) or ranks.once(key, stored_or_solved, to_json, partial(from_json, Plan))
        budget_bytes = request.budget_for(graph, costs).size_bytes
        outcome = Outcome(*homed(graph, costs, plan.homes), plan, budget_bytes, was_stopped=was_stopped)
        self.refused_count += not outcome.fits
        if outcome.fits and key not in self._known:
            keep_latest(self._known, key, plan)
            self.count += 1
        return outcome


def _key(graph: Graph, costs: Costs, target: Target, request: PlanRequest) -> str:
    in_bytes = replace(request, budget=request.budget_for(graph, costs), earlier_peak_bytes=0)
    return digest(graph.digest, costs.total_s, [cost.workspace_bytes for cost in costs.operators], target, in_bytes)

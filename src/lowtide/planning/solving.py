"""The plan for one graph and budget: from the store if a finished search left one, and otherwise from the solvers.

A search that was cut short depends on the machine's load. Its plan is stored only as something to fall back on.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.errors import BudgetError
from lowtide.core.plan import Plan
from lowtide.planning.store import Entry
from lowtide.solve.planner import LOWEST_TIME_RATIO

_LOWEST, _LOWEST_IN_TIME = "lowest found", "lowest in time"


def stored_or_solved(entry: Entry, costs: Costs, budget: Budget, timeout_s: float, solve: Callable[[], Plan]) -> Plan:
    """`budget` is no share. For `"min"`, no plan that is known for this graph is lower and as much in time."""
    request = budget, timeout_s, costs.python_s
    plan = entry.plan(costs, request, budget.size_bytes)
    if plan is None or plan.cut_short:
        plan = _solved(entry, costs, budget, solve, plan)
        entry.save_plan(costs, request, plan)
    lowest = _lowest_so_far(entry, costs, _LOWEST_IN_TIME, plan) if is_in_time(plan) else plan
    return replace(lowest, cut_short=plan.cut_short) if budget.lowest else plan


def is_in_time(plan: Plan) -> bool:
    """Whether `"min"` may have it."""
    return plan.time_s <= LOWEST_TIME_RATIO * plan.eager_time_s


def _solved(entry: Entry, costs: Costs, budget: Budget, solve: Callable[[], Plan], earlier: Plan | None) -> Plan:
    def rank(plan: Plan) -> tuple[int, float]:
        return max(plan.promise_bytes, budget.size_bytes or 0), plan.time_s

    try:
        plan = solve()
    except BudgetError as refusal:  # its plan is kept for whoever asks for `minimum_bytes`
        lowest = _lowest_so_far(entry, costs, _LOWEST, cast(Plan, refusal._plan))
        known = (earlier, lowest, entry.plan(costs, _LOWEST_IN_TIME, None))
        if fitting := [each for each in known if each and each.promise_bytes <= (budget.size_bytes or 0)]:
            return replace(min(fitting, key=rank), cut_short=cast(Plan, refusal._plan).cut_short)
        raise
    return min(plan, earlier, key=rank) if earlier and plan.cut_short else plan


def _lowest_so_far(entry: Entry, costs: Costs, name: str, plan: Plan) -> Plan:
    known = entry.plan(costs, name, None)
    if known is None or plan.promise_bytes < known.promise_bytes:
        entry.save_plan(costs, name, plan)
    return known if known and known.promise_bytes < plan.promise_bytes else plan

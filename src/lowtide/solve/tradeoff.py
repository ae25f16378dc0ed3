"""Trades time for memory under one set of levers: the search, then the ILPs if a solver is named.

Plans from here are not placed. Each ends with a `Solve` that says how it was found and what its bound holds for.
"""

import math
from dataclasses import replace

from lowtide.compiled import clock_s
from lowtide.core.plan import Plan, Solve
from lowtide.solve.ilp.overhead import SPACE, overhead_bound_s
from lowtide.solve.ilp.remat import solve_remat, solve_remat_at_reads
from lowtide.solve.ilp.spill import solve_spill
from lowtide.solve.limits import Limits
from lowtide.solve.remat import NEGLIGIBLE_SAVING, Search

_WORTHWHILE_TIME = 0.01
"""The share of a step's time for which a negligible saving is given up."""
_MOST_EXACT_OPERATORS = {"remat": 16, "spill": 40, "joint": 10}
_EVERY_PLAN = "every plan"
_ILP_S = 3.0
_ROUNDING = 1e-7


def fastest(search: Search, start: Plan, budget_bytes: int, limits: Limits, effort: float = 1.0) -> Plan:
    """The fastest plan found within the budget, or else the nearest to it."""
    started_s = clock_s()
    plan = start if limits.only_ilps else search.fit(start, budget_bytes, limits, effort)
    return recorded(search, plan, started_s)


def lowest(search: Search, start: Plan, limits: Limits, most_s: float = math.inf, effort: float = 1.0) -> Plan:
    """The lowest peak found in a step of at most `most_s`, and the fastest plan at about that peak."""
    started_s = clock_s()
    if limits.only_ilps:  # they need a budget
        return recorded(search, start, started_s)
    plan = search.descend(start, limits.share(0.7), most_s, effort)
    plan = search.fit(plan, plan.peak_bytes, limits.share(0.5), effort / 4)
    about_bytes = min(start.peak_bytes, int(plan.peak_bytes * (1 + 2 * NEGLIGIBLE_SAVING)))
    looser = search.fit(start if start.peak_bytes == about_bytes else plan, about_bytes, limits, effort / 4)
    if looser.time_s < plan.time_s - _WORTHWHILE_TIME * search.costs.total_s:
        plan = looser
    return recorded(search, plan, started_s)


def recorded(search: Search, plan: Plan, started_s: float) -> Plan:
    added_s = max(0.0, plan.time_s - search.costs.total_s)
    solve = Solve(search.levers.name, "search", added_s, 0.0, _EVERY_PLAN, clock_s() - started_s)
    return replace(plan, solves=(*(earlier for earlier in plan.solves if earlier.problem == "order"), solve))


def with_ilps(search: Search, plan: Plan, budget_bytes: int, limits: Limits) -> Plan:
    """The plan from `fastest` or `lowest`, improved by an exact ILP if the graph is small, and with a bound."""
    fits, total_s = plan.peak_bytes <= budget_bytes, search.costs.total_s
    if limits.solver is None or (fits and plan.time_s <= total_s):
        return plan
    started_s, solve = clock_s(), plan.solves[-1]
    limits = limits if limits.only_ilps else limits.at_most(_ILP_S)
    is_small = len(search.graph.operators) <= _MOST_EXACT_OPERATORS[search.levers.name]
    if limits.only_ilps or (is_small and not search.overlaps):
        exact = solve_spill if not search.levers.recompute else solve_remat if is_small else solve_remat_at_reads
        choice = exact(search, plan, budget_bytes, limits.share(0.7))
        if choice.plan and (not fits or choice.plan.time_s < plan.time_s - _ROUNDING * total_s):
            plan, fits = choice.plan, True
            solve = replace(solve, method=f"ilp:{limits.solver}", objective=max(0.0, plan.time_s - total_s))
        # The search may leave the ILP's space, and a bound above its plan then says nothing about it.
        if fits and choice.bound_s is not None and choice.bound_s <= solve.objective + _ROUNDING * total_s:
            solve = replace(
                solve, bound=min(choice.bound_s, solve.objective), bound_for=_within(choice.bound_for, budget_bytes)
            )
    if fits and not solve.bound:
        solve = bounded(search, plan, solve, budget_bytes, limits)
    solve = replace(solve, elapsed_s=(solve.elapsed_s or 0.0) + clock_s() - started_s)
    return replace(plan, solves=(*plan.solves[:-1], solve))


def bounded(search: Search, plan: Plan, solve: Solve, budget_bytes: int, limits: Limits) -> Solve:
    """The record of a plan that fits, with the relaxation's bound for these levers and this budget."""
    bound_s = overhead_bound_s(search, plan, budget_bytes, limits.at_most(_ILP_S)) if limits.solver else None
    if not bound_s:
        return replace(solve, problem=search.levers.name, bound=0.0, bound_for=_EVERY_PLAN)
    return replace(
        solve, problem=search.levers.name, bound=min(bound_s, solve.objective), bound_for=_within(SPACE, budget_bytes)
    )


def _within(space: str, budget_bytes: int) -> str:
    return f"{space}, within {budget_bytes:,} live bytes"

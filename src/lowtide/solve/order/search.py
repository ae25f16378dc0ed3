"""The ordering passes, cheapest first. None raises the peak, so there is a valid plan at any limit."""

import numpy as np

from lowtide.compiled import clock_s
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan, Solve
from lowtide.core.simulate import eager_peak_bytes, run_instructions
from lowtide.solve.limits import Limits
from lowtide.solve.order.anneal import anneal
from lowtide.solve.order.branch import branch_and_bound, descend
from lowtide.solve.order.effort import Effort
from lowtide.solve.order.peel import peel
from lowtide.solve.order.problem import UNLIMITED, Problem, build
from lowtide.solve.order.schedule import Schedule, peak_bytes, rearrange, schedule_of
from lowtide.solve.order.tidy import tidy

_DESCENT_WORK, _DESCENT_WORK_PER_OPERATOR = 10_000_000, 1000
_QUICK_WORK = 1_000_000
_CLOSING_WORK = 2_000_000
"""Spent on closing the gap altogether, even where it is already small enough."""
_BRANCHING_WORK = 10_000_000
_ILP_WINDOW = 14
_ILP_S = 1.5


def reorder(graph: Graph, costs: Costs, limits: Limits, quick: bool = False) -> Plan:
    """An unplaced plan that runs each operator once, and whose peak is never above that of eager's order.

    Among orders with that peak it prefers one that frees early, since recomputation starts from it.
    If `quick`, only a short first pass runs.
    """
    started_s, cuts = clock_s(), limits.cuts
    count = len(graph.operators)
    eager_bytes = eager_peak_bytes(graph, costs)
    problem = build(graph, costs)
    schedule = schedule_of(problem, np.arange(count))
    first_bytes = peak_bytes(problem, schedule)
    if limits.only_ilps:
        from lowtide.solve.ilp.moments import order_by_ilp  # which imports this package

        bound_bytes = order_by_ilp(problem, schedule, limits)
        polished = peak_bytes(problem, schedule) < first_bytes
    else:
        bound_bytes = _search(problem, schedule, limits, quick)
        is_open = bool(limits.solver) and _open(problem, schedule, bound_bytes, limits)
        polished = is_open and _polish(problem, schedule, limits.at_most(_ILP_S))
        tidy(problem, schedule, peak_bytes(problem, schedule))
    limits.spend_passes(3, count)
    found_bytes = peak_bytes(problem, schedule)
    method = f"ilp:{limits.solver}" if polished else "search" if found_bytes < first_bytes else "eager"
    instructions = run_instructions(costs, schedule.order.tolist())
    solve = Solve("order", method, found_bytes, bound_bytes, "every order", clock_s() - started_s)
    time_s = costs.total_s
    figures = eager_bytes, found_bytes, time_s, time_s, bound_bytes
    return Plan(graph.digest, instructions, *figures, solves=(solve,), cut_short=limits.cuts > cuts)


def _search(problem: Problem, schedule: Schedule, limits: Limits, quick: bool) -> int:
    """Improve the schedule in place, and return the bound."""
    tidy(problem, schedule, peak_bytes(problem, schedule))
    work = (_QUICK_WORK if quick else _DESCENT_WORK) + _DESCENT_WORK_PER_OPERATOR * len(schedule.order)
    bound_bytes = descend(problem, schedule, problem.edge_bytes, UNLIMITED, Effort(work, limits))
    if quick:
        return bound_bytes
    bound_bytes = _close(problem, schedule, bound_bytes, 0.0, _CLOSING_WORK, limits)
    if _open(problem, schedule, bound_bytes, limits):
        anneal(problem, schedule, bound_bytes, limits.share(0.7))
        bound_bytes = descend(problem, schedule, bound_bytes, UNLIMITED, Effort(_DESCENT_WORK, limits))
        bound_bytes = _close(problem, schedule, bound_bytes, limits.order_gap, _BRANCHING_WORK, limits)
    return bound_bytes


def _close(problem: Problem, schedule: Schedule, bound_bytes: int, gap: float, work: int, limits: Limits) -> int:
    for forward in (True, False):
        bound_bytes = peel(problem, schedule, bound_bytes, forward, Effort(work // 2, limits))
    return branch_and_bound(problem, schedule, bound_bytes, gap, Effort(work, limits))


def _polish(problem: Problem, schedule: Schedule, limits: Limits) -> bool:
    """Let the ILP reorder a window at the peak for as long as that lowers it. Returns whether it ever did."""
    from lowtide.solve.ilp.order import best_window  # which imports this package

    count, first_bytes = len(schedule.order), peak_bytes(problem, schedule)
    while not limits.expired:
        old_bytes = peak_bytes(problem, schedule)
        start = max(0, min(int(schedule.during_bytes.argmax()) - _ILP_WINDOW // 2, count - _ILP_WINDOW))
        old_window = schedule.order[start : start + _ILP_WINDOW].copy()
        window = best_window(problem, schedule, start, start + len(old_window), limits)
        rearrange(problem, schedule, start, old_window if window is None else window)
        if peak_bytes(problem, schedule) >= old_bytes:
            rearrange(problem, schedule, start, old_window)
            break
    return peak_bytes(problem, schedule) < first_bytes


def _open(problem: Problem, schedule: Schedule, bound_bytes: int, limits: Limits) -> bool:
    """Whether a gap remains, and work is left for it."""
    found_bytes = peak_bytes(problem, schedule)
    return found_bytes - bound_bytes > limits.order_gap * found_bytes and not limits.expired

"""A bound for operators that are each cheap once the others are out of the way, though one of them must come first.

Take any set of operators. Whichever of them runs first does so with all the others still to come, so the least of
those minimum cuts bounds every order; likewise for whichever runs last. The set starts at the first operator that
is above the bound, and its cheapest member is peeled off again and again, as in finding a graph's degeneracy.
O(operators × width) cuts.
"""

import numpy as np

from lowtide.solve.order.cut import split
from lowtide.solve.order.effort import Effort
from lowtide.solve.order.problem import Ints, Problem
from lowtide.solve.order.schedule import Schedule, peak_bytes, rearrange, schedule_of


def peel(problem: Problem, best: Schedule, bound_bytes: int, forward: bool, effort: Effort) -> int:
    """The raised bound. `forward` asks which operator comes first, and otherwise which comes last."""
    schedule, best_bytes, count = schedule_of(problem, best.order), peak_bytes(problem, best), len(best.order)
    if bound_bytes >= best_bytes:
        return bound_bytes
    high = np.flatnonzero(best.during_bytes > bound_bytes).tolist()
    for at in range(high[0], count) if forward else range(high[-1], -1, -1):
        start, stop = (0, at + 1) if forward else (at, count)
        needs = []
        effort.charge(count)
        for operator in _candidates(problem, schedule, at, forward).tolist():
            _move(problem, schedule, operator, at)
            need_bytes: int | None = int(schedule.during_bytes[at])
            if schedule.during_bytes[at] > bound_bytes:
                need_bytes = _least_bytes(problem, schedule, start, stop, at, effort)
            if need_bytes is None or effort.spent:
                return bound_bytes
            needs.append((need_bytes, operator))
            if need_bytes <= bound_bytes:
                break
        least_bytes, cheapest = min(needs)
        bound_bytes = max(bound_bytes, least_bytes)
        if bound_bytes >= best_bytes:
            break
        _move(problem, schedule, cheapest, at)
    return bound_bytes


def _candidates(problem: Problem, schedule: Schedule, at: int, forward: bool) -> Ints:
    """The operators from `at` on that could run at `at`, nearest first; or those up to `at`, going backward."""
    blocked = np.zeros(len(schedule.order), bool)
    if forward:
        blocked[problem.later[np.repeat(schedule.position >= at, np.diff(problem.later_start))]] = True
    else:
        blocked[problem.earlier[np.repeat(schedule.position <= at, np.diff(problem.earlier_start))]] = True
    members = schedule.order[at:] if forward else schedule.order[at::-1]
    return members[~blocked[members]]


def _move(problem: Problem, schedule: Schedule, operator: int, at: int) -> None:
    now = int(schedule.position[operator])
    start, stop = min(now, at), max(now, at) + 1
    rearrange(problem, schedule, start, np.roll(schedule.order[start:stop], 1 if now > at else -1))


def _least_bytes(problem: Problem, schedule: Schedule, start: int, stop: int, at: int, effort: Effort) -> int | None:
    """The window's minimum cut at this position. The schedule is left as it was."""
    window = split(problem, schedule, start, stop, at, effort)
    if window is None:
        return None
    old_window, operator = schedule.order[start:stop].copy(), schedule.order[at]
    rearrange(problem, schedule, start, window)
    least_bytes = int(schedule.during_bytes[schedule.position[operator]])
    rearrange(problem, schedule, start, old_window)
    return least_bytes

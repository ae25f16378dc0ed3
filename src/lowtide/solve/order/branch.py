"""Lowers the peak and raises the bound together: cuts at the highest operators, then branch and bound.

A cut at one operator bounds every order, and is also a move. Where cuts leave a gap, two operators each want the
other out of the way; deciding which runs first splits the orders in two, and the lowest open branch is the bound.
Given the work, the search is exact.
"""

import heapq
from dataclasses import dataclass, field

import numpy as np

from lowtide.solve.order.cut import split
from lowtide.solve.order.effort import Effort
from lowtide.solve.order.problem import Ints, Problem, constrained
from lowtide.solve.order.schedule import Schedule, peak_bytes, rearrange, schedule_of
from lowtide.solve.order.tidy import tidy

_NEAR = 48
"""Positions on each side that a local cut may move."""
_FRUITLESS_CUTS = 12
"""Cuts of the whole order in a row that may fail to help before a sweep makes only local ones."""


def descend(problem: Problem, schedule: Schedule, bound_bytes: int, enough_bytes: int, effort: Effort) -> int:
    """Cut at the operators above the bound, highest first, until none helps. Returns the raised bound.

    It gives up once the bound reaches `enough_bytes`.
    """
    count = len(schedule.order)
    improved = True
    while improved:
        improved, fruitless = False, 0
        high = np.flatnonzero(schedule.during_bytes > bound_bytes)
        for operator in schedule.order[high[np.argsort(-schedule.during_bytes[high], kind="stable")]]:
            for radius in (_NEAR, count) if count > 4 * _NEAR else (count,):
                at, whole = int(schedule.position[operator]), radius == count
                if schedule.during_bytes[at] <= bound_bytes or (whole and fruitless >= _FRUITLESS_CUTS):
                    break
                if effort.spent or bound_bytes >= enough_bytes:
                    return bound_bytes
                least_bytes, moved = _cut(problem, schedule, at, radius, effort)
                improved |= moved
                if whole:
                    fruitless = 0 if least_bytes > bound_bytes else fruitless + 1
                    bound_bytes = max(bound_bytes, least_bytes)
        if improved:
            tidy(problem, schedule, bound_bytes)
            effort.charge(8 * count)
    return bound_bytes


def _cut(problem: Problem, schedule: Schedule, at: int, radius: int, effort: Effort) -> tuple[int, bool]:
    """The least memory at this position's operator, and whether the order that gives it is better and was kept."""
    start, stop = max(0, at - radius), min(len(schedule.order), at + radius + 1)
    operator = schedule.order[at]
    window = split(problem, schedule, start, stop, at, effort)
    if window is None:
        return 0, False
    changed = np.flatnonzero(window != schedule.order[start:stop])
    if not len(changed):
        return int(schedule.during_bytes[at]), False
    window = window[changed[0] : changed[-1] + 1]
    span = slice(start + changed[0], start + changed[-1] + 1)
    old_window, old_bytes = schedule.order[span].copy(), schedule.during_bytes[span].copy()
    rearrange(problem, schedule, span.start, window)
    least_bytes = int(schedule.during_bytes[schedule.position[operator]])
    better = _lower(schedule.during_bytes[span], old_bytes)
    if not better:
        rearrange(problem, schedule, span.start, old_window)
    return least_bytes, better


def _lower(new_bytes: Ints, old_bytes: Ints) -> bool:
    """Compare the highest moments, then the next highest, and so on."""
    differences = np.sort(new_bytes) - np.sort(old_bytes)
    differences = differences[differences != 0]
    return bool(len(differences) and differences[-1] < 0)


@dataclass(order=True)
class _Branch:
    """The orders in which the first of each pair precedes the second."""

    bound_bytes: int
    peak_bytes: int
    pairs: tuple[tuple[int, int], ...]
    order: Ints = field(compare=False)


def branch_and_bound(problem: Problem, best: Schedule, bound_bytes: int, gap: float, effort: Effort) -> int:
    """Improve `best` in place until it is within `gap` of the bound or the effort is spent. Returns the bound."""
    count, best_bytes = len(best.order), peak_bytes(problem, best)
    branches = [_Branch(bound_bytes, best_bytes, (), best.order.copy())]
    while branches and branches[0].bound_bytes < best_bytes - int(gap * best_bytes) and not effort.spent:
        parent = branches[0]
        children = _children(constrained(problem, parent.pairs), parent.order, effort)
        if children is None:
            break
        heapq.heappop(branches)
        for pair, order in children:
            pairs = (*parent.pairs, pair)
            narrowed = constrained(problem, pairs)
            schedule = schedule_of(narrowed, order)
            effort.charge(20 * count)
            child_bound_bytes = descend(narrowed, schedule, parent.bound_bytes, best_bytes, effort)
            child_bytes = peak_bytes(problem, schedule)
            if child_bytes < best_bytes:
                rearrange(problem, best, 0, schedule.order)
                best_bytes = child_bytes
            if child_bound_bytes < best_bytes:
                heapq.heappush(branches, _Branch(child_bound_bytes, child_bytes, pairs, schedule.order))
    return min(best_bytes, branches[0].bound_bytes) if branches else best_bytes


def _children(problem: Problem, order: Ints, effort: Effort) -> list[tuple[tuple[int, int], Ints]] | None:
    """Both ways to order the peak's operator and the one that its cut moves to the highest moment, each with an order.

    None if the effort ran out, or if the cut moves nothing, which `descend` leaves only when it is cut short.
    """
    schedule = schedule_of(problem, order)
    at = int(schedule.during_bytes.argmax())
    operator = int(order[at])
    moved = split(problem, schedule, 0, len(order), at, effort)
    if moved is None:
        return None
    was_before = schedule.position < at
    rearrange(problem, schedule, 0, moved)
    crossed = np.flatnonzero(was_before != (schedule.position < schedule.position[operator]))
    if not len(crossed):
        return None
    rival = int(crossed[schedule.during_bytes[schedule.position[crossed]].argmax()])
    kept = (rival, operator) if was_before[rival] else (operator, rival)
    return [(kept, order), ((kept[1], kept[0]), moved)]

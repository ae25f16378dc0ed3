"""An order together with its memory, kept exact while windows of it are rearranged.

Rearranging a window changes nothing outside it, so a change costs only the window's length.
"""

from typing import NamedTuple

import numpy as np

from lowtide.compiled import kernel
from lowtide.solve.order.problem import Ints, Problem


class Schedule(NamedTuple):
    order: Ints
    position: Ints
    """Of each operator in `order`."""
    before_bytes: Ints
    """Live just before each position, and after the last."""
    during_bytes: Ints
    """Live while each position runs."""
    last_user: Ints
    """Of each storage that has users."""


def schedule_of(problem: Problem, order: Ints) -> Schedule:
    count = len(order)
    before_bytes = np.full(count + 1, problem.start_bytes, np.int64)
    position, during_bytes = np.zeros(count, np.int64), np.zeros(count, np.int64)
    schedule = Schedule(order.copy(), position, before_bytes, during_bytes, np.zeros(len(problem.maker), np.int64))
    rearrange(problem, schedule, 0, order)
    return schedule


def peak_bytes(problem: Problem, schedule: Schedule) -> int:
    return int(schedule.during_bytes.max(initial=problem.edge_bytes))


@kernel
def rearrange(problem: Problem, schedule: Schedule, start: int, window: Ints) -> None:
    """Put `window`, a permutation of the operators that are there now, at `start`. O(window + its reads)."""
    order, position, before_bytes, during_bytes, last_user = schedule
    uses_start, uses = problem.uses_start, problem.uses
    stop = start + len(window)
    for at in range(start, stop):
        order[at] = window[at - start]
        position[order[at]] = at
    for operator in window:
        for use in range(uses_start[operator], uses_start[operator + 1]):
            if position[last_user[uses[use]]] < stop:
                last_user[uses[use]] = operator
    for at in range(start, stop):
        operator = order[at]
        live_bytes = before_bytes[at] + problem.made_bytes[operator]
        during_bytes[at] = live_bytes + problem.workspace_bytes[operator]
        for use in range(uses_start[operator], uses_start[operator + 1]):
            storage = uses[use]
            if last_user[storage] == operator:
                live_bytes -= problem.size_bytes[storage]
                if storage == problem.donor[operator]:
                    during_bytes[at] -= problem.size_bytes[storage]
        before_bytes[at + 1] = live_bytes

"""Lowers memory everywhere: what frees memory runs as early as it can, and what takes memory as late.

An operator that frees at least what it makes can move earlier without raising the memory of any other, and the same
holds in reverse. Only its own moment can rise, and never above `level_bytes`. O(operators + reads) a pass.
"""

import numpy as np

from lowtide.compiled import kernel
from lowtide.solve.order.problem import UNLIMITED, Ints, Problem
from lowtide.solve.order.schedule import Schedule, rearrange

_CHOICES = 8
_RETRIES = 4
"""Operators that are waiting for room and are looked at again at each position."""


def tidy(problem: Problem, schedule: Schedule, level_bytes: int) -> None:
    count = len(schedule.order)
    user_count = np.bincount(problem.uses, minlength=len(problem.maker))
    user_sum = np.zeros_like(user_count)
    np.add.at(user_sum, problem.uses, np.repeat(np.arange(count), np.diff(problem.uses_start)))

    def hasten() -> Ints:
        waits = np.diff(problem.earlier_start)
        return _hasten(problem, schedule, level_bytes, waits, user_count.copy(), user_sum.copy())

    def delay() -> Ints:
        return _delay(problem, schedule, level_bytes, np.diff(problem.later_start), np.zeros_like(user_count))

    # Hasten first: otherwise a gradient would be delayed to join its update, and keep its inputs alive until then.
    for rearranged in (hasten, delay, hasten):
        rearrange(problem, schedule, 0, rearranged())


@kernel
def _effect(problem: Problem, operator: int, user_count: Ints) -> tuple[int, int]:
    """What running it now adds to the live bytes: while it runs, and after."""
    after_bytes = problem.made_bytes[operator]
    during_bytes = after_bytes + problem.workspace_bytes[operator]
    for use in range(problem.uses_start[operator], problem.uses_start[operator + 1]):
        storage = problem.uses[use]
        if user_count[storage] == 1:
            after_bytes -= problem.size_bytes[storage]
            if storage == problem.donor[operator]:
                during_bytes -= problem.size_bytes[storage]
    return during_bytes, after_bytes


@kernel
def _take_best(problem: Problem, stack: Ints, waits: Ints, user_count: Ints) -> int:
    """Pop the operator that frees most among the top few, or else one that cannot run and is to be dropped."""
    count = len(stack)
    best, best_bytes = count - 1, UNLIMITED
    for index in range(count - 1, max(0, count - _CHOICES) - 1, -1):
        if waits[stack[index]]:
            best = index
            break
        after_bytes = _effect(problem, stack[index], user_count)[1]
        if after_bytes < best_bytes:
            best, best_bytes = index, after_bytes
    operator, stack[best] = stack[best], stack[count - 1]
    return operator


@kernel
def _hasten(
    problem: Problem, schedule: Schedule, level_bytes: int, waits: Ints, user_count: Ints, user_sum: Ints
) -> Ints:
    """List scheduling in the present order, where an operator that does not add memory jumps the queue.

    `waits` counts an operator's predecessors that have not run, and is -1 once it has. `user_sum` adds up the users
    that a storage has left, so it names the last one.
    """
    count = len(schedule.order)
    result = np.empty(count, np.int64)
    fresh, crowded = np.empty(count + len(user_count), np.int64), np.empty(count + len(user_count), np.int64)
    fresh_count = crowded_count = retries = done = cursor = 0
    live_bytes = problem.start_bytes
    while done < count:
        forced = False
        if fresh_count:
            operator = _take_best(problem, fresh[:fresh_count], waits, user_count)
            fresh_count -= 1
        elif retries and crowded_count:
            retries, crowded_count = retries - 1, crowded_count - 1
            operator = crowded[crowded_count]
        else:
            operator, forced = schedule.order[cursor], True
            cursor, retries = cursor + 1, _RETRIES
        if waits[operator]:
            continue
        during_bytes, after_bytes = _effect(problem, operator, user_count)
        if not forced and after_bytes > 0:
            continue
        if not forced and live_bytes + during_bytes > max(
            level_bytes, schedule.during_bytes[schedule.position[operator]]
        ):
            crowded[crowded_count] = operator
            crowded_count += 1
            continue
        result[done], waits[operator] = operator, -1
        done, live_bytes = done + 1, live_bytes + after_bytes
        for use in range(problem.uses_start[operator], problem.uses_start[operator + 1]):
            storage = problem.uses[use]
            user_count[storage] -= 1
            user_sum[storage] -= operator
            if user_count[storage] == 1:
                fresh[fresh_count] = user_sum[storage]
                fresh_count += 1
        for edge in range(problem.later_start[operator + 1] - 1, problem.later_start[operator] - 1, -1):
            waits[problem.later[edge]] -= 1
            if not waits[problem.later[edge]]:
                fresh[fresh_count] = problem.later[edge]
                fresh_count += 1
    return result


@kernel
def _delay(problem: Problem, schedule: Schedule, level_bytes: int, waits: Ints, user_count: Ints) -> Ints:
    """The mirror image, from the end: an operator that adds memory runs just before the first that needs it.

    `waits` counts an operator's successors that are not placed, and `user_count` a storage's users that are.
    """
    count = len(schedule.order)
    result, fresh = np.empty(count, np.int64), np.empty(count, np.int64)
    fresh_count, left, cursor = 0, count, count
    live_bytes = schedule.before_bytes[count]
    while left:
        forced = not fresh_count
        if forced:
            cursor -= 1
            operator = schedule.order[cursor]
        else:
            fresh_count -= 1
            operator = fresh[fresh_count]
        if waits[operator]:
            continue
        for use in range(problem.uses_start[operator], problem.uses_start[operator + 1]):
            user_count[problem.uses[use]] += 1
        during_bytes, after_bytes = _effect(problem, operator, user_count)
        room_bytes = max(level_bytes, schedule.during_bytes[schedule.position[operator]])
        if not forced and (after_bytes <= 0 or live_bytes - after_bytes + during_bytes > room_bytes):
            for use in range(problem.uses_start[operator], problem.uses_start[operator + 1]):
                user_count[problem.uses[use]] -= 1
            continue
        left, live_bytes = left - 1, live_bytes - after_bytes
        result[left], waits[operator] = operator, -1
        for edge in range(problem.earlier_start[operator], problem.earlier_start[operator + 1]):
            waits[problem.earlier[edge]] -= 1
            if not waits[problem.earlier[edge]]:
                fresh[fresh_count] = problem.earlier[edge]
                fresh_count += 1
    return result

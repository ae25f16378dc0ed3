"""Simulated annealing over orders (Kirkpatrick et al., 1983), for wide graphs on which cuts leave a gap.

A move carries one operator across a window, with all in the window that must stay on its far side, so every order
visited is valid. The energy is a soft maximum: the sum of a high power of each moment's memory. O(window) a move.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lowtide.compiled import kernel
from lowtide.solve.limits import Limits
from lowtide.solve.order.problem import Ints, Problem
from lowtide.solve.order.schedule import Schedule, peak_bytes, rearrange, schedule_of

_TEMPERATURES = np.geomspace(0.3, 0.002, 12)
_BATCH_MOVES = 4096
"""Moves between two looks at the limits."""
_BATCH_WORK, _POSITION_WORK = 500_000, 25
_WIDEST = 512
_PATIENCE = 2
"""Coolings in a row that may gain nothing."""
_MOST_COOLINGS = 12


def anneal(problem: Problem, best: Schedule, bound_bytes: int, limits: Limits) -> None:
    """Improve `best` in place, until it is within the gap of the bound or stops improving."""
    count, rng = len(best.order), np.random.default_rng(limits.seed)
    batches = min(12, 1 + count // 150)
    idle = 0
    for _ in range(_MOST_COOLINGS):
        first_bytes = best_bytes = peak_bytes(problem, best)
        current = schedule_of(problem, best.order)
        for temperature in np.repeat(_TEMPERATURES, batches):
            if best_bytes - bound_bytes <= limits.order_gap * best_bytes or limits.expired:
                return
            span_bytes = min(best_bytes, 2 * (best_bytes - bound_bytes)) / (1 + idle)
            floor_bytes = best_bytes - span_bytes
            starts, stops = _windows(current, floor_bytes, rng)
            allowances = temperature * rng.exponential(size=_BATCH_MOVES)
            _walk(problem, current, starts, stops, allowances, floor_bytes, span_bytes, np.zeros(count, np.int64))
            limits.spend(_BATCH_WORK + _POSITION_WORK * (count + (stops - starts).sum()))
            if peak_bytes(problem, current) < best_bytes:
                rearrange(problem, best, 0, current.order)
                best_bytes = peak_bytes(problem, best)
        idle = idle + 1 if first_bytes - best_bytes <= first_bytes // 2000 else 0
        if idle == _PATIENCE:
            return


def _windows(schedule: Schedule, floor_bytes: float, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Windows of every scale, mostly around the moments that are highest."""
    count = len(schedule.order)
    excess = np.maximum(schedule.during_bytes - floor_bytes, 0.0) ** 2 + 1.0
    centres = rng.choice(count, _BATCH_MOVES, p=0.8 * excess / excess.sum() + 0.2 / count)
    widths = np.exp(rng.uniform(math.log(2), math.log(min(count, _WIDEST) + 1), _BATCH_MOVES)).astype(np.int64)
    starts = np.clip(centres - rng.integers(widths), 0, count - widths)
    return starts, starts + widths


@kernel
def _energy(during_bytes: Ints, floor_bytes: float, span_bytes: float) -> float:
    total = 0.0
    for live_bytes in during_bytes:
        if live_bytes > floor_bytes:
            total += ((live_bytes - floor_bytes) / span_bytes) ** 8
    return total


@kernel
def _walk(
    problem: Problem,
    schedule: Schedule,
    starts: Ints,
    stops: Ints,
    allowances: NDArray[np.float64],
    floor_bytes: float,
    span_bytes: float,
    dragged_in: Ints,
) -> None:
    """Odd moves delay the first operator with its descendants; even ones hasten the last with its ancestors."""
    order = schedule.order
    old, new, dragged = np.empty(_WIDEST, np.int64), np.empty(_WIDEST, np.int64), np.empty(_WIDEST, np.int64)
    for move in range(1, len(starts) + 1):
        start, stop = starts[move - 1], stops[move - 1]
        width, delays = stop - start, move % 2 == 1
        edges_start, edges = (
            (problem.later_start, problem.later) if delays else (problem.earlier_start, problem.earlier)
        )
        stayed = dragged_count = 0
        for step in range(width):
            index = step if delays else width - 1 - step
            operator = old[index] = order[start + index]
            if step == 0 or dragged_in[operator] == move:
                dragged[dragged_count] = operator
                dragged_count += 1
                for edge in range(edges_start[operator], edges_start[operator + 1]):
                    dragged_in[edges[edge]] = move
            else:
                new[stayed if delays else width - 1 - stayed] = operator
                stayed += 1
        if not stayed:
            continue
        for step in range(dragged_count):
            new[stayed + step if delays else dragged_count - 1 - step] = dragged[step]
        allowed = _energy(schedule.during_bytes[start:stop], floor_bytes, span_bytes) + allowances[move - 1]
        rearrange(problem, schedule, start, new[:width])
        if _energy(schedule.during_bytes[start:stop], floor_bytes, span_bytes) > allowed:
            rearrange(problem, schedule, start, old[:width])

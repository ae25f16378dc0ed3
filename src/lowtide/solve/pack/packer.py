"""Chooses among the packing methods, and keeps the lowest layout."""

from dataclasses import dataclass

import numpy as np

from lowtide.solve.limits import Limits
from lowtide.solve.pack.first_fit import first_fit
from lowtide.solve.pack.problem import Ints, Problem


@dataclass(frozen=True, eq=False)
class Layout:
    offsets: Ints
    height: int
    bound: int
    """No layout is lower."""
    method: str


def pack(problem: Problem, limits: Limits, enough: int = 0, capacity: int | None = None) -> Layout:
    """The lowest layout found, stopping at a height of `enough` or `capacity`."""
    width = problem.end - problem.first
    best = None
    for keys in ((-width, -problem.size), (-problem.size, -width), (-width * problem.size.astype(float),)):
        offsets = first_fit(problem, np.lexsort(keys))
        if best is None or problem.height(offsets) < best.height:
            best = Layout(offsets, problem.height(offsets), problem.bound, "greedy")
        if best.height <= max(enough, capacity or 0, problem.bound) or limits.expired:
            break
    assert best is not None
    return best

"""Packing as an integer program, after MODeL (Steiner et al., ICML 2023): of two buffers alive together, one is lower.

Only the order of the solver's offsets is kept. First fit turns it into exact offsets, so rounding cannot cause an
overlap. The model has a binary variable for each such pair, and is practical up to about fifteen buffers.
"""

import math
from typing import Any

import numpy as np

from lowtide.solve.ilp.backend import size_unit, solve, to_units
from lowtide.solve.limits import Limits
from lowtide.solve.pack import FREE, Packing, Problem
from lowtide.solve.pack.first_fit import first_fit

WINDOW = 12


def pack_by_ilp(problem: Problem, limits: Limits, enough: int) -> Packing:
    """As in MODeL, buffers are first stacked by the length of their lives. The ILP then places the highest again."""
    offsets = first_fit(problem, np.argsort(problem.first - problem.end, kind="stable"))
    layout = Packing(offsets, problem.height(offsets) if len(problem) else problem.bound, problem.bound, "greedy")
    window = WINDOW
    while layout.height > max(enough, layout.bound) and window < 2 * len(problem) + WINDOW and not limits.expired:
        height, layout = layout.height, improve(problem, layout, limits.share(0.25), window)
        window *= 1 + (layout.height == height)
    return layout


def improve(problem: Problem, layout: Packing, limits: Limits, window: int = WINDOW) -> Packing:
    """The layout with its `window` highest buffers placed again, if that is lower.

    With all the buffers in the window and no size rounded, the result is optimal and its bound says so.
    """
    if layout.height <= layout.bound or (problem.alignment > 1).any() or (problem.fixed != FREE).any():
        return layout
    tops = layout.offsets + problem.size
    by_top = np.argsort(tops, kind="stable")
    below, members = by_top[:-window], by_top[-window:]
    tops[members] = 0
    part = problem.part(members, np.maximum(problem.floor, problem.skyline(tops)))
    base = int(part.lowest.min())
    unit = size_unit([*part.size, *(part.lowest - base)], layout.height - base)
    outcome = solve(lambda: _model(part, base, unit, layout.height), limits, limits.address_gap)

    bound = layout.bound
    exact = not (part.size % unit).any() and not ((part.lowest - base) % unit).any()
    if exact and not len(below) and outcome.bound is not None:
        bound = min(layout.height, max(bound, base + unit * math.ceil(outcome.bound - 0.01)))
    if outcome.solved:
        order = members[np.argsort([outcome.values["offset"][at] for at in range(len(part))], kind="stable")]
        offsets = first_fit(problem, np.concatenate([below, order]))
        if problem.height(offsets) < layout.height:
            return Packing(offsets, problem.height(offsets), bound, f"ilp:{limits.solver}")
    return Packing(layout.offsets, layout.height, bound, layout.method)


def _model(problem: Problem, base: int, unit: int, known_height: int) -> Any:
    """Offsets are in units above `base`."""
    import pyomo.environ as pyo

    size = [to_units(amount, unit) for amount in problem.size]
    lowest = [to_units(offset - base, unit) for offset in problem.lowest]
    ceiling = to_units(known_height - base, unit) + len(problem)  # each buffer may have been rounded up
    together = (problem.first[:, None] < problem.end) & (problem.first < problem.end[:, None])

    model = pyo.ConcreteModel()
    model.buffers = pyo.RangeSet(0, len(problem) - 1)
    model.pairs = pyo.Set(dimen=2, initialize=[tuple(pair) for pair in np.argwhere(np.triu(together, 1)).tolist()])
    model.offset = pyo.Var(model.buffers, bounds=lambda _, i: (lowest[i], ceiling - size[i]))
    model.under = pyo.Var(model.pairs, domain=pyo.Binary)
    model.height = pyo.Var(domain=pyo.Integers, bounds=(max(0, problem.bound - base) // unit, ceiling))

    @model.Constraint(model.pairs)
    def first_is_under(m: Any, i: int, j: int) -> Any:
        return m.offset[i] + size[i] <= m.offset[j] + ceiling * (1 - m.under[i, j])

    @model.Constraint(model.pairs)
    def second_is_under(m: Any, i: int, j: int) -> Any:
        return m.offset[j] + size[j] <= m.offset[i] + ceiling * m.under[i, j]

    @model.Constraint(model.buffers)
    def within_height(m: Any, i: int) -> Any:
        return m.offset[i] + size[i] <= m.height

    model.lowest_height = pyo.Objective(expr=model.height)
    return model

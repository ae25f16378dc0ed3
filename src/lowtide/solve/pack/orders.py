"""Orders in which to give the buffers to first fit.

Largest first is the usual choice, but it leaves the small, long-lived buffers to perch on top of every spike. So most
orders here begin with a spine: the buffers that live through all the sections of high load, stacked longest first.
A spine leaves no gap where gaps matter.
"""

from collections.abc import Iterator

import numpy as np

from lowtide.solve.pack.problem import Ints, Problem


def usual_orders(problem: Problem) -> Iterator[Ints]:
    """The few orders that settle most problems, the most often best first."""
    yield _order(problem, 0.95, 0, problem.first)
    yield _order(problem, None, 0, problem.first)
    yield _order(problem, 1, 0, problem.first)
    yield np.lexsort((-problem.size, problem.first - problem.end))
    yield _order(problem, 0.99, 0, -problem.end)
    yield _order(problem, None, 0, problem.first - problem.end)
    yield _order(problem, None, 1, problem.first)
    yield _order(problem, 0.8, 0.3, problem.first)


def random_order(problem: Problem, rng: np.random.Generator) -> Ints:
    """Another of the same family."""
    high = 1 - 10 ** rng.uniform(-3, -0.3)
    ties = (problem.first, -problem.end, problem.first - problem.end)[rng.integers(3)]
    sizes, kinds = np.unique(problem.size, return_inverse=True)
    blur = rng.choice((0, 0.3, 1)) * rng.normal(size=len(sizes))[kinds]
    return _order(problem, high, rng.choice((0, 0, rng.random())), ties, blur)


def promoted(problem: Problem, order: Ints, offsets: Ints, rng: np.random.Generator) -> Ints:
    """The order with the buffers that stick out moved forward: squeaky wheel (Joslin and Clements, JAIR 1999)."""
    tops = (offsets + problem.size)[order]
    sticking_out = tops >= tops.max() - rng.random() * (tops.max() - problem.bound)
    turns = np.arange(len(order), dtype=float)
    turns[sticking_out] *= rng.random(sticking_out.sum() if rng.random() < 0.5 else 1) ** 2
    return order[np.argsort(turns, kind="stable")]


def flipped(problem: Problem, offsets: Ints) -> Ints:
    """From the top of a layout down. With no floor, alignment or fixed buffer, this is never higher."""
    return np.argsort(-(offsets + problem.size), kind="stable")


def _order(problem: Problem, high: float | None, width_power: float, ties: Ints, blur: np.ndarray | int = 0) -> Ints:
    """The spine of the sections with this share of the peak load, then the rest by size times a power of width."""
    width = problem.end - problem.first
    spine = np.zeros(len(problem), bool)
    if high is not None:
        loaded = np.flatnonzero(problem.load >= int(high * problem.load.max()) - (problem.load.max() >> 50))
        spine = (problem.first <= loaded[0]) & (problem.end > loaded[-1])
    bulk = np.log(problem.size) + width_power * np.log(width) + blur
    return np.lexsort((ties, -bulk, -width * spine))

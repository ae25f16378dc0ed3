"""Runs the packing methods in turn, and keeps the lowest layout and the highest bound.

First fit settles most problems in a few orders. After that, rounds of growing length alternate between more orders
and the exact search. Effort is counted in work and not in seconds, so a run that ends before its deadline repeats.
"""

import math
from dataclasses import dataclass

import numpy as np

from lowtide.solve.limits import Limits
from lowtide.solve.pack.first_fit import first_fit
from lowtide.solve.pack.orders import flipped, promoted, random_order, usual_orders
from lowtide.solve.pack.problem import FREE, Ints, Problem
from lowtide.solve.pack.search import Search

PATIENCE = 2_000_000_000
"""The work, very roughly in nanoseconds, to spend with no progress on a gap of `WIDE_GAP` or more."""
WIDE_GAP = 0.01
FIRST_ROUND_WORK = 4_000_000
MAX_SEARCHED = 3000
"""The search takes the largest buffers of a problem with more than this many."""


@dataclass(frozen=True, eq=False)
class Layout:
    offsets: Ints
    height: int
    bound: int
    """No layout is lower."""
    method: str
    """`greedy`, `search` or `ilp:SOLVER`."""


def pack(problem: Problem, limits: Limits, enough: int = 0, patience: int = PATIENCE) -> Layout:
    """The lowest layout found. It stops at a height of `enough`, at its bound, or once it stops improving."""
    packer = _Packer(problem, limits, enough)
    work, stalled = FIRST_ROUND_WORK, 0
    while not packer.done and stalled < patience * min(1, packer.gap / WIDE_GAP + 0.1):
        gap, spent = packer.gap, packer.spent
        packer.reorder(work)
        packer.search(packer.goal, work)
        for share in (0.25, 0.6):
            packer.search(packer.goal + int(share * (packer.height - packer.goal)), work)
        stalled = 0 if packer.gap < 0.95 * gap else stalled + packer.spent - spent
        work = min(work * 3 // 2, patience // 8)
    return packer.layout


def fit(problem: Problem, limits: Limits, capacity: int) -> Layout:
    """A layout within the capacity; or the lowest found, once the bound is above it or at the deadline."""
    packer = _Packer(problem, limits, capacity)
    work = FIRST_ROUND_WORK
    while not packer.done and packer.bound <= capacity:
        packer.search(capacity, 4 * work)
        packer.reorder(work if len(problem) < MAX_SEARCHED else 4 * work)
        work = work * 3 // 2
    return packer.layout


class _Packer:
    def __init__(self, problem: Problem, limits: Limits, enough: int) -> None:
        self.problem, self.limits, self.enough = problem, limits, enough
        self.rng = np.random.default_rng(limits.seed)
        self.searches: dict[int, tuple[Ints, Search]] = {}
        self.spent, self.bound, self.method = 0, problem.bound, "greedy"
        self.order = self.offsets = np.zeros(0, np.int64)
        self.height = 1 << 63 if len(problem) else problem.bound
        for order in usual_orders(problem) if len(problem) else ():
            self.offer(order, "greedy")
            if self.done:
                break

    @property
    def goal(self) -> int:
        return max(self.enough, self.bound)

    @property
    def gap(self) -> float:
        return 1 - self.bound / self.height

    @property
    def done(self) -> bool:
        return self.height <= self.goal or self.limits.expired

    @property
    def layout(self) -> Layout:
        return Layout(self.offsets, self.height, self.bound, self.method)

    def offer(self, order: Ints, method: str) -> None:
        """Lay out this order, and keep it unless it is higher. Keeping ties lets the squeaky wheel move on."""
        offsets = first_fit(self.problem, order)
        height = self.problem.height(offsets)
        self.spent += 100_000 + int(130 * len(order) * math.log2(len(order)))
        if height < self.height:
            self.method = method
        if height <= self.height:
            self.order, self.offsets, self.height = order, offsets, height

    def reorder(self, work: int) -> None:
        until = self.spent + work
        while self.spent < until and not self.done:
            draw = self.rng.random()
            if draw < 0.4:
                self.offer(random_order(self.problem, self.rng), "greedy")
            elif draw < 0.5:
                self.offer(flipped(self.problem, self.offsets), self.method)
            else:
                self.offer(promoted(self.problem, self.order, self.offsets, self.rng), self.method)

    def search(self, capacity: int, work: int) -> None:
        """Search for a layout of the buffers that matter at this capacity, and first-fit the small ones into it."""
        problem = self.problem
        capacity -= capacity % problem.grain
        if self.done or not self.bound <= capacity < self.height:
            return
        least_size = self._least_size(capacity)
        if least_size not in self.searches:
            members = np.flatnonzero((problem.size >= least_size) | (problem.fixed != FREE))
            if not 0 < len(members) <= MAX_SEARCHED:
                return
            self.searches = {least_size: (members, Search(problem.part(members), self.rng))}
        members, search = self.searches[least_size]
        if work < len(members) * search.node_work:  # not enough for one descent
            return
        attempt = search.attempt(capacity, work, self.limits)
        self.spent += attempt.work
        if attempt.impossible:
            self.bound = capacity + problem.grain
        elif attempt.offsets is not None:
            rest = np.setdiff1d(np.arange(len(problem)), members)
            rest = rest[np.lexsort((-problem.size[rest], problem.first[rest] - problem.end[rest]))]
            self.offer(np.concatenate([members[np.argsort(attempt.offsets, kind="stable")], rest]), "search")

    def _least_size(self, capacity: int) -> int:
        """The size below which buffers are left out of the search: together they are small beside the room to spare."""
        problem = self.problem
        spare = self.rng.choice((0, 0.3, 1)) * (capacity - problem.bound) + self.rng.choice((0, 0.1)) * (
            self.height - capacity
        )
        sizes = np.sort(problem.size)
        size = int(sizes[-MAX_SEARCHED - 1]) + 1 if len(sizes) > MAX_SEARCHED else int(sizes[0])
        while size <= sizes[-1] // 4 and problem.total(problem.size * (problem.size < 4 * size)).max() <= spare:
            size *= 4
        return int(sizes[min(int(np.searchsorted(sizes, size)), len(sizes) - 1)])

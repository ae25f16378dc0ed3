"""Runs the packing methods in turn, and keeps the lowest layout and the highest bound.

First fit settles most problems in a few orders. After that, rounds of growing length alternate between more orders
and the exact search.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lowtide.solve.limits import Limits
from lowtide.solve.pack.first_fit import first_fit
from lowtide.solve.pack.orders import flipped, promoted, random_order, usual_orders
from lowtide.solve.pack.problem import FREE, Ints, Problem
from lowtide.solve.pack.search import Search

PATIENCE = 2_000_000_000
"""The work to spend with no progress on a gap of `WIDE_GAP` or more."""
WIDE_GAP = 0.01
FIRST_ROUND_WORK = 4_000_000
SET_UP_WORK = 500_000
MAX_SEARCHED = 3000
"""If more buffers than this matter, the search takes the largest."""
SLACK_SHARES = 0.3, 0.6, 1.2, 2.0
"""A buffer matters if it is larger than such a share of the least slack in its life."""


@dataclass(frozen=True, eq=False)
class Packing:
    offsets: Ints
    height: int
    bound: int
    """No layout is lower."""
    method: str
    """`greedy`, `search` or `ilp:SOLVER`."""


def pack(problem: Problem, limits: Limits, enough: int = 0, patience: int = PATIENCE) -> Packing:
    """The lowest layout found. It stops at a height of `enough`, at its bound, or once it stops improving."""
    packer = _Packer(problem, limits, enough)
    work, stalled = max(FIRST_ROUND_WORK, 2 * packer.pass_work), 0
    patience = max(patience, 15 * work)
    while not packer.done and stalled < patience * min(1, packer.gap / WIDE_GAP + 0.1):
        gap, spent = packer.gap, packer.spent
        packer.reorder(work)
        for share in (0, 0.15, 0.5):
            capacity = packer.goal + int(share * (packer.height - packer.goal))
            below, above = capacity - packer.bound, packer.height - capacity
            spare = packer.rng.choice((0.5, 1, 2)) * below + packer.rng.choice((0, 0.1, 0.3, 0.6)) * above
            packer.search(capacity, int(spare), work)
        stalled = 0 if packer.gap < 0.95 * gap else stalled + packer.spent - spent
        work = min(work * 3 // 2, patience // 8)
    return packer.layout


def fit(problem: Problem, limits: Limits, capacity: int) -> Packing:
    """A layout within the capacity; or the lowest found, once the bound is above it or the limits expire."""
    packer = _Packer(problem, limits, capacity)
    work = max(FIRST_ROUND_WORK, packer.pass_work)
    while not packer.done and packer.bound <= capacity:
        packer.search(capacity, 0, 6 * work)
        spare = int(packer.rng.choice((0.2, 0.5)) * (capacity - packer.bound))
        packer.search(capacity - spare, spare, 2 * work)
        packer.reorder(work)
        work = work * 3 // 2
    return packer.layout


def layout_work(buffer_count: int) -> int:
    """Of one pass of first fit."""
    return 100_000 + int(130 * buffer_count * math.log2(buffer_count + 1))


class _Packer:
    def __init__(self, problem: Problem, limits: Limits, enough: int) -> None:
        self.problem, self.limits, self.enough = problem, limits, enough
        self.rng = np.random.default_rng(limits.seed)
        self.pass_work = layout_work(len(problem))
        self.awkward = problem.fixed != FREE
        self.spent, self.bound, self.method = 0, problem.bound, "greedy"
        self.order = self.offsets = np.zeros(0, np.int64)
        self.height = 1 << 63 if len(problem) else problem.bound
        for order in usual_orders(problem) if len(problem) else ():
            self.offer(order, "greedy")
            if self.done:
                break

    @cached_property
    def peak_loads(self) -> Ints:
        """For each buffer, the highest load in its life."""
        return self.problem.highest(self.problem.load)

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
    def layout(self) -> Packing:
        return Packing(self.offsets, self.height, self.bound, self.method)

    def _spend(self, work: int) -> None:
        self.spent += work
        self.limits.spend(work)

    def offer(self, order: Ints, method: str) -> Ints:
        """Lay out this order, and keep it unless it is higher. Keeping ties lets the squeaky wheel move on."""
        offsets = first_fit(self.problem, order)
        height = self.problem.height(offsets)
        self._spend(self.pass_work)
        if height < self.height:
            self.method = method
        if height <= self.height:
            self.order, self.offsets, self.height = order, offsets, height
        return offsets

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

    def search(self, capacity: int, spare: int, work: int) -> None:
        """Search for a layout of the buffers that matter within `capacity`, and first-fit the others into it.

        Left out are the small buffers, which add up to at most `spare`, and those with ample slack throughout their
        lives. One of the latter that then sticks out is searched from now on. A refutation holds for the whole.
        """
        problem, until = self.problem, self.spent + work
        capacity -= capacity % problem.grain
        if self.done or not self.bound <= capacity < self.height:
            return
        small = self._small(spare)
        cramped = problem.size > self.rng.choice(SLACK_SHARES) * (capacity - self.peak_loads)
        while self.spent < until and self.height > capacity + spare // 4 and not self.done:
            chosen = ~small & (cramped | self.awkward)
            if not 0 < 2 * chosen.sum() <= (~small).sum() and len(problem) <= MAX_SEARCHED:  # leaving out cannot pay
                chosen = ~small
            members = np.flatnonzero(chosen)
            members = members[np.argsort(-problem.size[members], kind="stable")[:MAX_SEARCHED]]
            if not len(members):
                return
            attempt = Search(problem.part(members), self.rng).attempt(capacity, until - self.spent, self.limits)
            self.spent += attempt.work
            self._spend(SET_UP_WORK)
            if attempt.impossible:
                self.bound = capacity + problem.grain
            if attempt.offsets is None:
                return
            rest = np.setdiff1d(np.arange(len(problem)), members)
            rest = rest[np.lexsort((-problem.size[rest], ((problem.first - problem.end) * small)[rest]))]
            offsets = self.offer(np.concatenate([members[np.argsort(attempt.offsets, kind="stable")], rest]), "search")
            sticking_out = ~small & ~chosen & (offsets + problem.size > capacity)
            if not sticking_out.any():
                return
            self.awkward |= sticking_out

    def _small(self, spare: int) -> NDArray[np.bool_]:
        """The free buffers below the highest power of two such that their load is at most `spare`."""
        problem = self.problem
        sizes = problem.size * (problem.fixed == FREE)
        powers = range(1, int(problem.size.max()).bit_length())
        power = bisect_right(powers, spare, key=lambda power: int(problem.total(sizes * (sizes < 1 << power)).max()))
        return (problem.fixed == FREE) & (sizes < 1 << power)

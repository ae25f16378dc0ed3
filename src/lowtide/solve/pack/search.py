"""The exact search for a layout within a capacity: the kernels of `branch`, restarted under changing rules.

A depth-first run that errs early may never recover, so runs are cut off on Luby's schedule (Luby, Sinclair and
Zuckerman, 1993). Its limits grow without end, so the search is complete. Failure counts carry over between runs.
"""

from dataclasses import dataclass

import numpy as np

from lowtide.solve.limits import Limits
from lowtide.solve.pack import branch
from lowtide.solve.pack.problem import FREE, Ints, Problem

RULES = branch.FEWEST_CHOICES, branch.LOWEST, branch.LEAST_SLACK
SIZE_WEIGHTS = 0.001, 0.3, 1.0, 3.0
"""How much a buffer's size counts toward its priority, against the length of its life."""
NODES_PER_BUFFER = 3
"""The shortest run."""
SLICE_WORK = 20_000_000
"""Between two looks at the limits."""
MAX_TRAIL = 1 << 23


@dataclass(frozen=True, eq=False)
class Verdict:
    offsets: Ints | None
    impossible: bool
    """It is proven that no layout fits."""
    work: int
    """Nodes times their cost."""


class Search:
    """Searches one problem, at any number of capacities."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.rng, self.by_first = rng, np.argsort(problem.first, kind="stable")
        count, sections = len(problem), len(problem.floor)
        columns = problem.first, problem.end, problem.size, problem.alignment, problem.lowest
        first, end, size, alignment, lowest = (column[self.by_first] for column in columns)
        fixed = problem.fixed[self.by_first] != FREE
        swappable = ~fixed & (problem.grain % alignment == 0)
        _, kin = np.unique(np.where(swappable, first * sections + end, -1 - np.arange(count)), return_inverse=True)
        begins = np.searchsorted(first, np.arange(sections + 1))
        self.buffers = branch.Buffers(first, end, size, alignment, fixed, kin, begins)

        crossing = begins - np.searchsorted(np.sort(end), np.arange(sections + 1), side="right")
        earliest = np.append(lowest, branch.NEVER)  # the extra entry is every section's first witness
        parts = problem.floor, problem.load - problem.floor, np.full(sections, -1), crossing, lowest, earliest
        self.initial = np.concatenate(parts)
        starts, cells = np.cumsum([0, *map(len, parts[:-1])]), self.initial.copy()
        level, left, top, crossing, ground, earliest = np.split(cells, starts[1:])
        self.state = branch.PartialPacking(cells, level, left, top, crossing, ground, earliest, starts)

        self.trail = np.empty((min(MAX_TRAIL, 64 * (count + sections) ** 2), 2), np.int64)
        self.stack = np.empty((len(self.trail) // 16, 6), np.int64)
        self.failures = np.ones(sections)
        self.node_work = 400 + 2 * (count + sections)

    def attempt(self, capacity: int, work: int, limits: Limits) -> Verdict:
        """Search until there is an answer, or about this much work is done, or the limits expire."""
        count = len(self.by_first)
        offsets, spent = np.zeros(count, np.int64), 0
        run = length = 1
        while spent < work and not limits.expired:
            guide, nodes = self._guide(), NODES_PER_BUFFER * count * length + 50
            self.state.cells[:] = self.initial
            verdict, used, depth = branch.PAUSED, 0, 0
            while verdict == branch.PAUSED and nodes > 0 and not limits.expired:
                some = min(nodes, SLICE_WORK // self.node_work + 1)
                verdict, used, depth, taken = branch.explore(
                    self.buffers, self.state, guide, self.trail, self.stack, offsets, capacity, used, depth, some
                )
                nodes -= taken
                spent += (work_done := (taken + 50) * self.node_work)
                limits.spend(work_done)
            if verdict == branch.FOUND:
                return Verdict(offsets[np.argsort(self.by_first)], False, spent)
            if verdict == branch.EXHAUSTED:
                return Verdict(None, True, spent)
            self.failures = 1 + 0.6 * (self.failures - 1)
            run, length = (run + 1, 1) if run & -run == length else (run, 2 * length)  # Knuth's form of Luby's series
        return Verdict(None, False, spent)

    def _guide(self) -> branch.Guide:
        buffers, rng, sections = self.buffers, self.rng, len(self.failures)
        count = len(buffers.size)
        priority = np.log(buffers.end - buffers.first) + rng.choice(SIZE_WEIGHTS) * np.log(buffers.size)
        priority += rng.choice((0.05, 0.3)) * rng.normal(size=count)[buffers.kin]  # kin keep their order by size
        witness, choices = np.full(sections, count), np.zeros(sections + 1, np.int64)
        rule, snugness = int(rng.choice(RULES)), float(rng.choice((0.2, 0.5, 2.0)))
        return branch.Guide(priority, self.failures, witness, choices, rule, snugness)

"""The largest batch within a budget, for eager and then for each lever in turn. Imports no torch.

Every answer is a checked plan for a real capture of that batch. Each lever starts from the answer of the one before,
so it never names a smaller batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from lowtide.analysis.fit.batches import Batch, Batches
from lowtide.core.check import check
from lowtide.core.plan import Plan
from lowtide.solve import address
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.solve.remat import Levers, Search
from lowtide.solve.tradeoff import fastest

_TRUSTED_GUESSES = 5
"""After these, the search halves or doubles, which ends whatever the peaks do."""
_WORTHWHILE_GROWTH = 0.02
"""Of the batch, for one more search over recomputation."""
_SHARE, _SHARE_AFTER_A_TIMEOUT = 0.2, 0.6
"""Of a lever's remaining time, for one search. On a large graph, one long search gains more than several cut short."""
_TIGHTENINGS = 3
_GAP_ROOM = 0.005
"""Of the budget: what is left for the arena's gaps, beyond those last seen."""


@dataclass(frozen=True)
class Attempt:
    batch: Batch
    plan: Plan | None
    """None for eager."""

    @property
    def peak_bytes(self) -> int:
        return self.batch.eager.eager_peak_bytes if self.plan is None else self.plan.promise_bytes

    @property
    def slowdown(self) -> float:
        return 1.0 if self.plan is None else (1 + self.plan.overhead) * self.batch.tiling_slowdown


Lever = Callable[[Batch, Attempt | None], Attempt]
"""Tries a batch, given the latest attempt at another."""
Allowance = Callable[[float], Limits]
"""Gives a share of the time that a lever has left."""


def _eager(batch: Batch, _: Attempt | None) -> Attempt:
    return Attempt(batch, None)


@dataclass(frozen=True)
class Fitter:
    batches: Batches
    budget_bytes: int
    max_slowdown: float
    timeout_s: float
    """For all the solves together. Capturing and measuring are outside it."""
    placing: bool
    timed_out: set[str] = field(default_factory=set)
    """The levers whose search ran out of time."""

    def answers(self, tiled: Callable[[int], Batches | None] = lambda _: None) -> dict[str, Attempt]:
        """Where a lever fits no batch, its attempt is the lowest found at the smallest one.

        `tiled` gives the same batches in tiles that suit those beyond a size, if any help.
        """
        found = {"eager": self._largest(_eager, self.batches.__getitem__, None, None, exact=True)}
        found["reorder"] = before = self._in_order(found["eager"], exact=True)
        fitter = self
        if (batches := tiled(before.batch.size)) and batches[before.batch.size].tiling_slowdown <= self.max_slowdown:
            fitter = replace(self, batches=batches)
            before = fitter._in_order(before, exact=False)
        found["tile"] = before
        for name, levers, part in (("recompute", Levers(), 0.54), ("spill", Levers(spill=True), 0.3)):
            limits = fitter._allowance(part)  # less for spills, which start from the recomputations found
            lowest = fitter._confirmed(partial(fitter._lowest, levers, limits), before, exact=False)
            found[name] = before = fitter._quickened(lowest, levers, limits(1.0)) if self._fits(lowest) else lowest
        return found

    def _in_order(self, before: Attempt, exact: bool) -> Attempt:
        limits = self._allowance(0.08)
        return self._confirmed(lambda batch, _: self._reordered(batch, limits(0.4)), before, exact)

    def _fits(self, attempt: Attempt) -> bool:
        return attempt.peak_bytes <= self.budget_bytes

    def _allowance(self, part: float) -> Allowance:
        ends_s = self.batches.solving_s + part * self.timeout_s
        return lambda share: Limits.after(share * max(0.0, ends_s - self.batches.solving_s))

    def _confirmed(self, lever: Lever, before: Attempt, exact: bool) -> Attempt:
        """Searches on predictions and captures the answer. If that differs, the search goes on with captures."""
        best = self._largest(lever, self.batches.predicted, before, before, exact)
        if best is before:
            return best
        real = self.batches[best.batch.size]
        if real.matches(best.batch):
            return Attempt(real, best.plan)
        if best.plan and real.structure == best.batch.structure and (not exact or real.has_sizes_of(best.batch)):
            moved = self._placed(real, real.plan_of(best.plan.instructions), Limits.after(0.05 * self.timeout_s))
            is_near = moved.peak_bytes >= (1 - _WORTHWHILE_GROWTH) * best.peak_bytes
            if self._fits(moved) and is_near and moved.slowdown <= self.max_slowdown:
                return moved
        return self._largest(lever, self.batches.__getitem__, before, best, exact)

    def _largest(
        self, lever: Lever, batch_of: Callable[[int], Batch], best: Attempt | None, latest: Attempt | None, exact: bool
    ) -> Attempt:
        """Closes in from both sides. If `exact`, it ends only once the next larger batch was tried and did not fit."""
        size, too_large = latest.batch.size if latest else self.batches.first, math.inf
        for guesses in count():
            latest = lever(batch_of(size), latest)
            if not self._fits(latest):
                too_large = size
            best = latest if best is None else max(latest, best, key=self._merit)
            low = best.batch.size if self._fits(best) else self.batches.smallest - 1
            if too_large <= low + 1 or low >= self.batches.most:
                break
            guess = self._reach(latest)
            if not exact and self._fits(best) and guess is not None and guess < low + max(1, _WORTHWHILE_GROWTH * low):
                break
            if guess is None or guesses >= _TRUSTED_GUESSES:
                guess = max(guess or 0, 2 * low) if too_large == math.inf else (low + int(too_large)) // 2
            size = int(min(max(guess, low + 1), too_large - 1, self.batches.most))
        assert best is not None
        return best

    def _merit(self, attempt: Attempt) -> tuple[int, int, float]:
        """The larger and then the faster of two that fit; the smaller and then the lower of two that do not."""
        size = attempt.batch.size
        return (1, size, -attempt.slowdown) if self._fits(attempt) else (0, -size, -attempt.peak_bytes)

    def _reach(self, attempt: Attempt) -> int | None:
        plan = attempt.plan
        gaps = plan.fragmentation if plan else 0.0
        return self.batches.reach(attempt.batch, plan.instructions if plan else None, self.budget_bytes * (1 - gaps))

    def _reordered(self, batch: Batch, limits: Limits) -> Attempt:
        """As in the planner, a budget that eager meets but no arena can gets a plan without addresses."""
        plan = reorder(batch.graph, batch.costs, limits.share(0.6))
        placed = self._placed(batch, plan, limits)
        if self._fits(placed) or plan.eager_peak_bytes > self.budget_bytes:
            return placed
        check(batch.graph, plan, batch.costs)
        return Attempt(batch, plan)

    def _lowest(self, levers: Levers, allowance: Allowance, batch: Batch, latest: Attempt | None) -> Attempt:
        """The lowest peak within the slowdown, starting from the latest instructions where they suit this batch."""
        share = _SHARE_AFTER_A_TIMEOUT if self.timed_out else _SHARE
        search, limits = Search(batch.graph, batch.costs, levers), allowance(share)
        cap_s = most_s = max(1, self.max_slowdown / batch.tiling_slowdown) * batch.costs.total_s
        suits = latest is not None and latest.batch.structure == batch.structure
        start = batch.plan_of(latest.plan.instructions) if suits and latest and latest.plan else None
        for _ in range(2):  # again if releases of the arena's pages take it past the time
            if start is None or start.time_s > cap_s:
                start = reorder(batch.graph, batch.costs, limits.share(0.25))
            start = search.descend(start, limits, cap_s, effort=0.5)
            if limits.expired:
                self.timed_out.add("spill" if levers.spill else "recompute")
            # Any layout within the budget would do, but its needless gaps would hide how far these instructions reach.
            placed = self._placed(batch, start, allowance(0.15), start.peak_bytes * (1 + _GAP_ROOM))
            if (time_s := placed.slowdown / batch.tiling_slowdown * batch.costs.total_s) <= most_s:
                return placed
            cap_s, limits = max(batch.costs.total_s, most_s - 1.5 * (time_s - start.time_s)), allowance(share)
        return self._reordered(batch, limits)

    def _quickened(self, best: Attempt, levers: Levers, limits: Limits) -> Attempt:
        """The batch is settled, so what is left of the budget goes to speed. Gaps come off the next target."""
        batch, plan, gaps_bytes = best.batch, best.plan, 0
        search = Search(batch.graph, batch.costs, levers)
        for _ in range(_TIGHTENINGS):
            if plan is None or not plan.overhead or limits.expired:
                break
            target_bytes = max(search.floor.size_bytes, int(self.budget_bytes * (1 - _GAP_ROOM)) - gaps_bytes)
            plan = fastest(search, plan, target_bytes, limits.share(0.5), effort=0.3)
            placed = self._placed(batch, plan, limits.share(0.4))
            if self._fits(placed):
                return max(best, placed, key=self._merit)
            gaps_bytes = placed.peak_bytes - plan.peak_bytes
        return best

    def _placed(self, batch: Batch, plan: Plan, limits: Limits, enough_bytes: float = math.inf) -> Attempt:
        if self.placing:
            plan = address.place(batch.graph, batch.costs, plan, limits, int(min(enough_bytes, self.budget_bytes)))
        check(batch.graph, plan, batch.costs)
        return Attempt(batch, plan)

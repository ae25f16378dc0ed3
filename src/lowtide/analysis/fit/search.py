"""The largest batch within a budget, for eager and then for each lever in turn. Imports no torch.

Predicted batches and warm starts only guide the search. Every answer is the planner's for a real capture of that batch.
Each lever starts from the answer of the one before, so it never names a smaller batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from lowtide.analysis.fit.batches import Batch, Batches
from lowtide.core.budget import Budget
from lowtide.core.link import with_link
from lowtide.core.plan import Plan
from lowtide.core.waiting import with_waiting
from lowtide.planning.homes import floor_with_homes
from lowtide.planning.plan import solved
from lowtide.planning.request import Outcome, PlanRequest, Target
from lowtide.solve.homes import choices_in
from lowtide.solve.remat import Levers

_TRUSTED_GUESSES = 5
"""After these, the search halves or doubles, which ends whatever the peaks do."""
_WORTHWHILE_GROWTH = 0.02
"""Of the batch, for one more search over recomputation."""
_ORDER_SHARE, _SEARCH_SHARE = 0.03, 0.15
"""Of the timeout, for one batch that is tried."""
_CONFIRMATIONS = 4
_STATE_WORTH_MOVING, _ROOM_FOR_TRANSFERS, _STRIDE = 0.25, 1.5, 1.25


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
        if self.plan is None:
            return 1.0
        graph, costs = self.batch.graph, self.batch.costs
        timed = with_waiting(graph, costs, with_link(graph, costs, self.plan))
        return (1 + timed.overhead) * self.batch.tiling_slowdown


Lever = Callable[[Batch, Attempt | None], Attempt]
"""Tries a batch, given the latest attempt at another."""


def _attempt(size: int, outcome: Outcome) -> Attempt:
    return Attempt(Batch(size, outcome.graph, outcome.costs), outcome.plan)


@dataclass(frozen=True)
class BatchSearch:
    batches: Batches
    target: Target
    request: PlanRequest
    """Its budget is in bytes."""
    planned: Callable[[int, PlanRequest], Outcome]
    """What `plan` gives for the whole step at a size."""

    @property
    def budget_bytes(self) -> int:
        return self.request.budget.size_bytes or 0

    def answers(self, tiled: Callable[[int], Batches | None] = lambda _: None) -> dict[str, Attempt]:
        """Where a lever fits no batch, its attempt is the lowest found at the smallest one.

        `tiled` gives the same batches in tiles that suit those beyond a size, if any help.
        """
        eager = self._largest(lambda batch, _: Attempt(batch, None), self.batches.__getitem__, None, None, exact=True)
        found = {"eager": eager, "reorder": (guide := self._in_order(eager, exact=True))}
        search = self
        if (batches := tiled(guide.batch.size)) and batches[guide.batch.size].tiling_slowdown <= self.request.slowdown:
            search = replace(self, batches=batches)
            guide = search._in_order(guide, exact=False)
        found["tile"] = before = guide
        for name, levers in (("recompute", Levers()), ("spill", Levers(spill=True))):
            guide = search._largest(
                partial(search._lowest, levers), search.batches.predicted, guide, guide, exact=False
            )
            before = search._confirmed(levers, guide, before)
            if before.plan and guide.plan and guide.plan.cut_short:  # more time may have led to a larger batch
                before = replace(before, plan=replace(before.plan, cut_short=True))
            found[name] = before
        return found | {"spill": search._with_homes(before)}

    def _with_homes(self, before: Attempt) -> Attempt:
        """Where the state takes much of the budget, a larger batch may fit with that state at home."""
        batches, least = self.batches, before.batch.size + 1 if self._fits(before) else self.batches.smallest
        if before.batch.graph.resident_bytes < _STATE_WORTH_MOVING * self.budget_bytes or least > batches.most:
            return before

        def is_crowded(size: int) -> bool:
            batch = batches.predicted(size)
            floor = floor_with_homes(batch.graph, batch.costs, choices_in(batch.graph))
            return _ROOM_FOR_TRANSFERS * floor.size_bytes > self.budget_bytes

        size, most = least, least if least == before.batch.size and is_crowded(least) else batches.most
        while size < most and not is_crowded(larger := int(min(batches.most, max(size + 1, size * _STRIDE)))):
            size = larger
        for _ in range(_CONFIRMATIONS):
            found = _attempt(size, self.planned(size, replace(self.request, levers=Levers(True, True, True))))
            if self._serves(found):
                return found
            if size == least:
                break
            size = max(least, int(size / _STRIDE**2))
        return before

    def _fits(self, attempt: Attempt) -> bool:
        return attempt.peak_bytes <= self.budget_bytes

    def _solved(self, batch: Batch, request: PlanRequest, share: float, latest: Attempt | None = None) -> Attempt:
        """It starts from the latest instructions, where they suit this batch."""
        starts = latest and latest.plan and latest.batch.structure == batch.structure and latest.plan.instructions
        request = replace(request, limits=request.limits.anew(share))
        outcome = solved(batch.graph, batch.costs, self.target, request, [batch.plan_of(starts)] if starts else [])
        return _attempt(batch.size, outcome)

    def _in_order(self, before: Attempt, exact: bool) -> Attempt:
        def reordered(batch: Batch, _: Attempt | None) -> Attempt:
            return self._solved(batch, replace(self.request, levers=Levers(False, False)), _ORDER_SHARE)

        guess = self._largest(reordered, self.batches.predicted, before, before, exact)
        return before if guess is before else self._largest(reordered, self.batches.__getitem__, before, guess, exact)

    def _lowest(self, levers: Levers, batch: Batch, latest: Attempt | None) -> Attempt:
        slowdown = max(1, self.request.slowdown / batch.tiling_slowdown)
        request = replace(self.request, budget=Budget(lowest=True), levers=levers, slowdown=slowdown)
        return self._solved(batch, request, _SEARCH_SHARE, latest)

    def _confirmed(self, levers: Levers, guide: Attempt, before: Attempt) -> Attempt:
        """The guide's batch, or a little less, as `optimize` would plan it."""
        size, request = guide.batch.size, replace(self.request, levers=levers)
        least = before.batch.size + 1 if self._fits(before) else self.batches.smallest
        if not self._fits(guide):
            return self._lowest(levers, self.batches[size], guide)
        for _ in range(_CONFIRMATIONS):
            if size < least:
                break
            found = _attempt(size, self.planned(size, request))
            if not self._serves(found) and found.plan and found.plan.cut_short:  # a longer timeout may get there
                warm = self._solved(self.batches[size], request, _SEARCH_SHARE, guide)
                found = replace(warm, plan=warm.plan and replace(warm.plan, cut_short=True))
            if self._serves(found):
                return found
            state_bytes = found.batch.graph.resident_bytes * (not levers.spill)
            share = (self.budget_bytes - state_bytes) / max(1, found.peak_bytes - state_bytes)
            size = max(min(least, size - 1), int(size * min(max(share, 0.8), 1 - _WORTHWHILE_GROWTH)))
        return before

    def _serves(self, attempt: Attempt) -> bool:
        return self._fits(attempt) and attempt.slowdown <= self.request.slowdown * (1 + 1e-9)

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

"""When a call gets a quick plan, and on what terms."""

import logging
from collections.abc import Collection, Hashable

from lowtide.capture.optimizers import future_state_bytes
from lowtide.capture.residence import count_at_home
from lowtide.capture.segment import Segment
from lowtide.core.budget import Budget
from lowtide.core.describe import log_plan
from lowtide.core.graph import ALIGNMENTS_BYTES
from lowtide.core.structure import Indices
from lowtide.device.find import require_device
from lowtide.ir import switches
from lowtide.planning.options import Options
from lowtide.planning.payoff import Payoff
from lowtide.planning.peaks import Peaks
from lowtide.planning.profiler import Profiler
from lowtide.planning.quick.drafts import device_of
from lowtide.planning.quick.planner import QuickPlanner, Terms
from lowtide.planning.quick.result import QuickPlan

_LOG = logging.getLogger("lowtide")
_SAVED_SHARE, _GAINED_SHARE = 0.5, 0.1
"""A search is predicted to save this share of the time that a quick plan adds. Fused kernels, or a lower peak where no
budget names one, count as this share of the step."""
_SMALL_BYTES = 2**20


class QuickTier:
    def __init__(self, options: Options, peaks: Peaks, profiler: Profiler) -> None:
        self._peaks, self._profiler, self._planner = peaks, profiler, QuickPlanner()
        self.set_options(options)
        self.payoff, self.count = Payoff(options.timeout_s), 0
        self.came_first = False
        """Whether the step's first plan was a quick one."""

    def set_options(self, options: Options) -> None:
        names_no_limit = not (options.budget.size_bytes or options.budget.share or options.is_modest)
        self._options, self._asks_for_search = options, names_no_limit or (options.fuses and not options.exact)

    def saving_s(self, found: QuickPlan) -> float:
        """What a search is predicted to take off each call."""
        eager_s = found.figures.eager_time_s
        return _GAINED_SHARE * eager_s * self._asks_for_search + _SAVED_SHARE * (found.figures.time_s - eager_s)

    def plan(self, segment: Segment, path: Hashable, name: str, difference: str) -> QuickPlan | None:
        """None where the whole graph is to be planned instead. `difference` says how the call is new."""
        options, peaks, device = self._options, self._peaks, require_device(device_of(segment))
        self._planner.compile(segment)
        is_wanted = self._asks_for_search or not options.is_modest
        if options.static or count_at_home(segment.declared):
            return None
        if is_wanted and self.payoff.is_free(segment.position, self._asks_for_search):
            return None
        if (arena := device.prepare_allocator(False)) and not arena.has_pages:
            return None
        future_bytes = future_state_bytes(segment.declared.optimizers) if options.trains else 0
        terms = Terms(
            limit_bytes=peaks.limit_bytes,
            unit_bytes=ALIGNMENTS_BYTES[device.place.type] if arena else None,
            recompute=options.budget != Budget(),
            measure=self._profiler.kernel_costs,
            is_worth_keeping=lambda found: not self.payoff.pays(path, len(found.graph.kinds), self.saving_s(found)),
            other_bytes=device.overhead_bytes() + future_bytes + segment.ahead_bytes,
            exact=options.exact,
            reorders=options.is_modest,
        )
        with switches.switched(segment.switches):
            found = self._planner.plan(segment, terms)
        if not found:
            _LOG.debug("No quick plan for %s: none fits, or a search pays for itself", name or "the step")
            return None
        is_first = not peaks.promise_bytes
        peaks.note(found.eager_peak_bytes, found.figures.promise_bytes)
        self.count, self.came_first, self._profiler.has_fitted = self.count + 1, self.came_first or is_first, True
        log_plan(
            logging.INFO if is_first else logging.DEBUG, "Quick", name, difference, found.figures, peaks.budget_bytes
        )
        return found

    def plan_for_value(
        self, segment: Segment, positions: Indices, kept: Collection[int], other_bytes: int
    ) -> QuickPlan | None:
        """For the work behind a value that is read on a new path. None if it needs tiles, homes or a search."""
        if count_at_home(segment.declared):
            return None
        budget = self._options.budget

        def limit_bytes(state_bytes: int) -> int | None:
            if budget == Budget() or budget.size_bytes:
                return budget.size_bytes
            return max(self._peaks.limit_bytes(), state_bytes + _SMALL_BYTES)

        other_bytes += require_device(device_of(segment)).overhead_bytes() + segment.ahead_bytes
        return self._planner.plan_part(segment, positions, kept, other_bytes, limit_bytes)

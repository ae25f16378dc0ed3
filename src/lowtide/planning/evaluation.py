"""The planner of a trainer's evaluation. It keeps to the budget where it can, and never ends a run where it cannot."""

import warnings
from dataclasses import replace

from lowtide.capture.segment import Segment
from lowtide.core.budget import Budget, format_bytes
from lowtide.core.graph import Graph
from lowtide.planning.options import Options
from lowtide.planning.planner import Planner
from lowtide.planning.profiler import LiveCall
from lowtide.planning.refusal import obstacle
from lowtide.planning.request import Outcome, PlanRequest

_TIMEOUT_S = 5.0
"""With no backward there is little to choose."""
_NEGLIGIBLE_SHARE, _HEADROOM = 0.05, 1.25


class EvaluationPlanner(Planner):
    """What a call hands to the user's code, such as whole logits, comes on top of the budget."""

    def __init__(self, training: Options) -> None:
        timeout_s = min(training.timeout_s, _TIMEOUT_S)
        super().__init__(replace(training, timeout_s=timeout_s, fuses=False, trains=False, is_modest=True))
        self._extra_bytes, self._warned = 0, False

    @property
    def own_budget_bytes(self) -> int | None:
        """Without what has come on top."""
        return self.budget_bytes and self.budget_bytes - self._extra_bytes

    def keep_within(self, budget_bytes: int, extra_bytes: int = 0) -> None:
        self._extra_bytes = extra_bytes
        self.change(budget=Budget(budget_bytes + extra_bytes))

    def expect(self, segment: Segment) -> None:
        results = [number for number in segment.tracker.alive() if segment.flow.is_made(number)]
        size_bytes, own_bytes = int(segment.sizes_bytes()[results].sum()), self.own_budget_bytes
        if own_bytes and size_bytes > max(self._extra_bytes, _NEGLIGIBLE_SHARE * own_bytes):
            self.keep_within(own_bytes, size_bytes)

    def _over_budget(self, whole: Graph, lowest: Outcome, request: PlanRequest, call: LiveCall) -> Outcome:
        peak_bytes, own_bytes = lowest.plan.promise_bytes, (lowest.budget_bytes or 0) - self._extra_bytes
        if not self._warned and self.budget.size_bytes:
            self._warned = True
            warnings.warn(
                f"lowtide: evaluation takes {format_bytes(peak_bytes)}, over the budget of {format_bytes(own_bytes)}: "
                f"{obstacle(lowest, request.levers.spill, call.line_of)}. It goes on. A smaller batch for evaluation "
                "would need less.",
                stacklevel=1,
            )
        state_bytes = lowest.graph.resident_bytes
        self.keep_within(own_bytes, state_bytes + int(_HEADROOM * (peak_bytes - state_bytes)) - own_bytes)
        return replace(lowest, budget_bytes=self.budget_bytes)

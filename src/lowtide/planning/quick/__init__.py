"""Quick plans: for a path or for sizes that are new, in a few compiled passes, with no tiles, spills or search."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from lowtide.capture.segment import Segment
from lowtide.core.structure import ArrayPlan, Indices
from lowtide.planning.quick.catalogue import Catalogue, Measure
from lowtide.planning.quick.check import check_arrays
from lowtide.planning.quick.drafts import Draft, draft_of, eager_ends, eager_peak_bytes
from lowtide.planning.quick.result import QuickPlan
from lowtide.solve.compiled import are_cached
from lowtide.solve.quick import lowest_order, quick_plan
from lowtide.solve.quick.greedy import recomputing

_NO_LIMIT = 2**60
_COMPILED_MODULES = "lowtide.planning.quick.", "lowtide.solve.quick.", "lowtide.capture."


@dataclass(frozen=True)
class Terms:
    limit_bytes: Callable[[int], int | None]
    """For eager's peak."""
    unit_bytes: int | None
    """None where there is no arena."""
    recompute: bool
    """Without it, the limit is only an aim."""
    measure: Measure
    is_worth_keeping: Callable[[QuickPlan], bool]
    other_bytes: int


class QuickPlanner:
    def __init__(self) -> None:
        self._catalogue, self._is_compiled = Catalogue(), False

    def compile(self, segment: Segment) -> None:
        """On a machine that has not yet, so that the wait does not come in the middle of a run."""
        if not self._is_compiled and not are_cached(*_COMPILED_MODULES):
            nothing = segment.flow.needed_for(())
            if draft := draft_of(segment, self._catalogue, nothing, (), 0):
                demands = draft.demands
                recomputing(
                    demands.structure, nothing, demands.sizes_bytes, demands.workspaces_bytes, demands.times_s, 0
                )
                _checked(draft, lowest_order(demands, None), draft.roles, 0, None, None)
        self._is_compiled = True

    def plan(self, segment: Segment, terms: Terms) -> QuickPlan | None:
        """None if none fits, or is worth keeping. Kernels are measured only if one would be by their estimates."""
        catalogue = self._catalogue
        if not (draft := draft_of(segment, catalogue, None, segment.tracker.alive(), terms.other_bytes)):
            return None
        pieces, ends = (segment, draft.pieces, draft.examples_at, draft.graph.device), eager_ends(segment, draft.graph)
        if not catalogue.infer_costs(*pieces):
            guess = _solved(draft.with_present_costs(), ends, terms, None)
            if not (guess and terms.is_worth_keeping(guess) and catalogue.measure(*pieces, terms.measure)):
                return None
        catalogue.note_places(segment)
        found = _solved(draft.with_present_costs(), ends, terms, terms.unit_bytes)
        return found if found and terms.is_worth_keeping(found) else None

    def plan_part(
        self,
        segment: Segment,
        positions: Indices,
        kept: Collection[int],
        other_bytes: int,
        limit_bytes: Callable[[int], int | None],
    ) -> QuickPlan | None:
        """For work that runs once: it gets no addresses, and nothing is measured. The limit follows from the state."""
        if not (draft := draft_of(segment, self._catalogue, positions, kept, other_bytes)):
            return None
        most_bytes = limit_bytes(draft.graph.resident_bytes)
        plan = quick_plan(draft.demands, most_bytes or _NO_LIMIT, None)
        return plan and _checked(draft, plan, draft.roles, plan.peak_bytes, None, most_bytes)


def _solved(draft: Draft, ends: Indices, terms: Terms, unit_bytes: int | None) -> QuickPlan | None:
    demands, limit_bytes = draft.demands, terms.limit_bytes(eager_bytes := eager_peak_bytes(draft, ends))
    plan = quick_plan(demands, limit_bytes, unit_bytes, terms.recompute) if limit_bytes else None
    if plan is None and not terms.recompute:
        plan, limit_bytes = lowest_order(demands, unit_bytes), None
    return plan and _checked(draft, plan, ends, eager_bytes, unit_bytes, limit_bytes)


def _checked(
    draft: Draft, plan: ArrayPlan, ends: Indices, eager_bytes: int, unit_bytes: int | None, limit_bytes: int | None
) -> QuickPlan:
    graph = draft.graph
    check_arrays(graph.structure, graph.sizes_bytes, draft.demands.workspaces_bytes, plan, unit_bytes or 1, limit_bytes)
    return QuickPlan(graph, plan, draft.roles, draft.counted, ends, eager_bytes)

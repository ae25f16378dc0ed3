"""From a segment to a checked quick plan: whole if that fits, and otherwise with its largest tensors in tiles."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

from lowtide.capture.segment import Segment
from lowtide.compiled import are_cached
from lowtide.core.structure import ArrayPlan, Indices
from lowtide.planning.quick.catalogue import Catalogue, Measure
from lowtide.planning.quick.check import check_arrays
from lowtide.planning.quick.drafts import Draft, draft_of, eager_ends, eager_peak_bytes
from lowtide.planning.quick.result import QuickPlan
from lowtide.planning.quick.windows import Windows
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
    exact: bool
    reorders: bool
    """The lowest order comes before the listed one, though both fit."""


class QuickPlanner:
    def __init__(self) -> None:
        self._catalogue, self._windows, self._is_compiled = Catalogue(), Windows(), False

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
        drafted = partial(draft_of, segment, catalogue, None, segment.tracker.alive(), terms.other_bytes)
        if not (whole := drafted()):
            return None
        device, whole_ends = whole.graph.device, eager_ends(segment, whole.graph)

        def eager_bytes() -> int:
            return eager_peak_bytes(whole.with_present_costs(), whole_ends)

        def in_tiles() -> Iterator[Draft]:
            room_bytes = (terms.limit_bytes(eager_bytes()) or 0) - whole.graph.resident_bytes
            found = self._windows.candidates(segment, whole.graph, terms.exact, room_bytes) if room_bytes > 0 else ()
            yield from filter(None, (drafted(tiled) for tiled in found if tiled))

        for draft in chain([whole], in_tiles()):
            ends = whole_ends if draft is whole else eager_ends(segment, draft.graph)
            if not catalogue.infer_costs(segment, draft.pieces, draft.examples_at, device):
                if not (guess := _solved(draft.with_present_costs(), ends, eager_bytes(), terms, None)):
                    continue
                if not terms.is_worth_keeping(guess):
                    return None
                catalogue.measure(segment, draft.unmeasured(segment), device, terms.measure)
            catalogue.note_places(segment)
            if found := _solved(draft.with_present_costs(), ends, eager_bytes(), terms, terms.unit_bytes):
                self._windows.note_taken(draft.tiled)
                return found if terms.is_worth_keeping(found) else None
        return None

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


def _solved(draft: Draft, ends: Indices, eager_bytes: int, terms: Terms, unit_bytes: int | None) -> QuickPlan | None:
    demands, limit_bytes = draft.demands, terms.limit_bytes(eager_bytes)
    if terms.reorders and limit_bytes and eager_bytes <= limit_bytes:
        lowest = lowest_order(demands, unit_bytes)
        if (lowest.arena_peak_bytes or lowest.peak_bytes) <= limit_bytes:
            return _checked(draft, lowest, ends, eager_bytes, unit_bytes, limit_bytes)
    plan = quick_plan(demands, limit_bytes, unit_bytes, terms.recompute) if limit_bytes else None
    if plan is None and not terms.recompute:
        plan, limit_bytes = lowest_order(demands, unit_bytes), None
    return plan and _checked(draft, plan, ends, eager_bytes, unit_bytes, limit_bytes)


def _checked(
    draft: Draft, plan: ArrayPlan, ends: Indices, eager_bytes: int, unit_bytes: int | None, limit_bytes: int | None
) -> QuickPlan:
    graph = draft.graph
    check_arrays(graph.structure, graph.sizes_bytes, draft.demands.workspaces_bytes, plan, unit_bytes or 1, limit_bytes)
    return QuickPlan(graph, plan, draft.roles, draft.counted, draft.tiled, ends, eager_bytes)

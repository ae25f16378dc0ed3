"""Tiles for quick plans. The largest tensors often live within a few nodes, as a language model's logits do.

Only those nodes, a *window*, are made into a graph and cut. The cut is remembered by their forms, so it carries over to
any path that has them, and to other sizes.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.capture import dataflow, trail
from lowtide.capture.builder import Links
from lowtide.capture.segment import Segment
from lowtide.capture.sizes import SizeTable
from lowtide.core.graph import Graph, Tiling
from lowtide.core.structure import NONE
from lowtide.ir.calls import KernelCall, PythonCall
from lowtide.planning import tiling as tile_sizes
from lowtide.planning.flat import FlatGraph
from lowtide.planning.graphs import graph_of
from lowtide.planning.quick.pieces import Piece, piece_of_graph, scaled_costs
from lowtide.rewrite.recipes import applied

_MOST_NODES, _MOST_WINDOWS, _MAX_RECIPES = 128, 8, 64
_LARGE = 0.4
"""Of the forward's largest tensor. Its copy in 16 bits counts too."""
_OPERATOR_BYTES, _STORAGE_BYTES = 3000, 300


@dataclass(frozen=True)
class Window:
    positions: range
    inputs: Sequence[int]
    """The codes of its operands from earlier nodes or from outside, each once."""
    made: range
    kept: Sequence[int]
    key: Hashable
    """Equal for windows that differ only in their sizes."""


@dataclass(frozen=True, eq=False)
class Cutting:
    whole: Graph
    tiled: Graph
    offsets: dict[str, int]
    """By the name of an operator, how far into the window its node is."""
    piece: Piece


@dataclass(frozen=True)
class Tiled:
    """A window of one call, in tiles."""

    window: Window
    cut: Cutting

    @property
    def links(self) -> Links:
        return Links({name: self.window.positions[at] for name, at in self.cut.offsets.items()})


class Windows:
    def __init__(self) -> None:
        self._table: SizeTable | None = None
        self._forms: object = None
        self._taken: dict[Hashable, Tiling] = {}
        self._measured: dict[tuple[Hashable, Tiling], Piece] = {}
        self._cuts: dict[Hashable, Cutting | None] = {}

    def candidates(self, segment: Segment, graph: FlatGraph, exact: bool, room_bytes: int) -> Iterator[list[Tiled]]:
        """The tiles that were taken last, and then ever smaller ones. A trial may take `room_bytes`."""
        if segment.paths.forms is not self._forms or len(self._taken) > _MAX_RECIPES:
            self._forms, self._taken, self._measured = segment.paths.forms, {}, {}
        if segment.paths.sizes is not self._table:
            self._table, self._cuts = segment.paths.sizes, {}
        if not (windows := _windows(segment, graph)):
            return
        if all(each.key in self._taken for each in windows):
            cuts = [self._cut(segment, each, self._taken[each.key], room_bytes) for each in windows]
            if all(cuts):
                yield [Tiled(window, cut) for window, cut in zip(windows, cuts, strict=True) if cut]
        graphs = [_graph(segment, each)[0] for each in windows]
        for levels in list(zip(*(tile_sizes.levels(each, exact) for each in graphs), strict=False))[1:]:
            pairs = zip(graphs, levels, strict=True)
            tilings = [tile_sizes.confirmed(own, level, own.resident_bytes + room_bytes).tiling for own, level in pairs]
            cuts = [
                self._cut(segment, w, own.recipe(), room_bytes) if own else None
                for w, own in zip(windows, tilings, strict=True)
            ]
            yield [Tiled(window, cut) for window, cut in zip(windows, cuts, strict=True) if cut]

    def note_taken(self, taken: Sequence[Tiled]) -> None:
        for each in taken:
            if (tiling := each.cut.tiled.tiling) and (origin := each.cut.piece.origin):
                self._taken[each.window.key] = tiling.recipe()
                self._measured[each.window.key, tiling.recipe()] = origin

    def _cut(self, segment: Segment, window: Window, recipe: Tiling, room_bytes: int) -> Cutting | None:
        """None if these sizes do not allow it, or would change the bits."""
        key = window.key, segment.trail.rows[window.positions, trail.SIZES].tobytes(), recipe
        if key not in self._cuts:
            whole, links = _graph(segment, window)
            tiled = applied(whole, recipe, tile_sizes.tester_within(room_bytes) if recipe.exact else None)
            self._cuts[key] = _as_cut(window, whole, tiled, links) if tiled else None
            segment.paths.sizes.size_bytes += _OPERATOR_BYTES * len((tiled or whole).operators)
            segment.paths.sizes.size_bytes += _STORAGE_BYTES * len(whole.storages)
        origin = self._measured.get((window.key, recipe))
        if (
            (cut := self._cuts[key])
            and origin
            and not cut.piece.origin
            and (costs := scaled_costs(origin, cut.piece, cut.whole.device))
        ):
            cut.piece.costs, cut.piece.origin = costs, origin
        return cut


def _graph(segment: Segment, window: Window) -> tuple[Graph, Links]:
    return graph_of(segment, segment.nodes(window.positions), window.kept, "")


def _as_cut(window: Window, whole: Graph, tiled: Graph, links: Links) -> Cutting:
    numbers = [*(code // trail.ROLES for code in window.inputs), *window.made]
    slots = {number: slot for slot, number in reversed(list(enumerate(numbers)))}
    by_storage = {at: slots[number] for at, number in links.numbers.items() if number in slots}
    offsets = {name: position - window.positions.start for name, position in links.positions.items()}
    return Cutting(whole, tiled, offsets, piece_of_graph(tiled, by_storage, len(numbers)))


def _windows(segment: Segment, graph: FlatGraph) -> list[Window]:
    """Nothing, unless the forward's largest tensor is in one."""
    structure, rows = graph.structure, segment.trail.rows
    is_first = (structure.producers != NONE) & (structure.sources == NONE)
    born, last = np.zeros((2, len(graph.numbers)), np.int32)
    born[structure.storages[is_first]] = graph.positions[structure.producers[is_first]]
    np.maximum.at(last, structure.storages[structure.reads], np.repeat(graph.positions, np.diff(structure.read_starts)))
    last[structure.storages[structure.is_output]] = len(rows) + _MOST_NODES
    forward_bytes = graph.sizes_bytes * ((born > 0) & (rows[born, trail.FLAGS] & trail.BACKWARD == 0))
    largest = forward_bytes.argmax()
    is_large = (born > 0) & (graph.sizes_bytes >= _LARGE * forward_bytes[largest]) & (last - born < _MOST_NODES)
    spans: list[range] = []
    for start, end in sorted(zip(born[is_large].tolist(), np.maximum(born, last)[is_large].tolist(), strict=True)):
        first = spans.pop() if spans and start < spans[-1].stop else range(start, end + 1)
        spans.append(range(first.start, max(first.stop, end + 1)))
    if not is_large[largest] or len(spans) > _MOST_WINDOWS:
        return []
    found = []
    for span in filter(lambda each: _can_be_cut(segment, each), spans):
        is_kept = (born >= span.start) & (born < span.stop) & (last >= span.stop) & (graph.numbers != NONE)
        found.append(_window(segment, span, graph.numbers[is_kept].tolist()))
    return found


def _can_be_cut(segment: Segment, span: range) -> bool:
    """Its nodes must be free to run together, in another order."""
    forms = [segment.paths.forms[at] for at in segment.trail.rows[span, trail.FORM].tolist()]
    is_plain = all(
        isinstance(form.call, KernelCall | PythonCall) and trail.STATISTICS not in form.roles for form in forms
    )
    commits = segment.flow.facts[: span.stop] & dataflow.COMMITS
    return len(span) <= _MOST_NODES and is_plain and not commits.any() and segment.rooms.keys().isdisjoint(span)


def _window(segment: Segment, span: range, kept: Sequence[int]) -> Window:
    own, makers = segment.trail, segment.flow.makers
    made, inputs, slots = range(own.made(span.start).start, own.made(span[-1]).stop), dict[int, int](), []
    for position in span:
        for code in own.operand_codes(position).tolist():
            if makers[number := code // trail.ROLES] not in span:
                inputs[number] = inputs.get(number, trail.BASE) & code
            slots.append(
                (list(inputs).index(number) if number in inputs else made.start - number - 1, code % trail.ROLES)
            )
        slots.append((own.made(position).start - made.start, int(own.rows[position, trail.FORM])))
    codes = [number * trail.ROLES + is_base for number, is_base in inputs.items()]
    held = tuple(not makers[number] for number in inputs)
    return Window(span, codes, made, kept, (tuple(slots), held, tuple(number - made.start for number in kept)))

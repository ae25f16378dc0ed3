"""The pieces that a step has met, and their costs.

A kernel is measured at the first sizes that it has at each place. Its costs at other sizes follow from those.
"""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lowtide.capture import trail
from lowtide.capture.paths import Form
from lowtide.capture.segment import Segment
from lowtide.capture.sizes import SizeTable
from lowtide.core.costs import Cost, Costs
from lowtide.core.graph import Graph, Operator, Role, Storage, allocation_bytes
from lowtide.core.structure import NONE, Indices
from lowtide.ir import switches
from lowtide.ir.calls import UPDATE, Member, UpdateCall, views, with_views
from lowtide.planning.families import has_temporaries
from lowtide.planning.quick.pieces import Piece, piece_at, scaled_costs
from lowtide.solve.groups import total_cost

Measure = Callable[[Graph, Mapping[int, torch.Tensor]], Costs]
"""It is given real weights by storage."""
_PIECE_BYTES, _VALUE_BYTES = 2500, 250
_MAX_UPDATES, _SCALARS_BYTES = 4096, 2048


class Unmeasured(NamedTuple):
    piece: Piece
    own: Piece
    """The same with the offsets of one node, which suit that node's weights."""
    numbers: Sequence[int]
    """Of that node's operands."""


class Catalogue:
    def __init__(self) -> None:
        self._table: SizeTable | None = None
        self._forms: list[Form] = []
        self._updates: dict[Hashable, Cost] = {}

    def pieces(self, segment: Segment, positions: Indices, device: str) -> tuple[list[Piece], Indices, Indices]:
        """The distinct pieces of these nodes; a node that has each; and for each node, the place of its own."""
        if segment.paths.forms is not self._forms:
            self._forms, self._plain = segment.paths.forms, dict[Form, Piece | None]()
        if (table := segment.paths.sizes) is not self._table:
            self._table, self._pieces, self._first_shapes = table, dict[int, Piece](), np.zeros(0, np.int32)
        shapes, firsts, places = np.unique(segment.trail.rows[positions, trail.SHAPE], True, True)
        for shape, position in zip(shapes.tolist(), positions[firsts].tolist(), strict=True):
            if shape not in self._pieces:
                piece = self._pieces[shape] = piece_at(segment, position, device)
                table.size_bytes += _PIECE_BYTES + _VALUE_BYTES * len(piece.sizes_bytes)
        return list(map(self._pieces.__getitem__, shapes.tolist())), positions[firsts], places.astype(np.int32)

    def infer_costs(self, segment: Segment, pieces: Sequence[Piece], positions: Indices, device: str) -> bool:
        """From earlier measurements, where they serve. Returns whether all have costs."""
        for piece, place in zip(pieces, segment.trail.rows[positions, trail.PLACE].tolist(), strict=False):
            if piece.origin or not (form := piece.form):
                continue
            if isinstance(form.call, UpdateCall):
                self._sum_updates(piece, form.call)
            elif not switches.is_tuned(form.target, form.call):
                first = self._pieces.get(self._first_shapes[place]) if place < len(self._first_shapes) else None
                origin = first.origin if first and first.form is form else self._plain.get(form)
                if origin and (costs := scaled_costs(origin, piece, device)):
                    piece.costs, piece.origin = costs, origin
        return all(piece.origin for piece in pieces)

    def measure(self, segment: Segment, missing: Sequence[Unmeasured], device: str, measure: Measure) -> None:
        """A kernel may trust the size of a reserve or a seed that another made for it, and crash on scratch data of the
        wrong size. So its maker is measured first, and it keeps its estimate if that maker is not as recorded."""
        makers = {each.piece: self._token_makers(segment, each.numbers, device) - {each.piece} for each in missing}
        while missing:
            waiting, batch = {each.piece for each in missing}, _Batch(segment, device)
            for piece, own, numbers in [each for each in missing if waiting.isdisjoint(makers[each.piece])] or missing[
                :1
            ]:
                if piece.form and isinstance(call := piece.form.call, UpdateCall):
                    batch.add_updates(piece, call, self._updates)
                elif all(cost.measured for maker in makers[piece] if maker.origin for cost in maker.costs):
                    batch.add_kernels(piece, own, numbers)
                else:
                    piece.origin = piece
            costs = measure(batch.graph(), batch.weights).operators
            self._updates.update((key, costs[at]) for key, at in batch.members.items())
            for piece, call in batch.updates.items():
                self._sum_updates(piece, call)
            for piece, places in batch.kernels.items():
                self._note_measured(piece, [costs[at] for at in places])
            missing = [each for each in missing if not each.piece.origin]
        self._updates = {} if len(self._updates) > _MAX_UPDATES else self._updates

    def _token_makers(self, segment: Segment, numbers: Sequence[int], device: str) -> set[Piece]:
        """As `measure.profile` has it, a token is a result that is empty, or on a GPU very small."""
        is_token = segment.sizes_bytes()[list(numbers)] <= (0 if device == "cpu" else allocation_bytes(1, device))
        rows = segment.trail.rows[segment.flow.makers[list(numbers)][is_token]]
        shapes = rows[rows[:, trail.MAKE_COUNT] > 1, trail.SHAPE].tolist()
        return {self._pieces[shape] for shape in shapes if shape in self._pieces}

    def note_places(self, segment: Segment) -> None:
        """Each place keeps the first shape that had costs there."""
        more = np.full(len(segment.paths.places) - len(self._first_shapes), NONE, np.int32)
        known, rows = np.append(self._first_shapes, more), segment.trail.rows[1:]
        new = rows[known[rows[:, trail.PLACE]] == NONE]
        known[new[:, trail.PLACE]], self._first_shapes = new[:, trail.SHAPE], known

    def _note_measured(self, piece: Piece, costs: Sequence[Cost]) -> None:
        piece.costs, piece.origin = costs, piece
        is_plain = all(c.measured and not has_temporaries(c) and c.workspace_bytes <= _SCALARS_BYTES for c in costs)
        if piece.form and (not is_plain or piece.form not in self._plain):
            self._plain[piece.form] = piece if is_plain else None

    def _sum_updates(self, piece: Piece, call: UpdateCall) -> None:
        found = [self._updates.get(key) for key, _ in _members(call)]
        if all(found):
            groups = (each.call.members for each in piece.operators if isinstance(each.call, UpdateCall))
            piece.costs = [total_cost([cost for member in group if (cost := found[member.number])]) for group in groups]
            piece.origin = piece


def _members(call: UpdateCall) -> Iterator[tuple[Hashable, Member]]:
    """Each parameter of an update, with all that its cost depends on."""
    shared = call.optimizer, call.switches, *((name, view.layout) for name, view in call.tensors), switches.current()
    return (((shared, member.parameter.layout, member.options), member) for member in call.members)


class _Batch:
    """A graph of operators that share nothing, to be measured together."""

    def __init__(self, segment: Segment, device: str) -> None:
        self.weights: dict[int, torch.Tensor] = {}
        self.kernels: dict[Piece, range] = {}
        self.updates: dict[Piece, UpdateCall] = {}
        self.members: dict[Hashable, int] = {}
        self._device, self._storages, self._operators = device, list[Storage](), list[Operator]()
        watched, outside = segment.watched(), segment.collect_outside()
        self._real = {n: outside[n] for n in watched.keys() & outside.keys() if watched[n].role is Role.PARAMETER}

    def add_kernels(self, piece: Piece, own: Piece, numbers: Sequence[int]) -> None:
        self.kernels[piece] = range(len(self._operators), len(self._operators) + len(own.operators))
        weights = {slot: self._real[number] for slot, number in enumerate(numbers) if number in self._real}
        for operator in own.operators:
            values = self._add(operator, own.sizes_bytes)
            self.weights |= {values[v]: weights[own.slots[v]] for v in operator.reads if own.slots[v] in weights}

    def add_updates(self, piece: Piece, call: UpdateCall, known: Container[Hashable]) -> None:
        self.updates[piece] = call
        for key, member in _members(call):
            if key not in known and key not in self.members:
                self.members[key], own = len(self._operators), replace(call, members=(member,))
                sizes_bytes = {view.value: view.layout.span_bytes for view in views(own)}
                self._add(Operator("", tuple(sizes_bytes), target=UPDATE, call=own), sizes_bytes)

    def _add(self, operator: Operator, sizes_bytes: Sequence[int] | Mapping[int, int]) -> dict[int, int]:
        assert operator.call
        values = {value: len(self._storages) + at for at, value in enumerate((*operator.reads, *operator.makes))}
        self._storages += (Storage(sizes_bytes[value]) for value in values)
        reads, makes = (tuple(map(values.__getitem__, each)) for each in (operator.reads, operator.makes))
        call = with_views(operator.call, lambda view: view._replace(value=values[view.value]))
        name = len(self._operators)
        self._operators.append(
            replace(operator, name=name, reads=reads, makes=makes, writes=(), overwrites=None, after=(), call=call)
        )
        return values

    def graph(self) -> Graph:
        return Graph(
            tuple(self._storages), tuple(range(len(self._storages))), tuple(self._operators), device=self._device
        )

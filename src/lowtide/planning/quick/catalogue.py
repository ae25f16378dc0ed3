"""The pieces that a step has met, and their costs.

A kernel is measured at the first sizes that it has at each place. Its costs at other sizes follow from those.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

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
from lowtide.ir.calls import KernelCall, Member, UpdateCall, views, with_views
from lowtide.planning.families import has_temporaries, scaled
from lowtide.planning.quick.pieces import Piece, piece_at
from lowtide.solve.groups import total_cost

Measure = Callable[[Graph, Mapping[int, torch.Tensor]], Costs]
"""It is given real weights by storage."""
_PIECE_BYTES, _VALUE_BYTES = 2500, 250
_MAX_UPDATES, _SCALARS_BYTES = 4096, 2048


class Catalogue:
    def __init__(self) -> None:
        self._table: SizeTable | None = None
        self._forms: list[Form] = []
        self._updates: dict[Hashable, Cost] = {}

    def pieces(self, segment: Segment, positions: Indices, device: str) -> tuple[list[Piece], Indices, Indices]:
        """The distinct pieces of these nodes; a node that has each; and for each node, the place of its own."""
        if segment.paths.forms is not self._forms:
            self._forms, self._plain = segment.paths.forms, dict[Form, Piece]()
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
        for piece, place in zip(pieces, segment.trail.rows[positions, trail.PLACE].tolist(), strict=True):
            if piece.origin is None and isinstance(piece.form.call, UpdateCall):
                self._sum_updates(piece)
            elif piece.origin is None and not _is_tuned(piece.form):
                first = self._pieces.get(self._first_shapes[place]) if place < len(self._first_shapes) else None
                origin = first.origin if first and first.form is piece.form else self._plain.get(piece.form)
                if origin and (costs := _scaled(origin, piece, device)):
                    piece.costs, piece.origin = costs, origin
        return all(piece.origin for piece in pieces)

    def measure(
        self, segment: Segment, pieces: Sequence[Piece], positions: Indices, device: str, measure: Measure
    ) -> bool:
        """Those that have no costs. False if a kernel's results are not what the kernels after it were told."""
        missing = [
            (position, piece)
            for position, piece in sorted(zip(positions.tolist(), pieces, strict=True))
            if not piece.origin
        ]
        # A kernel may trust the size of what another made for it, and crash on scratch data of the wrong size.
        first = [each for each in missing if _makes_token(each[1], device)]
        for turn in filter(None, (first, [each for each in missing if each not in first])):
            batch = _Batch(device)
            for position, piece in turn:
                if isinstance(piece.form.call, UpdateCall):
                    for key, member in _members(piece):
                        batch.add_update(key, piece, member, key in self._updates)
                else:
                    batch.add_kernels(piece, segment, position)
            graph = batch.graph()
            costs = measure(graph, batch.weights).operators
            if turn is first and not all(cost.measured for cost in costs):
                return False
            self._updates = {} if len(self._updates) > _MAX_UPDATES else self._updates
            self._updates.update((key, costs[at]) for key, at in batch.updates.items())
            for _, piece in turn:
                if piece in batch.kernels:
                    self._note_measured(piece, [costs[at] for at in batch.kernels[piece]])
                else:
                    self._sum_updates(piece)
        return all(piece.origin for piece in pieces)

    def note_places(self, segment: Segment) -> None:
        """All of the segment's pieces have costs."""
        rows, count = segment.trail.rows[1:], len(segment.paths.places)
        known = self._first_shapes = np.append(
            self._first_shapes, np.full(count - len(self._first_shapes), NONE, np.int32)
        )
        new = rows[known[rows[:, trail.PLACE]] == NONE]
        known[new[:, trail.PLACE]] = new[:, trail.SHAPE]

    def _note_measured(self, piece: Piece, costs: Sequence[Cost]) -> None:
        piece.costs, piece.origin = costs, piece
        is_plain = all(
            cost.measured and not has_temporaries(cost) and cost.workspace_bytes <= _SCALARS_BYTES for cost in costs
        )
        if not is_plain or piece.form not in self._plain:
            self._plain[piece.form] = piece if is_plain else None  # type: ignore[assignment]

    def _sum_updates(self, piece: Piece) -> None:
        found = [self._updates.get(key) for key, _ in _members(piece)]
        if all(found):
            groups = (each.call.members for each in piece.operators if isinstance(each.call, UpdateCall))
            piece.costs = [total_cost([cost for member in group if (cost := found[member.number])]) for group in groups]
            piece.origin = piece


def _members(piece: Piece) -> Iterator[tuple[Hashable, Member]]:
    """Each parameter of an update, with all that its cost depends on."""
    call = piece.form.call
    assert isinstance(call, UpdateCall)
    shared = call.optimizer, call.switches, *((name, view.layout) for name, view in call.tensors), switches.current()
    return (((shared, member.parameter.layout, member.options), member) for member in call.members)


def _scaled(old: Piece, new: Piece, device: str) -> list[Cost] | None:
    if len(old.operators) != len(new.operators):
        return None
    found = [
        scaled(cost, was, old.sizes_bytes, now, new.sizes_bytes, device)
        for cost, was, now in zip(old.costs, old.operators, new.operators, strict=True)
    ]
    return [cost for cost in found if cost] if all(found) else None


def _is_tuned(form: Form) -> bool:
    """cuDNN may pick a kernel with quite another workspace at another size."""
    is_convolution = "convolution" in form.target and isinstance(form.call, KernelCall)
    return is_convolution and switches.setting("cudnn_benchmark", form.call.switches)  # type: ignore[attr-defined]


def _makes_token(piece: Piece, device: str) -> bool:
    """As `measure.profile` has it: a library's reserve, or a seed."""
    made_bytes = [piece.sizes_bytes[value] for each in piece.operators for value in each.makes]
    return len(made_bytes) > 1 and min(made_bytes) <= (0 if device == "cpu" else allocation_bytes(1, device))


class _Batch:
    """A graph of operators that share nothing, to be measured together."""

    def __init__(self, device: str) -> None:
        self.weights: dict[int, torch.Tensor] = {}
        self.kernels: dict[Piece, list[int]] = {}
        self.updates: dict[Hashable, int] = {}
        self._device, self._storages, self._operators = device, list[Storage](), list[Operator]()

    def add_kernels(self, piece: Piece, segment: Segment, position: int) -> None:
        """A piece's offsets may be another node's, which would not suit this one's weights."""
        own, numbers, outside = (
            piece_at(segment, position, self._device),
            segment.trail.operands(position),
            segment.collect_outside(),
        )
        self.kernels[piece] = list(range(len(self._operators), len(self._operators) + len(own.operators)))
        watched = segment.watched()
        for operator in own.operators:
            values = self._add(operator, own.sizes_bytes)
            for slot, number in enumerate(numbers):
                if slot in values and number in watched and watched[number].role is Role.PARAMETER:
                    self.weights[values[slot]] = outside[number]

    def add_update(self, key: Hashable, piece: Piece, member: Member, is_known: bool) -> None:
        if not is_known and key not in self.updates:
            self.updates[key], call = len(self._operators), replace(piece.form.call, members=(member,))  # type: ignore[call-arg]
            sizes_bytes = {view.value: view.layout.span_bytes for view in views(call)}
            self._add(Operator("", tuple(sizes_bytes), target=piece.form.target, call=call), sizes_bytes)

    def _add(self, operator: Operator, sizes_bytes: Sequence[int] | Mapping[int, int]) -> dict[int, int]:
        assert operator.call
        values = {value: len(self._storages) + at for at, value in enumerate((*operator.reads, *operator.makes))}
        self._storages += (Storage(sizes_bytes[value]) for value in values)
        reads, makes = (tuple(map(values.__getitem__, each)) for each in (operator.reads, operator.makes))
        call = with_views(operator.call, lambda view: view._replace(value=values[view.value]))
        self._operators.append(
            replace(operator, name=len(self._operators), reads=reads, makes=makes, writes=(), after=(), call=call)
        )
        return values

    def graph(self) -> Graph:
        return Graph(
            tuple(self._storages), tuple(range(len(self._storages))), tuple(self._operators), device=self._device
        )

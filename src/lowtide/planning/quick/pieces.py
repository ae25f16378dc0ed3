"""What one node adds to a graph: its operators after the rewrites that look at it alone, and their costs.

Nodes of one form and shape share a piece, whatever their path. A piece names storages by *slots*: the node's operands,
its results, and then what rewrites have added.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.capture import trail
from lowtide.capture.paths import Form
from lowtide.capture.segment import Segment
from lowtide.core import structure as arrays
from lowtide.core.costs import ROOFLINES, Cost
from lowtide.core.graph import Graph, Operator, Phase, Storage, allocation_bytes
from lowtide.core.structure import Bytes
from lowtide.ir import kernels
from lowtide.ir.calls import (
    READ,
    Derived,
    KernelCall,
    Member,
    UpdateCall,
    View,
    layout_at,
    shared_view,
    views,
    with_views,
)
from lowtide.planning.families import scaled
from lowtide.planning.flat import operands_of
from lowtide.rewrite import rewrite_kernels
from lowtide.rewrite.overwrites import overwritable

DONATES, ALIKE, SLOTS = 1, 2, 4
"""An operand's word is its slot times `SLOTS`, plus whether the result may be written over it, and has its layout."""
_GROUPS, _LEAST_GROUP_BYTES = 8, 2**16
"""The updates of one `step()` run in about this many calls of the optimizer."""


@dataclass(eq=False)
class Piece:
    form: Form | None
    """None for a window."""
    operators: Sequence[Operator]
    sizes_bytes: Sequence[int]
    slots: Sequence[int]
    """By value, as the sizes are."""
    words: Bytes
    """How many operators and added storages it has, and those storages' sizes. Then for each operator: its flags, and
    four lists, each after its length: operands, other reads, writes and new storages."""
    costs: Sequence[Cost]
    origin: "Piece | None" = None
    """The measured one that its costs follow from, perhaps itself. None while they are estimates."""


def piece_at(segment: Segment, position: int, device: str) -> Piece:
    form = segment.paths.forms[segment.trail.rows[position, trail.FORM]]
    if isinstance(form.call, KernelCall):
        return _of_kernel(segment, position, form, form.call, device)
    slots = tuple(range(len(form.roles)))
    if isinstance(form.call, UpdateCall):
        operators, flags = list(_groups(form, form.call)), arrays.MOVABLE
    else:
        writes, flags = (
            tuple((slot, slot) for slot in _written(form)),
            arrays.ORDERED + arrays.READS * (form.target == READ),
        )
        operators = [
            Operator("", slots, (), writes, once=True, target=form.target, moved_bytes=form.sent_bytes, call=form.call)
        ]
    words = _joined([], [_words(each, flags, slots, device) for each in operators])
    costs = [Cost(0, measured=True)] if form.target == READ else _estimates(operators, device)
    piece = Piece(form, operators, [0] * len(slots), slots, words, costs)
    piece.origin = None if isinstance(form.call, UpdateCall) else piece
    return piece


def piece_of_graph(graph: Graph, known: Mapping[int, int], slot_count: int) -> Piece:
    """For several nodes. `known` has the slots of their own storages."""
    added = [at for at, storage in enumerate(graph.storages) if storage.added]
    by_storage = {**known, **{at: slot_count + place for place, at in enumerate(added)}}
    slots, operators = [by_storage.get(at, arrays.NONE) for at in graph.values], graph.operators
    words = [
        _words(each, arrays.ORDERED * each.once + arrays.READS * (each.target == READ), slots, graph.device)
        for each in operators
    ]
    joined = _joined([graph.storages[at].size_bytes for at in added], words)
    return Piece(None, operators, graph.sizes_bytes, slots, joined, _estimates(operators, graph.device))


def scaled_costs(old: Piece, new: Piece, device: str) -> list[Cost] | None:
    """None if it has outgrown the measurements."""
    if [each.target for each in old.operators] != [each.target for each in new.operators]:
        return None
    found = [
        scaled(cost, was, old.sizes_bytes, now, new.sizes_bytes, device)
        for cost, was, now in zip(old.costs, old.operators, new.operators, strict=True)
    ]
    return [cost for cost in found if cost] if all(found) else None


def _written(form: Form) -> list[int]:
    return [slot for slot, role in enumerate(form.roles) if role & trail.WRITTEN]


def _estimates(operators: Sequence[Operator], device: str) -> list[Cost]:
    return [Cost(ROOFLINES[device.partition(":")[0]].time_s(each)) for each in operators]


def _of_kernel(segment: Segment, position: int, form: Form, call: KernelCall, device: str) -> Piece:
    sizes, written = segment.paths.sizes.by_id[segment.trail.rows[position, trail.SIZES]], _written(form)
    count, has_statistics = len(form.roles), any(role & trail.STATISTICS for role in form.roles)
    call = with_views(
        replace(call, first_run_only=kernels.RUNNING_STATISTICS) if has_statistics else call,
        lambda view: shared_view(view.value, layout_at(view.slot, sizes.layouts), view.slot),
        sizes.extents,
        segment.coefficients_at(position),
    )
    spans = [abs(layout.start_bytes) + layout.span_bytes for layout in sizes.layouts[:count]]
    storages = tuple(Storage(allocation_bytes(each, device)) for each in (*spans, *sizes.made_bytes))
    kernel = Operator(
        *("kernel", tuple(range(count)), tuple(range(count, len(storages)))),
        writes=tuple((slot, len(storages) + at) for at, slot in enumerate(written)),
        once=form.has_effects,
        random=form.random,
        target=form.target,
        flops=sizes.flops,
        moved_bytes=sizes.moved_bytes,
        call=call,
    )
    sources = Operator("operands", makes=kernel.reads)
    graph = rewrite_kernels(Graph(storages, (*range(len(storages)), *written), (sources, kernel), device=device))
    flags, operators = arrays.ORDERED * (has_statistics or form.has_effects), graph.operators[1:]
    added = [storage.size_bytes for storage in graph.storages[len(storages) :]]
    words = _joined(added, [_words(each, flags, graph.values, device) for each in operators])
    return Piece(form, operators, graph.sizes_bytes, graph.values, words, _estimates(operators, device))


def _groups(form: Form, call: UpdateCall) -> Iterator[Operator]:
    """Neighbours among the parameters get their gradients at about the same time."""
    spans = [member.parameter.layout.span_bytes for member in call.members]
    most_bytes, group, group_bytes = max(_LEAST_GROUP_BYTES, sum(spans) / _GROUPS), list[Member](), 0
    for member, span_bytes, next_bytes in zip(call.members, spans, [*spans[1:], None], strict=True):
        group.append(member)
        if next_bytes is None or (group_bytes := group_bytes + span_bytes) + next_bytes > most_bytes:
            own = replace(call, members=tuple(group))
            state = [entry.operand for each in group for entry in form.state[each.number] if entry.operand is not None]
            reads = tuple(dict.fromkeys([*(view.value for view in views(own)), *state]))
            writes = tuple((slot, slot) for slot in reads if form.roles[slot] & trail.WRITTEN)
            moved_bytes = (len(reads) + len(writes)) * sum(spans[each.number] for each in group) // len(group)
            yield Operator(
                "",
                reads,
                (),
                writes,
                once=True,
                target=form.target,
                phase=Phase.UPDATE,
                moved_bytes=moved_bytes,
                call=own,
            )
            group, group_bytes = [], 0


def _words(operator: Operator, flags: int, slots: Sequence[int], device: str) -> list[int]:
    operands, call, made = operands_of(operator), operator.call, None
    donors: list[View] = []
    if isinstance(call, KernelCall) and operator.target in kernels.WRITERS and (made := call.results[0]):
        offered = (call.args[at] for at in overwritable(operator.target, call, device))
        is_tile = isinstance(made.slot, Derived)
        donors = [each for each in offered if isinstance(each, View) and isinstance(each.slot, Derived) == is_tile]
    lists = (
        [
            slots[view.value] * SLOTS
            + (made is not None and view.layout == made.layout) * (ALIKE + DONATES * (view in donors))
            for view in operands
        ],
        [slots[value] for value in sorted({*operator.reads} - {view.value for view in operands})],
        [slots[old] for old, _ in operator.writes],
        [slots[value] for value in operator.makes],
    )
    flags |= arrays.ONCE * operator.once + arrays.ORDERED * operator.random
    return [flags, *(word for each in lists for word in (len(each), *each))]


def _joined(added_bytes: Sequence[int], words: Sequence[Sequence[int]]) -> Bytes:
    return np.array([len(words), len(added_bytes), *added_bytes, *(word for each in words for word in each)], np.int64)

"""A segment's graph as arrays, straight from its trail: no object is made for any operator."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import numpy as np
import torch

from lowtide import private
from lowtide.capture import dataflow, trail
from lowtide.capture.segment import COUNTED_BYTES, Segment
from lowtide.capture.undo import KEPT_BYTES
from lowtide.core.costs import Cost
from lowtide.core.graph import Operator, Role, allocation_bytes
from lowtide.core.structure import MOVABLE, NONE, Bytes, Indices, among
from lowtide.ir.calls import READ, RELEASE, PythonCall, UpdateCall
from lowtide.planning.flat import FlatGraph
from lowtide.planning.quick.catalogue import Catalogue, Unmeasured
from lowtide.planning.quick.pieces import Piece, piece_at
from lowtide.planning.quick.stitch import Stitched, stitch
from lowtide.planning.quick.windows import Tiled
from lowtide.solve.quick import Demands
from lowtide.solve.quick.greedy import LEAST_S
from lowtide.solve.quick.lifetimes import live_bytes

ROLES = tuple(Role)
_RELEASE = Operator("", once=True, target=RELEASE, call=PythonCall()), Cost(0, measured=True)


@dataclass(frozen=True)
class Draft:
    graph: FlatGraph
    pieces: Sequence[Piece]
    examples_at: Indices
    """By piece, a node that has it. The pieces of the windows come last, and have none."""
    tiled: Sequence[Tiled]
    roles: Indices
    """By storage, a place in `ROLES`; `NONE` for one that the step makes."""
    counted: Indices
    """The numbers of the storages whose sizes it depends on."""

    def unmeasured(self, segment: Segment) -> list[Unmeasured]:
        nodes = zip(self.examples_at.tolist(), self.pieces, strict=False)
        found = [
            Unmeasured(piece, piece_at(segment, at, self.graph.device), segment.trail.operands(at))
            for at, piece in sorted(nodes, key=itemgetter(0))
            if not piece.origin
        ]
        windows = {each.cut.piece: each.window for each in self.tiled if not each.cut.piece.origin}
        return found + [
            Unmeasured(piece, piece, [code // trail.ROLES for code in window.inputs])
            for piece, window in windows.items()
        ]

    def with_present_costs(self) -> "Draft":
        costs = [*(cost for piece in self.pieces for cost in piece.costs), _RELEASE[1]]
        return replace(self, graph=replace(self.graph, costs=costs))

    @cached_property
    def demands(self) -> Demands:
        """On a GPU, to repeat a tiny kernel costs its launch."""
        graph = self.graph
        workspaces_bytes = np.array([cost.workspace_bytes for cost in graph.costs], np.int64)
        times_s = np.array([max(cost.rerun_s, cost.launch_s, LEAST_S) for cost in graph.costs])
        return Demands(graph.structure, graph.sizes_bytes, workspaces_bytes[graph.kinds], times_s[graph.kinds])


def draft_of(
    segment: Segment,
    catalogue: Catalogue,
    part: Indices | None,
    kept: Collection[int],
    other_bytes: int,
    tiled: Sequence[Tiled] = (),
) -> Draft | None:
    """For the whole segment, or for these of its nodes. `kept` must last, and `other_bytes` are on the device too.

    None if a batch norm's statistics have other uses, which only `capture.builder` knows how to order.
    """
    if len(segment.flow.having(dataflow.VERSIONED_STATISTICS)):
        return None
    device, watched, sizes_bytes = device_of(segment), segment.watched(), segment.sizes_bytes()
    positions = _in_running_order(segment, sizes_bytes) if part is None else part
    is_whole = np.ones(len(segment.trail.rows), np.bool_)
    for each in tiled:
        is_whole[each.window.positions] = False
    pieces, examples_at, chosen = catalogue.pieces(segment, positions[is_whole[positions]], device)
    choices = np.full(len(positions), NONE, np.int32)
    choices[is_whole[positions]] = chosen
    for each in tiled:
        choices[positions == each.window.positions.start] = len(pieces)
        pieces.append(each.cut.piece)
    positions, choices = positions[choices != NONE], choices[choices != NONE]
    roles, counted = np.full(len(sizes_bytes) + 1, ROLES.index(Role.INPUT), np.int32), np.fromiter(watched, np.int32)
    roles[counted] = [ROLES.index(each.role) for each in watched.values()]
    sizes_bytes[counted] = np.maximum(sizes_bytes[counted], [each.size_bytes for each in watched.values()])
    unit_bytes = allocation_bytes(1, device)
    sizes_bytes = -(-sizes_bytes // unit_bytes) * unit_bytes
    released, gone = _released(segment)
    if part is None and released:
        places = np.searchsorted(np.maximum.accumulate(positions), list(released), "right")
        positions, choices = np.insert(positions, places, list(released)), np.insert(choices, places, NONE)
    idle: list[list[int]] = [*([] for _ in ROLES), *(released.values() if part is None else ())]
    turns = np.where(choices < len(examples_at), positions, choices - len(examples_at) + len(is_whole)).astype(np.int32)
    found = stitch(segment, turns, pieces, choices, sizes_bytes, len(idle), [each.window for each in tiled])
    for at, each in enumerate(tiled, len(is_whole)):
        found.positions[found.positions == at] = list(map(each.links.position, each.cut.tiled.operators))

    structure, numbers = found.structure, found.numbers
    is_held = among(structure.storages[structure.producers == NONE], len(numbers))
    is_idle = np.zeros(len(roles), np.bool_)
    is_idle[counted], is_idle[numbers], is_idle[gone] = True, False, False
    np.add.at(found.sizes_bytes, roles[:-1][is_idle[:-1]], sizes_bytes[is_idle[:-1]])
    found.sizes_bytes[len(ROLES) : len(idle)] = [sizes_bytes[each].sum() for each in idle[len(ROLES) :]]
    found.sizes_bytes[ROLES.index(Role.BUFFER)] += other_bytes
    if part is None:
        found.sizes_bytes[ROLES.index(Role.OPTIMIZER_STATE)] += _idle_state_bytes(segment, numbers, roles, unit_bytes)
    _widen_viewed(segment, found, is_held & ~among(counted, len(roles))[numbers])
    lasts = is_held | among(list(kept), len(roles))[numbers]
    lasts[len(ROLES) : len(idle)] = False
    structure.is_output[:] = lasts[structure.storages]
    structure.is_output[structure.sources[structure.sources != NONE]] = False

    examples = [*(each for piece in pieces for each in piece.operators), _RELEASE[0]]
    releases = dict(zip(np.flatnonzero(found.kinds == len(examples) - 1).tolist(), idle[len(ROLES) :], strict=True))
    graph = FlatGraph(structure, found.sizes_bytes, numbers, examples, (), *found[1:5], releases, device)
    own_roles = np.where(is_held, roles[numbers], NONE)
    own_roles[: len(idle)] = [*range(len(ROLES)), *(roles[each[0]] for each in idle[len(ROLES) :])]
    return Draft(
        graph, pieces, examples_at, tiled, own_roles, np.append(counted, numbers[numbers != NONE])
    ).with_present_costs()


def device_of(segment: Segment) -> str:
    return "cpu" if segment.paths.gpu is None else f"cuda:{segment.paths.gpu}"


def state_bytes(segment: Segment) -> int:
    """That of the optimizers."""
    return _idle_state_bytes(segment, np.zeros(0, np.int32), None, allocation_bytes(1, device_of(segment)))


def eager_ends(segment: Segment, graph: FlatGraph) -> Indices:
    """By storage, the last operator during which eager holds it, if the step makes it."""
    deaths, issued = (
        np.full(segment.tracker.cursor()[1] + 1, segment.position, np.int32),
        np.maximum.accumulate(graph.positions),
    )
    pairs = np.array(segment.tracker.deaths(), np.int32).reshape(-1, 2)[::-1]
    deaths[pairs[:, 0]] = pairs[:, 1]
    return (np.searchsorted(issued, deaths[graph.numbers], "right") - 1).astype(np.int32)


def eager_peak_bytes(draft: Draft, ends: Indices) -> int:
    """As `core.simulate` has it. Eager updates one parameter at a time."""
    graph, structure, count = draft.graph, draft.graph.structure, len(draft.graph.kinds)
    first, last = np.full(len(ends), count, np.int32), np.where(draft.roles == NONE, ends, -1).astype(np.int32)
    np.minimum.at(first, structure.storages, structure.producers)
    readers = np.repeat(np.arange(count, dtype=np.int32), np.diff(structure.read_starts))
    np.maximum.at(last, structure.storages[structure.reads], readers)
    last[structure.storages[structure.is_output]] = count
    live = live_bytes(
        first, np.maximum(first, last), graph.sizes_bytes * ((graph.numbers != NONE) | (draft.roles != NONE)), count
    )
    shares = [len(each.call.members) if isinstance(each.call, UpdateCall) else 1 for each in graph.examples]
    live[1:-1] += draft.demands.workspaces_bytes // np.where(
        structure.flags & MOVABLE, np.array(shares)[graph.kinds], 1
    )
    return int(live.max())


def _in_running_order(segment: Segment, sizes_bytes: Bytes) -> Indices:
    """As `rewrite.reads` has it: the Python cannot wait for a read that waits for its end, or had better not."""
    rows, flow = segment.trail.rows, segment.flow
    positions, forms = np.arange(1, len(rows), dtype=np.int32), segment.paths.forms
    writes = flow.having(dataflow.COMMITS | dataflow.WRITES_OUTSIDE)
    later = rows[writes[0] if len(writes) else len(rows) :, trail.FORM]
    reading = [number for number in np.unique(later).tolist() if forms[number].target == READ]
    if not reading:
        return positions
    reads, commits = positions[np.isin(rows[1:, trail.FORM], reading)], flow.having(dataflow.COMMITS)
    is_early = flow.with_what_they_need(reads)[1:] | (positions < (commits[0] if len(commits) else len(rows)))
    turns = np.where(is_early, positions, positions + len(rows)).astype(np.float64)
    nodes = segment.nodes(writes[is_early[writes - 1]])
    large = (node.position for node in nodes if any(sizes_bytes[n] > KEPT_BYTES for n in node.having(trail.WRITTEN)))
    if first := next(large, 0):
        versions = np.maximum(flow.makers, flow.written_at)
        for read in reads[reads > first].tolist():
            if (versions[segment.trail.operands(read)] >= first).any():
                break
            turns[read - 1] = first - 0.5
    return positions[np.argsort(turns, kind="stable")]


def _released(segment: Segment) -> tuple[dict[int, list[int]], list[int]]:
    """By position, in order, the storages from outside that the Python has let go of unused; and all of those."""
    released = defaultdict[int, list[int]](list)
    if unused := segment.watched().keys() - segment.collect_outside().keys() - set(segment.tracker.alive()):
        deaths = segment.deaths()
        for number in unused & deaths.keys():
            released[deaths[number]].append(number)
    return dict(sorted(released.items())), [number for numbers in released.values() for number in numbers]


def _idle_state_bytes(segment: Segment, used: Indices, roles: Indices | None, unit_bytes: int) -> int:
    """The optimizers' state that is in none of these storages. Those that it is in get their role."""
    tensors = [
        each for each in segment.declared.optimizer_tensors() if each.layout is torch.strided and not each.is_nested
    ]
    numbers, sizes_bytes = (
        np.array(segment.tracker.find_all(tensors), np.int32),
        np.array([each.nbytes for each in tensors], np.int64),
    )
    is_used = np.isin(numbers, used[used != NONE])
    if roles is not None:
        roles[numbers[is_used]] = ROLES.index(Role.OPTIMIZER_STATE)
    return int((-(-sizes_bytes[~is_used] // unit_bytes)).sum()) * unit_bytes


def _widen_viewed(segment: Segment, found: Stitched, is_unwatched: np.ndarray) -> None:
    """The views of a storage from outside may lie side by side, as the slices of a batch do."""
    most_bytes, outside = found.sizes_bytes * (1 + found.view_counts), segment.collect_outside()
    for storage in np.flatnonzero(is_unwatched & (found.view_counts > 0) & (found.numbers != NONE)).tolist():
        if most_bytes[storage] > COUNTED_BYTES // 16 and (tensor := outside.get(found.numbers[storage])) is not None:
            whole_bytes = allocation_bytes(private.storage_of(tensor).nbytes(), device_of(segment))
            found.sizes_bytes[storage] = min(most_bytes[storage], whole_bytes)

"""Graphs that differ only in their sizes, such as those of batches of other lengths.

A schedule for one is valid for all of them, and their costs follow from the measured ones. Workspaces err high.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lowtide.core.costs import ROOFLINES, Cost, Costs, Request
from lowtide.core.graph import Graph, Operator, allocation_bytes
from lowtide.core.plan import Instruction
from lowtide.device.arena import SCALAR_BYTES
from lowtide.ir.calls import cost_key, views
from lowtide.measure import allocations
from lowtide.planning.store import digest

MAX_GROWTH = 3.0
"""A kernel with a workspace is measured again once its tensors are this many times as large."""
_MAX_SCHEDULES = 4


def structure_of(graph: Graph) -> str:
    """Equal for graphs of one family. Storages that no operator uses are left out."""
    outputs, places = set(graph.outputs), {storage: place for place, storage in enumerate(_used(graph))}
    return digest(
        graph.device,
        [
            (
                cost_key(op.target, op.call, sizes=False),
                [(places[graph.values[v]], graph.producers.get(v), v == op.overwrites, v in outputs) for v in op.reads],
                [value in outputs for value in op.results],
                *(op.once, op.random, op.after),
            )
            for op in graph.operators
        ],
    )


class Family:
    def __init__(self, graph: Graph, costs: Costs) -> None:
        self.schedules: list[Sequence[Instruction]] = []
        """The latest first."""
        self.solved_bytes = 0
        """Eager's peak for the graph that the latest schedule was made for."""
        self._first_sizes = [graph.storages[at].size_bytes for at in _used(graph)]
        self._powers: dict[int, int] = {}
        """For each size that has varied, the power of the batch's size that it follows: two for attention's mask."""
        self.note_costs(graph, costs)

    def note_costs(self, graph: Graph, costs: Costs) -> None:
        self._measured, self._costs = graph, costs

    def note_schedule(self, instructions: Sequence[Instruction], eager_peak_bytes: int) -> None:
        if instructions not in self.schedules:
            self.schedules, self.solved_bytes = [instructions, *self.schedules][:_MAX_SCHEDULES], eager_peak_bytes

    def costs_for(self, graph: Graph) -> Costs | None:
        """None if it has outgrown the measurements."""
        found, old_bytes = [], self._measured.sizes_bytes
        for old, new, cost in zip(self._measured.operators, graph.operators, self._costs.operators, strict=True):
            if (own := scaled(cost, old, old_bytes, new, graph.sizes_bytes, graph.device)) is None:
                return None
            found.append(own)
        return replace(self._costs, graph_digest=graph.digest, operators=tuple(found))

    def with_headroom(self, graph: Graph, costs: Costs, factor: float) -> tuple[Graph, Costs]:
        """With each size that has ever varied this many times as large, so that its plan serves larger batches too."""
        used = _used(graph)
        now = {n: graph.storages[at].size_bytes for n, at in enumerate(used)}
        changes = {n: abs(math.log((now[n] or 1) / (first or 1))) for n, first in enumerate(self._first_sizes)}
        if changes := {n: change for n, change in changes.items() if change}:
            usual = statistics.median(changes.values())
            self._powers |= {n: max(self._powers.get(n, 1), 1 + (each > 1.7 * usual)) for n, each in changes.items()}
        if factor == 1 or not self._powers:
            return graph, costs
        storages, varying = list(graph.storages), {used[n]: power for n, power in self._powers.items()}
        for at, power in varying.items():
            size_bytes = allocation_bytes(int(storages[at].size_bytes * factor**power), graph.device)
            storages[at] = replace(storages[at], size_bytes=size_bytes)
        roomy = replace(graph, storages=tuple(storages))
        operators = [
            _resized(cost, _made(graph, op), _made(roomy, op), factor, graph.device)
            if any(graph.values[value] in varying for value in op.reads + op.makes)
            else cost
            for op, cost in zip(graph.operators, costs.operators, strict=True)
        ]
        return roomy, replace(costs, graph_digest=roomy.digest, operators=tuple(operators))


def scaled(
    cost: Cost, old: Operator, old_bytes: Sequence[int], new: Operator, new_bytes: Sequence[int], device: str
) -> Cost | None:
    """One operator's cost at other sizes, which are by value. None if it has outgrown the measurement."""
    was, now = [old_bytes[value] for value in old.makes], [new_bytes[value] for value in new.makes]
    if old.moved_bytes == new.moved_bytes and was == now:
        return cost
    growth = _growth(old, new) if cost.workspace_bytes or len(cost.requests) > len(cost.result_requests) else 1.0
    if growth > MAX_GROWTH and has_temporaries(cost):
        return None
    roofline = ROOFLINES[device.partition(":")[0]]
    ratio = roofline.time_s(new) / roofline.time_s(old)
    cost = replace(cost, time_s=cost.time_s * ratio, shortcut_s=cost.shortcut_s and cost.shortcut_s * ratio)
    return _resized(cost, was, now, growth, device)


def has_temporaries(cost: Cost) -> bool:
    """Apart from single numbers."""
    results = cost.result_requests
    return any(each.size_bytes > SCALAR_BYTES for at, each in enumerate(cost.requests) if at not in results)


def _used(graph: Graph) -> list[int]:
    """The storages in order of first use, which is the same throughout a family."""
    return list(dict.fromkeys(graph.values[value] for op in graph.operators for value in op.reads + op.makes))


def _made(graph: Graph, operator: Operator) -> list[int]:
    return [graph.sizes_bytes[value] for value in operator.makes]


def _growth(old: Operator, new: Operator) -> float:
    pairs = zip(views(old.call), views(new.call), strict=True)
    return max((math.prod(now.layout.shape) / max(1, math.prod(was.layout.shape)) for was, now in pairs), default=1.0)


def _resized(cost: Cost, old_bytes: Sequence[int], new_bytes: Sequence[int], growth: float, device: str) -> Cost:
    """Results get their new sizes, and so does a temporary as large as one. Others grow, and never shrink."""
    growth, results, resized = max(1.0, growth), cost.result_requests, dict(zip(old_bytes, new_bytes, strict=True))
    aligned = partial(allocations.aligned, device=device)
    placed = [(at, r) for at, r in enumerate(cost.requests) if at not in results and r.offset_bytes is not None]
    starts: dict[int | None, int] = {}
    end_bytes = 0
    for room in dict.fromkeys([None, *(request.result for _, request in placed)]):  # borrowed bytes may be gone
        starts[room] = end_bytes
        end_bytes += aligned(max((_end_bytes(r) for _, r in placed if r.result == room), default=0))
    offsets = {at: starts[request.result] + (request.offset_bytes or 0) for at, request in placed}
    ranks = {offset: rank for rank, offset in enumerate(sorted(set(offsets.values())))}
    requests = list(cost.requests)
    for at in results:
        requests[at] = replace(requests[at], size_bytes=new_bytes[requests[at].result or 0])
    for at, request in placed:  # each rank is a unit of alignment, so that rounding cannot make two overlap
        size_bytes = request.size_bytes if request.size_bytes <= SCALAR_BYTES else int(request.size_bytes * growth)
        offset_bytes = aligned(int(offsets[at] * growth)) + aligned(1) * ranks[offsets[at]]
        requests[at] = Request(resized.get(request.size_bytes, size_bytes), None, offset_bytes)
    own_bytes = aligned(max((_end_bytes(r) for _, r in placed if r.result is None), default=0))
    needed_bytes = aligned(max((_end_bytes(requests[at]) for at, _ in placed), default=0))
    unplaced_bytes = aligned(int((cost.workspace_bytes - own_bytes) * growth))
    return replace(cost, workspace_bytes=needed_bytes + unplaced_bytes, requests=tuple(requests))


def _end_bytes(request: Request) -> int:
    return (request.offset_bytes or 0) + request.size_bytes

"""A checked plan as code, for one path of a step and for all sizes up to its own: the unit that is kept and run."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lowtide.capture.builder import Links
from lowtide.capture.paths import Node
from lowtide.core.describe import Summary, describe
from lowtide.core.graph import Graph, Tiling, allocation_bytes
from lowtide.core.plan import Action, Plan
from lowtide.core.simulate import eager_plan, spill_store_bytes, with_instructions
from lowtide.device.arena import Arena
from lowtide.device.find import require_device
from lowtide.device.interface import Device
from lowtide.ir.calls import UpdateCall
from lowtide.planning.request import Outcome
from lowtide.rewrite.recipes import before_fusion
from lowtide.runtime.fusion import FusionGuard
from lowtide.runtime.lowering import lower
from lowtide.runtime.scripts import Scripts
from lowtide.runtime.source import compile_plan
from lowtide.runtime.tiles import TileGuard

_SNUG = 0.8
"""A plan that costs time serves only a call whose tensors are this share of what it has room for."""
_NEGLIGIBLE_ROOM = 0.02
_UNLIMITED = 2**60


class Program:
    def __init__(
        self, graph: Graph, planned: Outcome, links: Links, nodes: Sequence[Node], sizes_bytes: np.ndarray
    ) -> None:
        """`graph` and `sizes_bytes` are those of the present call. The plan may have room for larger ones."""
        self._planned, self.links, self.nodes = _figures_of(planned), links, {node.position: node for node in nodes}
        self.promise_bytes, self.overhead = planned.plan.promise_bytes, planned.plan.overhead
        self._repeats = len(planned.plan.instructions) > len(planned.graph.operators)
        self._room_bytes = np.full(len(sizes_bytes), _UNLIMITED)
        for at in links.numbers.keys() & planned.graph.values:  # the others are in tiles
            planned_bytes, own_bytes = planned.graph.storages[at].size_bytes, graph.storages[at].size_bytes
            number = links.numbers[at]
            self._room_bytes[number] = int(sizes_bytes[number]) * max(1, planned_bytes) // max(1, own_bytes)
        self._sizes_bytes = sizes_bytes
        self._rooms_bytes = {position: planned.graph.storages[at].size_bytes for position, at in links.rooms.items()}
        tiling = planned.graph.tiling or Tiling()
        self.tiles = TileGuard(graph, planned.graph, links) if tiling.cuts or tiling.narrowings else None
        self.fusions = FusionGuard(before_fusion(graph, tiling), tiling.fusions, links) if tiling.fusions else None
        self.trial_bytes = self.promise_bytes - planned.graph.resident_bytes
        self.device = require_device(graph.device)
        self.arena = _arena_for(planned.plan, self.device)
        self.output_bytes = (
            sum(planned.graph.sizes_bytes[v] for v in planned.graph.outputs) - planned.graph.resident_bytes
        )
        lowering = lower(planned, links, self.device.asynchronous)
        self.arena_bytes, self.carried_bytes = lowering.arena_bytes, lowering.carried_bytes
        self.spill_bytes = spill_store_bytes(planned.graph, planned.plan.instructions)
        self.scripts = Scripts(self.arena)
        self.function, self.source = compile_plan(lowering, self.scripts)
        self.coefficients = {node.position: node.coefficients for node in nodes if node.coefficients}
        self.made = frozenset(lowering.outputs)
        """The numbers of the storages that it leaves."""
        self.update_count = sum(len(node.call.members) for node in nodes if isinstance(node.call, UpdateCall))
        signatures = "".join(node.communication for node in nodes)
        self.collectives = signatures and hashlib.sha256(signatures.encode()).hexdigest()[:16]
        """Equal on ranks whose calls communicate alike; empty if this one does not communicate."""

    def passes_through(self, node: Node) -> bool:
        return self.nodes.get(node.position) is node

    def has_room_for(self, sizes_bytes: np.ndarray) -> bool:
        """The sizes may be those of a call that has not ended."""
        count = min(len(sizes_bytes), len(self._room_bytes))
        return bool((sizes_bytes[:count] <= self._room_bytes[:count]).all())

    def leaves_room(self, rooms_bytes: dict[int, int]) -> bool:
        """For the operators that run at once, by the positions of their reads."""
        return all(size_bytes <= self._rooms_bytes.get(at, 0) for at, size_bytes in rooms_bytes.items())

    def suits(self, sizes_bytes: np.ndarray) -> bool:
        """Whether it has room, and repeats no work that a much smaller call could do without."""
        if not self._repeats or not self.has_room_for(sizes_bytes):
            return self.has_room_for(sizes_bytes)
        count = min(len(sizes_bytes), len(self._room_bytes))
        counted = self._room_bytes[:count] < _UNLIMITED
        sizes, room = sizes_bytes[:count][counted], self._room_bytes[:count][counted]
        spare_bytes = (room - sizes).sum()
        if sizes.sum() >= self._sizes_bytes[:count][counted].sum():
            return True
        return bool(spare_bytes <= max((1 - _SNUG) * room[sizes < room].sum(), _NEGLIGIBLE_ROOM * room.sum()))

    def covers(self, other: "Program") -> bool:
        """Whether it serves every call of the other's as well."""
        is_general = not (self._repeats or self.tiles or self.fusions) and self.leaves_room(other._rooms_bytes)
        return is_general and bool((self._room_bytes >= other._room_bytes).all())

    def summary(self, sizes_bytes: np.ndarray, budget_bytes: int | None) -> Summary:
        """For a call of these sizes. Its promise is the whole plan's."""
        graph, costs, plan = self._planned.graph, self._planned.costs, self._planned.plan
        apart = self._planned.ungrouped or self._planned
        if self._planned.measured and np.array_equal(sizes_bytes, self._sizes_bytes):
            return describe(graph, costs, plan, budget_bytes, has_run=True)
        own = {at: n for at, n in self.links.numbers.items() if self._room_bytes[n] < _UNLIMITED}
        shares = {at: sizes_bytes[n] / max(1, self._room_bytes[n]) for at, n in own.items()}
        usual = float(np.median([share for share in shares.values() if 0 < share < 1] or [1]))
        shares |= {at: usual for at, storage in enumerate(graph.storages) if storage.added}

        def resized(roomy: Graph) -> Graph:
            sizes = [round(storage.size_bytes * shares.get(at, 1)) for at, storage in enumerate(roomy.storages)]
            pairs = zip(roomy.storages, sizes, strict=True)
            return replace(
                roomy, storages=tuple(replace(s, size_bytes=allocation_bytes(n, roomy.device)) for s, n in pairs)
            )

        graph, eager_peak_bytes = resized(graph), eager_plan(resized(apart.graph), apart.costs).eager_peak_bytes
        if graph.tiling:  # its figure is that of the call that was planned
            made = [n for at, n in self.links.numbers.items() if at not in graph.held_storages]
            growth = sizes_bytes[made].sum() / max(1, self._sizes_bytes[made].sum())
            eager_peak_bytes = round(graph.resident_bytes + growth * (eager_peak_bytes - graph.resident_bytes))
        actual = replace(
            with_instructions(graph, costs, plan, plan.instructions),
            eager_peak_bytes=eager_peak_bytes,
            arena_peak_bytes=plan.arena_peak_bytes,
            order_bound_bytes=0,
        )
        estimated = replace(costs, operators=tuple(replace(cost, measured=False) for cost in costs.operators))
        return describe(graph, estimated, actual, budget_bytes, has_run=True)


def _arena_for(plan: Plan, device: Device) -> Arena | None:
    """One block is of no use to a plan that counts on releasing pages, or that moves state in and out."""
    arena = device.arena() if plan.arena_peak_bytes is not None else None
    is_steady = all(
        each.action is Action.RUN and each.release_to is None and not each.holes for each in plan.instructions
    )
    return arena if arena and (arena.has_pages or is_steady) else None


def _figures_of(planned: Outcome) -> Outcome:
    """Only what a summary needs, since a step keeps many programs."""
    graph = replace(planned.graph, operators=tuple(replace(each, call=None) for each in planned.graph.operators))
    costs = replace(planned.costs, operators=tuple(replace(cost, requests=()) for cost in planned.costs.operators))
    apart = planned.ungrouped and _figures_of(replace(planned.ungrouped, plan=planned.plan))
    return replace(planned, graph=graph, costs=costs, ungrouped=apart)

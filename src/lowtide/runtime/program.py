"""A checked plan as a table, for one path of a step and for all sizes up to its own: the unit that is kept and run."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lowtide.capture import trail
from lowtide.capture.builder import Links
from lowtide.capture.paths import Form, Place
from lowtide.capture.residence import Resident
from lowtide.capture.segment import Segment
from lowtide.core.plan import Plan
from lowtide.core.structure import COMMITS, NONE, RUN, SPILL, ArrayPlan, among
from lowtide.device.arena import Arena
from lowtide.device.find import require_device
from lowtide.device.interface import Device
from lowtide.ir.calls import UpdateCall
from lowtide.planning.flat import FlatGraph
from lowtide.planning.quick.result import QuickPlan
from lowtide.planning.request import Outcome
from lowtide.runtime.fusion import FusionGuard
from lowtide.runtime.gathers import planned_turns
from lowtide.runtime.lowering import TemplateOf, lower
from lowtide.runtime.ordering import check_transfers
from lowtide.runtime.tiles import TileGuard

_SNUG = 0.8
"""A plan that costs time serves only a call whose tensors are this share of what it has room for."""
_NEGLIGIBLE_ROOM = 0.02
UNLIMITED = 2**60


@dataclass(frozen=True)
class Origin:
    """What a program keeps of its planning."""

    figures: Plan
    outcome: Callable[[], Outcome]
    """Its graph needs no calls."""
    size_bytes: int
    """About what that takes."""
    room_bytes: np.ndarray
    """By number, the most that each storage may take."""
    links: Links = field(default_factory=Links)
    tiles: TileGuard | None = None
    fusions: FusionGuard | None = None
    quick: QuickPlan | None = None
    residents: Mapping[int, Resident] = field(default_factory=dict)
    """For each storage that has a home."""
    streamed: tuple[int, ...] = ()


class Program:
    def __init__(
        self, segment: Segment, graph: FlatGraph, plan: ArrayPlan, origin: Origin, template_of: TemplateOf
    ) -> None:
        """The plan may have room for larger sizes than the segment's."""
        self.origin, self.tiles, self.fusions, self.numbers = origin, origin.tiles, origin.fusions, graph.numbers
        self.trail, self.sizes_bytes = segment.trail.copy(), segment.sizes_bytes()
        self._forms, self._places = segment.paths.forms, segment.paths.places
        self.promise_bytes, self.overhead = origin.figures.promise_bytes, origin.figures.overhead
        self.saving_s = 0.0
        """What a search is predicted to take off each call, if the plan is a quick one."""
        self._repeats, self._rooms_bytes = len(plan.schedule.indices) > len(graph.kinds), dict(segment.rooms)
        self.device = require_device(graph.device)
        self.arena = _arena_for(plan, self.device)
        self.table = table = lower(graph, plan, template_of)
        if (plan.schedule.actions != RUN).any():
            check_transfers(graph.structure, plan.schedule, table)
        self.arena_bytes, self.carried_bytes = table.arena_bytes, table.carried_bytes
        structure, resident_bytes = graph.structure, graph.resident_bytes
        self.trial_bytes = self.promise_bytes - resident_bytes
        self.eager_work_bytes = origin.figures.eager_peak_bytes - resident_bytes
        """What eager needs beside the state."""
        self.output_bytes = int(graph.sizes_bytes[structure.storages[structure.is_output]].sum()) - resident_bytes
        self.spill_bytes = _spill_bytes(graph, plan)
        self.committed = _committed(graph)
        """The numbers of the storages from outside that it writes when it commits."""
        commits = among(graph.positions[structure.flags & COMMITS > 0], len(self.trail.rows))
        forms = [self._forms[at] for at in self.trail.rows[commits, trail.FORM].tolist()]
        self.update_count = sum(len(form.call.members) for form in forms if isinstance(form.call, UpdateCall))
        self.turns = planned_turns(graph, plan.schedule, segment.ahead_bytes, bool(self.arena)) if segment.turns else []
        signatures = "".join(form.communication for form in forms)
        self.collectives = signatures and hashlib.sha256(signatures.encode()).hexdigest()[:16]
        """Equal on ranks whose calls communicate alike; empty if this one does not communicate."""

    @cached_property
    def size_bytes(self) -> int:
        own = self.trail.codes, self.trail.rows, self.sizes_bytes, self.origin.room_bytes
        return self.table.size_bytes + self.origin.size_bytes + sum(each.nbytes for each in own)

    @property
    def forms(self) -> list[Form]:
        """Each once."""
        return [self._forms[at] for at in np.unique(self.trail.rows[1:, trail.FORM]).tolist()]

    def form_at(self, position: int) -> Form:
        return self._forms[self.trail.rows[position, trail.FORM]]

    def place_at(self, position: int) -> Place:
        return self._places[self.trail.rows[position, trail.PLACE]] if position else Place()

    def has_room_for(self, sizes_bytes: np.ndarray) -> bool:
        """The sizes may be those of a call that has not ended."""
        count = min(len(sizes_bytes), len(self.origin.room_bytes))
        return bool((sizes_bytes[:count] <= self.origin.room_bytes[:count]).all())

    def leaves_room(self, rooms_bytes: Mapping[int, int]) -> bool:
        """For the operators that run at once, by the positions of their reads."""
        return all(size_bytes <= self._rooms_bytes.get(at, 0) for at, size_bytes in rooms_bytes.items())

    def suits(self, sizes_bytes: np.ndarray) -> bool:
        """Whether it has room, and repeats no work that a much smaller call could do without."""
        if not self._repeats or not self.has_room_for(sizes_bytes):
            return self.has_room_for(sizes_bytes)
        count = min(len(sizes_bytes), len(self.origin.room_bytes))
        counted = self.origin.room_bytes[:count] < UNLIMITED
        sizes, room = sizes_bytes[:count][counted], self.origin.room_bytes[:count][counted]
        spare_bytes = (room - sizes).sum()
        if sizes.sum() >= self.sizes_bytes[:count][counted].sum():
            return True
        return bool(spare_bytes <= max((1 - _SNUG) * room[sizes < room].sum(), _NEGLIGIBLE_ROOM * room.sum()))

    def covers(self, other: "Program") -> bool:
        """Whether it serves every call of the other's as well."""
        is_general = not (self._repeats or self.tiles or self.fusions) and self.leaves_room(other._rooms_bytes)
        return (
            is_general
            and len(self.sizes_bytes) == len(other.sizes_bytes)
            and self.has_room_for(other.origin.room_bytes)
        )


def _arena_for(plan: ArrayPlan, device: Device) -> Arena | None:
    """One block is of no use to a plan that counts on releasing pages, or that moves state in and out."""
    arena = device.arena() if plan.arena_peak_bytes is not None else None
    is_steady = (plan.schedule.actions == RUN).all() and (plan.releases == NONE).all() and not plan.holes
    return arena if arena and (arena.has_pages or is_steady) else None


def _spill_bytes(graph: FlatGraph, plan: ArrayPlan) -> int:
    """As `core.simulate.spill_store_bytes`."""
    structure, spilled = graph.structure, set(plan.schedule.indices[plan.schedule.actions == SPILL].tolist())
    spilled = {value for value in spilled - graph.bound_home if not _is_homed_state(graph, structure.storages[value])}
    places = {
        (structure.storages[value], None if graph.is_held[structure.storages[value]] else value) for value in spilled
    }
    return int(sum(graph.sizes_bytes[storage] for storage, _ in places))


def _is_homed_state(graph: FlatGraph, storage: int) -> bool:
    return storage in graph.away and bool(graph.is_held[storage])


def _committed(graph: FlatGraph) -> np.ndarray:
    structure = graph.structure
    written = (structure.sources != NONE) & (np.append(structure.flags, 0)[structure.producers] & COMMITS > 0)
    numbers = graph.numbers[among(structure.storages[written], len(graph.numbers)) & graph.is_held]
    return np.sort(numbers[numbers != NONE])

"""Turns a path's nodes into a graph, exactly as eager would run them. Rewrites come afterwards."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import torch
from torch.optim import Optimizer

from lowtide.capture.dataflow import COMMITS, VERSIONED_STATISTICS
from lowtide.capture.segment import Node, Segment
from lowtide.capture.state import state_of
from lowtide.capture.tracker import can_move, is_plain
from lowtide.capture.trail import STATISTICS, WRITTEN
from lowtide.capture.undo import KEPT_BYTES
from lowtide.core.graph import ALIGNMENTS_BYTES, ASSUMED_GPU, Graph, Operator, Phase, Role, Storage, allocation_bytes
from lowtide.ir import kernels
from lowtide.ir.calls import RELEASE, KernelCall, Layout, PythonCall, UpdateCall, View, layout_at, views, with_views
from lowtide.ir.tensors import layout_of


class StateSlot(NamedTuple):
    """Where one tensor of optimizer state is found. It does not exist before the first update."""

    optimizer: Optimizer
    parameter: torch.Tensor
    key: str


@dataclass
class Links:
    """How a graph connects to the calls that take its path. Operators are named by their stable ids."""

    positions: dict[str, int] = field(default_factory=dict)
    """The node that issued each operator."""
    commits: set[str] = field(default_factory=set)
    large_writes: set[str] = field(default_factory=set)
    """Harmless writes that are too large to copy at every call, so they wait for as long as they can."""
    numbers: dict[int, int] = field(default_factory=dict)
    """For each of the graph's storages that a call knows, its number there."""
    bases: dict[int, Layout] = field(default_factory=dict)
    """For each storage from outside that is used, the layout of the tensor that a call brings."""
    owners: dict[int, int | StateSlot] = field(default_factory=dict)
    """For each storage that may be spilled between operators: the place of its parameter, or its slot."""

    def position(self, operator: Operator) -> int:
        return self.positions[origin(operator.name)]


def origin(name: str | int) -> str:
    """A rewrite names what it makes of `mm.7` `mm.7/part`."""
    return str(name).partition("/")[0]


def build_graph(
    segment: Segment, nodes: Sequence[Node], kept: Collection[int], name: str, assumed_gpu: bool = False
) -> tuple[Graph, Links]:
    """`nodes` are the segment's path, or a part of it. `kept` are the storages that they make and that must last."""
    builder = _Builder(segment, nodes, assumed_gpu)
    alive, deaths = set(segment.tracker.alive()), segment.deaths()
    released = defaultdict(list)
    for number in builder.watched.keys() - segment.collect_outside().keys() - alive:
        if number in deaths:
            released[deaths[number]].append(number)
    whole = len(nodes) == segment.position
    for node in [None, *nodes]:
        if position := node.position if node else 0:
            builder.add(cast(Node, node))
        if whole and position in released:
            builder.release(position, sorted(released[position]))
        builder.ends[position] = len(builder.operators) - 1
    gone = {number for numbers in released.values() for number in numbers}
    return builder.finish(kept, gone, deaths if whole else {}, name), builder.links


class _Builder:
    def __init__(self, segment: Segment, nodes: Sequence[Node], assumed_gpu: bool) -> None:
        self.segment, self.flow, self.watched = segment, segment.flow, segment.watched()
        self.links, self.operators = Links(), list[Operator]()
        self.ends: dict[int, int] = {}
        """By position, the last operator that had been issued."""
        self._assumed_gpu, self._trail = assumed_gpu, segment.trail
        self._storages: list[Storage] = []
        self._values: list[int] = []
        self._current: list[int] = []
        self._held: set[int] = set()
        self._on_host: set[int] = set()
        self._by_number: dict[int, int] = {}
        self._by_slot: dict[tuple[int, int, str, int | None], int] = {}
        self._statistics_users: dict[int, int] = {}
        self._replaced: dict[int, int] = {}
        self._sizes, self._outside = segment.collect_sizes(), segment.collect_outside()
        self._spans_bytes = _spans_bytes(nodes, segment)
        self._state_names = _state_by_number(segment)

    def _new(self, storage: Storage, number: int | None, device: str, held: bool) -> int:
        at = len(self._storages)
        self._storages.append(storage)
        self._current.append(len(self._values))
        self._values.append(at)
        if held:
            self._held.add(at)
        if device == "cpu" and not self._assumed_gpu:
            self._on_host.add(at)
        if number is not None:
            self._by_number[number], self.links.numbers[at] = at, number
        return at

    def _storage(self, number: int) -> int:
        """One that no node here makes is from outside."""
        if number not in self._by_number:
            base, size_bytes = self._base(number), self._spans_bytes.get(number, 0)
            storage, owner = Storage(size_bytes, Role.INPUT, "input", spillable=False), None
            if watched := self.watched.get(number):
                owner, declared = watched.owner, self.segment.declared
                name = "" if owner is None else declared.names.get(id(declared.tensors[owner]), "")
                name += ".grad" * (watched.role is Role.GRADIENT)
                spillable = watched.movable and watched.role is Role.PARAMETER
                storage = Storage(max(size_bytes, watched.size_bytes), watched.role, name, spillable)
            elif number in self._state_names:
                storage = Storage(size_bytes, Role.OPTIMIZER_STATE, self._state_names[number], spillable=False)
            device = base.device if base else "" if owner is None else str(self.segment.declared.tensors[owner].device)
            at = self._new(storage, number, device, held=True)
            if base:
                self.links.bases[at] = base
            if storage.spillable and owner is not None:
                self.links.owners[at] = owner
        return self._by_number[number]

    def _base(self, number: int) -> Layout | None:
        """The layout of the tensor that stands for a storage: its maker's result, or the first one that was used."""
        if not (at := self.flow.makers[number]):
            return layout_of(self._outside[number])._replace(offset=0) if number in self._outside else None
        return self._sizes[at].layouts[number - self._trail.made(at).stop]

    def _value(self, number: int) -> int:
        return self._current[self._storage(number)]

    def _next_version(self, storage: int) -> tuple[int, int]:
        old, self._current[storage] = self._current[storage], len(self._values)
        self._values.append(storage)
        return old, self._current[storage]

    def _append(self, position: int, kind: str, operator: Operator) -> None:
        name = f"{kind}.{len(self.operators)}"
        self.links.positions[name] = position
        if self.flow.facts[position] & COMMITS and operator.target != RELEASE:
            self.links.commits.add(name)
        self.operators.append(replace(operator, name=name))

    def add(self, node: Node) -> None:
        form, place, facts = node.form, node.place, self.flow.facts[node.position]
        if isinstance(form.call, UpdateCall):
            return self._add_updates(node, cast(UpdateCall, self.segment.call_of(node)))
        reads, writes, statistics = tuple(map(self._value, node.reads)), node.having(WRITTEN), node.having(STATISTICS)
        role = Role.GRADIENT if place.phase is Phase.BACKWARD else Role.ACTIVATION
        sizes = self._sizes[node.position]
        for at, (number, size_bytes) in enumerate(zip(node.makes, sizes.made_bytes, strict=True), -len(node.makes)):
            self._new(Storage(size_bytes, role, place.module), number, sizes.layouts[at].device, held=False)
        call = self.segment.call_of(node, self._value)
        if facts & VERSIONED_STATISTICS:
            writes, statistics = tuple(dict.fromkeys(writes + statistics)), ()
        elif statistics and isinstance(call, KernelCall):
            call = replace(call, first_run_only=kernels.RUNNING_STATISTICS)
        after, uses_statistics = self._order(node, statistics)
        written = [self._storage(number) for number in writes]
        once = form.has_effects or uses_statistics or isinstance(call, PythonCall) or not self._held.isdisjoint(written)
        operator = Operator(
            *("", reads, (*map(self._value, node.makes), *self._room(node))),
            writes=tuple(map(self._next_version, written)),
            once=once,
            random=form.random,
            after=after,
            target=form.target,
            phase=place.phase,
            module=place.module,
            flops=sizes.flops,
            moved_bytes=sizes.moved_bytes + form.sent_bytes,
            call=call,
        )
        if form.communication:
            self._note_collective(node, written[0])
        self._append(node.position, form.target.split(".")[1], operator)
        outside = {number for number in (*writes, *statistics) if self._storage(number) in self._held}
        if not facts & COMMITS and any(
            view.layout.span_bytes > KEPT_BYTES
            for view in views(self.segment.call_of(node) if outside else ())
            if view.value in outside
        ):
            self.links.large_writes.add(str(self.operators[-1].name))
        return None

    def _room(self, node: Node) -> tuple[int, ...]:
        if not (size_bytes := self.segment.rooms.get(node.position)):
            return ()
        room = Storage(size_bytes, Role.ACTIVATION, f"{node.place.module} workspace".strip(), spillable=False)
        return (self._current[self._new(room, None, "", held=False)],)

    def _order(self, node: Node, statistics: Sequence[int]) -> tuple[tuple[int, ...], bool]:
        """Running statistics have no versions, and collectives share no tensor. Users of either keep eager's order."""
        users = self._statistics_users
        shared = {number for number in node.reads if number in users} | {*statistics}
        chains = shared | ({-1} if node.form.communication else set())
        after = tuple(sorted({users[chain] for chain in chains if chain in users}))
        users.update(dict.fromkeys(chains, len(self.operators)))
        return after, bool(shared - {*statistics})

    def _note_collective(self, node: Node, at: int) -> None:
        self._storages[at] = replace(self._storages[at], spillable=False)
        if bucket := self.segment.buckets.get(node.position):
            described = {"role": Role.GRADIENT, "name": bucket.name, "eager_keeps": bucket.eager_keeps}
            self._storages[at] = replace(self._storages[at], **described)  # type: ignore[arg-type]
            self._replaced.update(dict.fromkeys(bucket.replaces, self.links.numbers[at]))

    def _add_updates(self, node: Node, call: UpdateCall) -> None:
        update, written = self.segment.payloads[node.position], set(node.having(WRITTEN))
        for member, entries, parameter in zip(call.members, node.form.state, update.parameters, strict=True):
            own = replace(call, members=(member,))
            operands = list(dict.fromkeys(self._storage(view.value) for view in views(own)))
            name = self._storages[operands[0]].name or self.segment.declared.names.get(id(parameter), "")
            device = member.parameter.layout.device
            numbers = [None if entry.operand is None else node.operands[entry.operand] for entry in entries]
            state = [
                self._slot(StateSlot(update.optimizer, parameter, key), size_bytes, number, f"{name}.{key}", device)
                for (key, size_bytes, _, _), number in zip(entries, numbers, strict=True)
            ]
            reads = list(dict.fromkeys(operands + state))
            changed = [at for at in reads if at in state or self.links.numbers[at] in written]
            own = with_views(own, lambda view: View(self._value(view.value), view.layout))
            operator = Operator(
                *("", tuple(self._current[at] for at in reads)),
                writes=tuple(map(self._next_version, changed)),
                once=True,
                target=node.form.target,
                phase=Phase.UPDATE,
                module=name.rpartition(".")[0],
                moved_bytes=sum(self._storages[at].size_bytes for at in (*reads, *changed)),
                call=own,
            )
            self._append(node.position, "update", operator)

    def _slot(self, slot: StateSlot, size_bytes: int, number: int | None, name: str, device: str) -> int:
        key = id(slot.optimizer), id(slot.parameter), slot.key, number
        if key not in self._by_slot and number in self._by_number:  # the step has used it, or slots share a storage
            at = self._by_slot[key] = self._by_number[number]
            total_bytes = self._storages[at].size_bytes + size_bytes * (at in self.links.owners)
            self._storages[at] = replace(self._storages[at], size_bytes=max(size_bytes, total_bytes), spillable=False)
        elif key not in self._by_slot:
            storage = Storage(size_bytes, Role.OPTIMIZER_STATE, name, self._can_move(slot, number))
            at = self._by_slot[key] = self._new(storage, number, device, held=True)
            self.links.owners[at] = slot
            if number is not None and (base := self._base(number)):
                self.links.bases[at] = base
        return self._by_slot[key]

    def _can_move(self, slot: StateSlot, number: int | None) -> bool:
        tracker = self.segment.tracker
        tensor = (
            state_of(slot.optimizer).get(slot.parameter, {}).get(slot.key) if number is None else self._outside[number]
        )
        return not isinstance(tensor, torch.Tensor) or can_move(tracker, tracker.in_owner(tensor))

    def release(self, position: int, numbers: list[int]) -> None:
        reads = tuple(map(self._value, numbers))
        phase = self.operators[-1].phase if self.operators else Phase.FORWARD
        self._append(
            position, "release", Operator("", reads, once=True, target=RELEASE, phase=phase, call=PythonCall())
        )

    def _add_idle(self, gone: Collection[int]) -> None:
        """What the nodes do not use takes memory all the same."""
        for number in sorted(self.watched.keys() - gone):
            self._storage(number)
        for slot, tensor in _state_tensors(self.segment):
            number = self.segment.tracker.find(tensor)
            if number not in self._by_number and not self.flow.is_made(number):
                name = f"{self.segment.declared.names.get(id(slot.parameter), '')}.{slot.key}"
                self._slot(slot, layout_of(tensor).span_bytes, None, name, str(tensor.device))

    def finish(self, kept: Collection[int], gone: Collection[int], deaths: Mapping[int, int], name: str) -> Graph:
        self._add_idle(gone)
        gpu, last = self.segment.paths.gpu, len(self.operators) - 1
        device = ASSUMED_GPU if self._assumed_gpu else "cpu" if gpu is None else f"cuda:{gpu}"
        alignment_bytes, storages = ALIGNMENTS_BYTES[device.partition(":")[0]], []
        for at, storage in enumerate(self._storages):
            number = self.links.numbers.get(at, -1)
            if at not in self._held and deaths:
                ends = [
                    self.ends.get(deaths.get(each, -1), last) for each in (number, self._replaced.get(number, number))
                ]
                storage = replace(storage, eager_until=max(ends))
            size_bytes = allocation_bytes(storage.size_bytes, device)
            # What is this small beside a GPU may really be on the host, such as a step count or an attention's seed.
            stays = device != "cpu" and (at in self._on_host or size_bytes <= alignment_bytes)
            stays |= number in self._statistics_users and number >= 0
            storages.append(replace(storage, size_bytes=size_bytes, spillable=storage.spillable and not stays))
        lasting = {at for at in self._held if self.links.numbers.get(at) not in gone}
        lasting.update(self._by_number[number] for number in kept if number in self._by_number)
        outputs = tuple(sorted(self._current[at] for at in lasting))
        return Graph(
            tuple(storages), tuple(self._values), tuple(self.operators), outputs, alignment_bytes, name, device
        )


def _spans_bytes(nodes: Sequence[Node], segment: Segment) -> dict[int, int]:
    """The bytes that the nodes use of each storage which they do not make. A slice of a dataset counts as the slice."""
    made, ranges, sizes = {number for node in nodes for number in node.makes}, defaultdict(set), segment.collect_sizes()
    for node in nodes:
        for operand, layout, slot in () if made.issuperset(node.operands) else views(node.form.call):
            if operand < len(node.operands) and (number := node.operands[operand]) not in made:
                layout = layout if slot == -1 else layout_at(slot, sizes[node.position].layouts)
                ranges[number].add((layout.start_bytes, layout.start_bytes + layout.span_bytes))
    totals = {}
    for number, found in ranges.items():
        totals[number], reach = 0, min(found)[0]
        for start, stop in sorted(found):
            totals[number] += max(0, stop - max(start, reach))
            reach = max(reach, stop)
    earlier, sizes_bytes = filter(segment.flow.is_made, ranges), segment.sizes_bytes()
    return totals | {number: int(sizes_bytes[number]) for number in earlier}


def _state_tensors(segment: Segment) -> list[tuple[StateSlot, torch.Tensor]]:
    """Wrappers share the state of the optimizer inside them, which is listed after them."""
    found = {
        id(item): (StateSlot(optimizer, parameter, key), item)
        for optimizer in segment.declared.optimizers
        for parameter, state in state_of(optimizer).items()
        if isinstance(state, dict)
        for key, item in state.items()
        if isinstance(item, torch.Tensor) and is_plain(item)
    }
    return list(found.values())


def _state_by_number(segment: Segment) -> dict[int, str]:
    names = segment.declared.names
    found = _state_tensors(segment)
    return {segment.tracker.find(tensor): f"{names.get(id(slot.parameter), '')}.{slot.key}" for slot, tensor in found}

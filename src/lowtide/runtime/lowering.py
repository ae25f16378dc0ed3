"""Lowers a checked plan to typed instructions: which variable holds what, what to wait for, and where to allocate.

No instruction comes before the Python has issued its operator, and none that commits comes before the Python's end.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lowtide.capture.builder import Links, origin
from lowtide.capture.segment import COUNTED_BYTES
from lowtide.core.costs import Request
from lowtide.core.graph import Operator
from lowtide.core.plan import Action, Instruction
from lowtide.core.simulate import Block, blocks
from lowtide.device.arena import SYSTEM
from lowtide.distributed.collectives import WAIT
from lowtide.ir.calls import (
    READ,
    CollectiveCall,
    Elsewhere,
    Extent,
    KernelCall,
    Named,
    Number,
    PythonCall,
    Slot,
    UpdateCall,
    View,
    views,
)
from lowtide.ir.kernels import WRITERS
from lowtide.ir.libraries import is_foreign
from lowtide.ir.tensors import find_operator
from lowtide.planning.request import Outcome
from lowtide.private import schema
from lowtide.runtime import instructions as to

LAUNCH_EVERY = 64
"""A running plan is first resumed after this many nodes. Each resumption costs as much as tens of small kernels."""
_LAUNCH_GROWTH = {False: 1.0, True: 0.25}
"""Later it waits for this share more nodes. That is less on an asynchronous device, whose queue must not run dry."""


def lower(planned: Outcome, links: Links, asynchronous: bool) -> to.Lowering:
    return _Lowerer(planned, links, asynchronous).result


class _Lowerer:
    def __init__(self, planned: Outcome, links: Links, asynchronous: bool) -> None:
        self._graph, self._costs, plan = planned.graph, planned.costs, planned.plan
        graph, self._links, self._asynchronous = self._graph, links, asynchronous
        self._out: list[to.Lowered] = []
        self._places: dict[int, tuple[str, to.Sized]] = {}
        """The variable that holds each value's latest copy, and that tensor's layout."""
        self._taken: set[int] = set()
        self._rooms = set(links.rooms.values())
        self._arena_bytes = self._resident_bytes = self._awaited = 0
        self._switches: Named = ()
        self._ran: set[int] = set()
        self._leaving: dict[int, list[int]] = defaultdict(list)
        """By moment, the values whose spills must have ended after it."""
        self._arriving: set[int] = set()
        """Values that were fetched, and that nothing has waited for."""
        self._reads = sorted(links.position(operator) for operator in graph.operators if operator.target == READ)
        self._committed, self._reads_done = False, 0

        found = blocks(graph, plan.instructions)
        self._variables = {birth: f"t{number}" for number, block in enumerate(found) for birth in block.values}
        self._births = {block.values[0] for block in found if block.values}
        self._runs = Counter(each.index for each in plan.instructions if each.action is Action.RUN)
        self._spilled = {graph.values[each.index] for each in plan.instructions if each.action is Action.SPILL}
        dying: dict[int, list[Block]] = defaultdict(list)
        for block in found:
            if block.values:
                dying[block.last].append(block)

        for moment, instruction in enumerate(plan.instructions):
            if instruction.release_to is not None:
                self._out.append(to.ReleasePages(instruction.release_to))
                self._resident_bytes = min(self._resident_bytes, instruction.release_to)
            self._out += [to.ReleasePages(*hole) for hole in instruction.holes]
            step = {Action.RUN: self._run, Action.SPILL: self._spill, Action.FETCH: self._fetch}[instruction.action]
            step(moment, instruction)
            self._settle(self._leaving.pop(moment, ()))
            self._free(dying[moment])
        made = [value for value in graph.outputs if not self._is_held(value)]
        outputs = {links.numbers[graph.values[value]]: self._places[value][0] for value in made}
        self.result = to.Lowering(tuple(self._out), outputs, self._arena_bytes, self._resident_bytes)

    def _is_held(self, value: int) -> bool:
        return self._graph.values[value] in self._graph.held_storages

    def _await(self, operator: Operator) -> None:
        position = self._links.position(operator)
        if origin(operator.name) in self._links.commits and not self._committed:
            self._awaited, self._committed = to.END, True
            self._out += [to.Await(to.END), to.Commit()]
        elif origin(operator.name) in self._links.large_writes:  # as late as the Python's next read allows
            if (latest := (*self._reads, to.END)[self._reads_done]) > self._awaited:
                self._awaited = latest
                self._out.append(to.Await(latest))
        elif position > self._awaited:
            next_read = self._reads[at] if (at := bisect_left(self._reads, position)) < len(self._reads) else to.END
            more = max(LAUNCH_EVERY, int(position * _LAUNCH_GROWTH[self._asynchronous]))
            self._awaited = min(position - 1 + more, next_read)
            self._out.append(to.Await(self._awaited))

    def _located(self, position: int, slot: Slot) -> tuple[int, Any]:
        if isinstance(slot, Elsewhere):
            return self._links.positions[origin(slot.operator)], slot.slot
        return position, slot

    def _operand(self, view: View, position: int = 0) -> to.Operand:
        storage, sized = self._graph.values[view.value], to.Sized(view.layout, *self._located(position, view.slot))
        if not self._is_held(view.value):
            variable, base = self._places[view.value]
            return to.Operand(variable, base.layout, sized, from_outside=False)
        if storage not in self._taken:
            self._taken.add(storage)
            self._out.append(to.Take(f"given{storage}", self._links.numbers[storage]))
        return to.Operand(f"given{storage}", self._links.bases[storage], sized, from_outside=True)

    def _lowered(self, item: Any, position: int) -> Any:
        if isinstance(item, View):
            return self._operand(item, position)
        if isinstance(item, Number):
            return to.Coefficient(*self._located(position, item.slot), item.value)
        if isinstance(item, Extent):
            return to.Size(*self._located(position, item.slot), item.value)
        return tuple([self._lowered(part, position) for part in item]) if isinstance(item, tuple) else item

    def _occupy(self, offset: int | None, size_bytes: int) -> int:
        if offset is None:
            return SYSTEM
        self._resident_bytes = max(self._resident_bytes, offset + size_bytes)
        self._arena_bytes = max(self._arena_bytes, self._resident_bytes)
        return offset

    def _requests(self, instruction: Instruction, overwriting: bool) -> to.Requests:
        made, cost = self._graph.operators[instruction.index].makes, self._costs.operators[instruction.index]
        sizes = [self._graph.sizes_bytes[value] for value in made]
        starts: dict[int | None, int] = dict(enumerate(map(self._occupy, instruction.offsets, sizes)))
        starts[None] = self._occupy(instruction.workspace_offset, instruction.workspace_bytes)
        if not cost.requests:
            cost = replace(cost, requests=tuple(Request(size, at) for at, size in enumerate(sizes)))
        numbers = [self._links.numbers.get(self._graph.values[value]) for value in made]
        by_size, requests = dict(zip(sizes, numbers, strict=True)), []
        results = {at: numbers[cost.requests[at].result or 0] for at in cost.result_requests}
        for at, asked in enumerate(cost.requests):
            if not overwriting or asked.result is None:
                start = starts.get(asked.result, SYSTEM)
                offset = SYSTEM if start == SYSTEM or asked.offset_bytes is None else start + asked.offset_bytes
                own = results.get(at) if asked.size_bytes in by_size else None
                number = by_size.get(asked.size_bytes) if own is None else own
                requests.append(to.Allocation(asked.size_bytes, offset, number, may_shrink=own is None))
        return tuple(requests) if any(each.size_bytes and each.offset != SYSTEM for each in requests) else ()

    def _run(self, moment: int, instruction: Instruction) -> None:
        operator = self._graph.operators[instruction.index]
        call, position = operator.call, self._links.position(operator)
        self._await(operator)
        self._await_fetches(operator.reads)
        overwriting = operator.overwrites is not None and (moment, operator.makes[0]) not in self._births
        requests, name = self._requests(instruction, overwriting), f"{operator.name} {operator.module}".strip()
        if isinstance(call, KernelCall | UpdateCall) and call.switches != self._switches:
            self._switches = call.switches
            self._out.append(to.Switch(call.switches))
        lowered: to.Lowered
        match call:
            case KernelCall():
                lowered = self._kernel(moment, instruction.index, name, requests, overwriting)
                cost = self._costs.operators[instruction.index]
                if (start := instruction.workspace_offset) is not None and cost.measured:
                    self._give_up(start + cost.placed_bytes, instruction.workspace_bytes - cost.placed_bytes)
            case UpdateCall():
                members = [(each.number, each.parameter, each.gradient) for each in call.members]
                start = instruction.workspace_offset or 0
                operands, tensors = self._lowered((tuple(members), call.tensors), position)
                workspace = start, start + instruction.workspace_bytes
                lowered = to.Update(name, position, operands, tensors, requests, workspace, call.rows)
            case CollectiveCall() if operator.target == WAIT:
                started = self._graph.producers.get(operator.reads[0])  # None if an earlier segment has started it
                lowered = to.WaitForCollective(
                    0 if started is None else self._links.position(self._graph.operators[started])
                )
            case CollectiveCall():
                lowered = to.StartCollective(position, self._operand(call.tensor))
            case PythonCall() if operator.target == READ:
                lowered, self._reads_done = (
                    to.Read(position, self._lowered(call.operands, position)),
                    self._reads_done + 1,
                )
                for value, offset in zip(operator.makes, instruction.offsets, strict=False):
                    self._give_up(offset, self._graph.sizes_bytes[value])
            case _:
                lowered = to.AwaitRelease(tuple(self._links.numbers[self._graph.values[v]] for v in operator.reads))
        self._out.append(lowered)
        self._ran.add(instruction.index)
        self._places.update((new, self._places[old]) for old, new in operator.writes if old in self._places)

    def _give_up(self, offset: int | None, size_bytes: int) -> None:
        """The plan has left these bytes for what will take its memory from the system."""
        if offset is not None and size_bytes >= COUNTED_BYTES:
            self._out.append(to.ReleasePages(offset, offset + size_bytes))

    def _kernel(self, moment: int, index: int, name: str, requests: to.Requests, overwriting: bool) -> to.Lowered:
        operator, cost = self._graph.operators[index], self._costs.operators[index]
        call, position = operator.call, self._links.position(operator)
        assert isinstance(call, KernelCall)
        args, kwargs = self._lowered((call.args, call.kwargs), position)
        target = WRITERS[operator.target] if overwriting else operator.target
        if overwriting and (last := schema(find_operator(target)).arguments[-1]).is_out:
            assert call.results[0] and operator.overwrites is not None
            kwargs += ((last.name, self._operand(call.results[0]._replace(value=operator.overwrites), position)),)
        results = tuple(
            view and (self._variables[moment, view.value], to.Sized(view.layout, *self._located(position, view.slot)))
            for view in call.results
        )
        self._places.update(
            (view.value, place) for view, place in zip(call.results, results, strict=True) if view and place
        )
        # Running statistics that the step has made, as an instance norm's, must be written again too.
        from_statistics = self._runs[index] > 1 and cost.shortcut_s is not None and not operator.writes
        if from_statistics and index in self._ran:
            variables = tuple(place[0] for place in results if place)
            return to.RecomputeNorm(name, position, args[0], args[2], variables, requests)
        harmless = origin(operator.name) not in self._links.commits
        written = {old for old, _ in operator.writes if harmless and self._is_held(old)}
        return to.Launch(
            *(name, position, target, args, kwargs, results, requests, call.grad, operator.random),
            unless_done=tuple(self._operand(view, position) for view in views(call) if view.value in written),
            statistics=call.first_run_only,
            conforms=(not cost.measured or is_foreign(find_operator(target))) and not overwriting,
            keeps_statistics=from_statistics,
            autocast=call.autocast,
        )

    def _settle(self, values: Iterable[int]) -> None:
        """Only once later kernels wait for a transfer may its bytes be written, read or freed."""
        for value in values if self._asynchronous else ():
            storage = self._graph.values[value]
            self._out.append(to.MoveState("settle", (storage,)) if self._is_held(value) else to.Settle(value))

    def _await_fetches(self, values: Iterable[int]) -> None:
        due = sorted(self._arriving.intersection(values))
        self._arriving.difference_update(due)
        self._settle(due)

    def _spill(self, moment: int, instruction: Instruction) -> None:
        value = instruction.index
        self._await_fetches([value])
        self._leaving[moment + instruction.overlap].append(value)
        held = self._is_held(value)
        self._out.append(
            to.MoveState("spill", (self._graph.values[value],)) if held else to.Spill(value, self._places[value][0])
        )

    def _fetch(self, moment: int, instruction: Instruction) -> None:
        value = instruction.index
        self._arriving.add(value)
        size_bytes = self._graph.sizes_bytes[value]
        offset = self._occupy(instruction.offsets[0] if instruction.offsets else None, size_bytes)
        if self._is_held(value):
            self._out.append(to.MoveState("fetch", (self._graph.values[value], offset, size_bytes)))
            return
        self._places[value] = place = self._variables[moment, value], self._places[value][1]
        request = to.Allocation(size_bytes, offset, self._links.numbers.get(self._graph.values[value]))
        self._out.append(to.Fetch(value, *place, () if offset == SYSTEM else (request,)))

    def _free(self, ended: list[Block]) -> None:
        for block in ended:
            self._await_fetches(value for _, value in block.values)
            storage = self._graph.values[block.values[0][1]]
            if storage in self._rooms:
                continue
            if storage not in self._graph.held_storages:
                self._out.append(to.Free(self._variables[block.values[0]]))
            elif storage in self._spilled:
                self._out.append(to.MoveState("evict", (storage,)))

"""Lifetimes, memory and time of valid instructions: the one scorer that solvers, reports and the runtime share.

Moments are numbered by instruction. Moment -1 is just before the first, and `len(instructions)` just after the last.
The checker repeats this arithmetic on its own, and must not import it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from lowtide.core.costs import Costs
from lowtide.core.graph import NO_HOMES, Graph
from lowtide.core.plan import Action, Instruction, Plan


@dataclass(frozen=True, slots=True)
class Block:
    """One allocation, alive from moment `first` through moment `last`."""

    first: int
    last: int
    size_bytes: int
    values: tuple[tuple[int, int], ...]
    """(moment, value) for each value that it holds in turn; empty for a workspace."""
    slot: int = 0
    """Its position in the `offsets` of instruction `first`."""


def blocks(graph: Graph, instructions: Sequence[Instruction]) -> list[Block]:
    """Every allocation, in order of birth. In-place writes and overwrites continue a block. O(instructions + reads)."""
    resident = [value for value in graph.initial if graph.values[value] not in graph.away]
    copies = [Block(-1, -1, graph.sizes_bytes[value], ((-1, value),)) for value in resident]
    latest = {value: copy for copy, value in enumerate(resident)}
    last = [-1] * len(copies)
    heirs: list[tuple[int, int, bool]] = []  # (copy, the copy that may take its bytes, whether it must)

    def make(moment: int, value: int, slot: int) -> int:
        latest[value] = len(copies)
        copies.append(Block(moment, moment, graph.sizes_bytes[value], ((moment, value),), slot))
        last.append(moment)
        return latest[value]

    def use(value: int, moment: int) -> None:
        last[latest[value]] = max(last[latest[value]], moment)

    for moment, instruction in enumerate(instructions):
        if instruction.action is Action.SPILL:
            use(instruction.index, moment + instruction.overlap)
        elif instruction.action is Action.FETCH:
            make(moment, instruction.index, 0)
        else:
            operator = graph.operators[instruction.index]
            for value in operator.reads:
                use(value, moment)
            heirs += [(latest[old], make(moment, new, 0), True) for old, new in operator.writes]
            made = [make(moment, value, slot) for slot, value in enumerate(operator.makes)]
            if operator.overwrites is not None:
                heirs.append((latest[operator.overwrites], made[0], False))
            if instruction.workspace_bytes:
                copies.append(Block(moment, moment, instruction.workspace_bytes, ()))
                last.append(moment)
    for value in graph.outputs:
        if graph.values[value] not in graph.away:
            use(value, len(instructions))

    root = list(range(len(copies)))
    chains = {copy: [copy] for copy in root}
    for copy, heir, must in heirs:
        if must or last[copy] == copies[heir].first:
            root[heir] = root[copy]
            chains[root[copy]] += chains.pop(heir)
    return [
        replace(copies[head], last=last[chain[-1]], values=tuple(v for copy in chain for v in copies[copy].values))
        for head, chain in chains.items()
    ]


def eager_blocks(graph: Graph, costs: Costs) -> list[Block]:
    """Eager's allocations: nothing is overwritten, and a storage lasts as long as Python or autograd holds it."""
    births = {graph.values[value]: (-1, value) for value in graph.initial}
    last = dict.fromkeys(births, -1)
    for moment, operator in enumerate(graph.operators):
        births.update((graph.values[value], (moment, value)) for value in operator.makes)
        last.update((graph.values[value], moment) for value in operator.reads + operator.makes)
    last.update((graph.values[value], len(graph.operators)) for value in graph.outputs)
    found = [Block(at, at, cost.workspace_bytes, ()) for at, cost in enumerate(costs.operators) if cost.workspace_bytes]
    for index, birth in births.items():
        storage = graph.storages[index]
        if storage.added:
            continue
        held = last[index] if storage.eager_until is None else max(last[index], storage.eager_until)
        first, held = (-1, len(graph.operators)) if storage.eager_keeps else (birth[0], held)
        found.append(Block(first, held, storage.size_bytes, ((first, birth[1]),)))
    return found


def eager_peak_bytes(graph: Graph, costs: Costs) -> int:
    if graph.tiling:
        return graph.tiling.eager_peak_bytes
    return max(live_bytes(eager_blocks(graph, costs), len(graph.operators)))


def live_bytes(found: Iterable[Block], instruction_count: int) -> list[int]:
    """Live bytes at moments -1 through `instruction_count`: moment m is at position m + 1."""
    change = [0] * (instruction_count + 3)
    for block in found:
        change[block.first + 1] += block.size_bytes
        change[block.last + 2] -= block.size_bytes
    return list(accumulate(change[:-1]))


def added_s(graph: Graph, costs: Costs, instructions: Sequence[Instruction]) -> list[float]:
    """The time that each instruction adds to one run of every operator: recomputing, or waiting for a transfer.

    With overlap, each direction has its own queue. A reader waits for its fetch, and the last instruction that a
    spill overlaps waits for that spill. Without it, each transfer blocks.
    """
    transfers = costs.transfers
    clock_s, engines_s = 0.0, {Action.SPILL: 0.0, Action.FETCH: 0.0}
    ran: set[int] = set()
    arrivals_s: dict[int, float] = {}
    fences_s = {}
    added = []
    for moment, instruction in enumerate(instructions):
        start_s, needed_s = clock_s, 0.0
        if instruction.action is Action.RUN:
            cost = costs.operators[instruction.index]
            time_s = cost.rerun_s if instruction.index in ran else cost.time_s
            reads = graph.operators[instruction.index].reads
            clock_s = max([clock_s, *(arrivals_s.pop(value) for value in reads if value in arrivals_s)])
            waited_s = clock_s - start_s
            clock_s += time_s
            needed_s = waited_s + (time_s if instruction.index in ran else 0.0)
            ran.add(instruction.index)
        else:
            size_bytes = graph.sizes_bytes[instruction.index]
            spilling = instruction.action is Action.SPILL
            time_s = (transfers.spill_s if spilling else transfers.fetch_s)(size_bytes)
            engine_s = engines_s[instruction.action] = max(engines_s[instruction.action], clock_s) + time_s
            if not transfers.can_hide:
                fences_s[moment] = engine_s
            elif spilling:
                fences_s[moment + instruction.overlap] = engine_s
            else:
                arrivals_s[instruction.index] = engine_s
        fence_s = max(engines_s.values()) if moment == len(instructions) - 1 else fences_s.pop(moment, 0.0)
        added.append(needed_s + max(0.0, fence_s - clock_s))
        clock_s = max(clock_s, fence_s)
    return added


def goes_home(graph: Graph, value: int) -> bool:
    """Whether it is spilled to its storage's home. Of a storage that the step makes, only the last value is."""
    return (at := graph.values[value]) in graph.away and (at in graph.held_storages or value in graph.outputs)


def spill_store_bytes(graph: Graph, instructions: Iterable[Instruction]) -> int:
    """Each spilled value has a place of its own. The versions of one piece of state share theirs, or go home."""
    spilled = {each.index for each in instructions if each.action is Action.SPILL and not goes_home(graph, each.index)}
    places = {(graph.values[v], None if graph.values[v] in graph.held_storages else v) for v in spilled}
    return sum(graph.storages[storage].size_bytes for storage, _ in places)


def run_instructions(costs: Costs, order: Iterable[int]) -> tuple[Instruction, ...]:
    """The instructions that run these operators in turn."""
    return tuple(Instruction(Action.RUN, int(index), costs.operators[index].workspace_bytes) for index in order)


def with_instructions(graph: Graph, costs: Costs, plan: Plan, instructions: Sequence[Instruction]) -> Plan:
    """The plan with other, unplaced instructions, and with their peak and time."""
    peak_bytes = max(live_bytes(blocks(graph, instructions), len(instructions)))
    time_s = costs.total_s + math.fsum(added_s(graph, costs, instructions))
    return replace(plan, instructions=tuple(instructions), peak_bytes=peak_bytes, time_s=time_s, arena_peak_bytes=None)


def adopted(graph: Graph, costs: Costs, eager: Plan, instructions: Sequence[Instruction]) -> Plan:
    """The instructions of a graph that differs only in its sizes, as an unplaced plan for this one."""
    own = [
        Instruction(action, index, costs.operators[index].workspace_bytes if action is Action.RUN else 0, overlap)
        for action, index, overlap in ((each.action, each.index, each.overlap) for each in instructions)
    ]
    return with_instructions(graph, costs, eager, own)


def eager_plan(graph: Graph, costs: Costs) -> Plan:
    """Eager's order with every value freed at its last use: where each solver may start."""
    count, graph = len(graph.operators), replace(graph, homes=NO_HOMES) if graph.homes.storages else graph
    empty = Plan(graph.digest, (), eager_peak_bytes(graph, costs), 0, costs.total_s, 0.0)
    return with_instructions(graph, costs, empty, run_instructions(costs, range(count)))

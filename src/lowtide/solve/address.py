"""Gives a plan its addresses, and works out its promise: the resident arena plus all that is outside it.

Blocks that exist before the step or outlast it are outside the arena. If their total barely changes, the rest is
packed alone. If it does, the rest is packed over that total as a floor and then turned upside down, so that the arena
is short whenever much is outside it, and the pages above are released just in time.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from lowtide.compiled import clock_s
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Instruction, Plan, Solve
from lowtide.core.simulate import Block, added_s, blocks, live_bytes
from lowtide.solve.holes import Placed, Range, find_holes
from lowtide.solve.ilp.address import improve, pack_by_ilp
from lowtide.solve.limits import Limits
from lowtide.solve.pack import Packing, Problem, make_problem, pack
from lowtide.solve.pack.first_fit import first_fit
from lowtide.solve.pack.orders import flipped
from lowtide.solve.pack.problem import Ints

SMALL_FRAGMENTATION = 0.004
"""Within a budget, gaps of this share of the peak are not worth more search."""
PATIENCE = 800_000_000
"""Less than the packer's own, since a planner places many plans."""
ILP_S = 1.0
_CHANGE_BESIDE_A_BLOCK = 0.03
_WIDE_GAPS = 0.02
"""Gaps over this share of the peak are released, unless the budget has room for them."""


@dataclass(frozen=True, eq=False)
class _Demand:
    """What a plan asks of memory. The arena's blocks are numbered, and the packer counts in units of alignment."""

    by_instruction: Problem
    """The arena's blocks in bytes, with one section for each instruction."""
    unit_bytes: int
    outside_bytes: Ints
    """At each instruction. The last also answers for the time between calls, as nothing is released after it."""

    def problem(self, floor_bytes: Ints | None = None) -> Problem:
        floor = None if floor_bytes is None else -(-floor_bytes // self.unit_bytes)
        sizes = -(-self.by_instruction.size // self.unit_bytes)
        return make_problem(self.by_instruction.first, self.by_instruction.end, sizes, floor=floor)

    def tops_bytes(self, offsets: Ints) -> Ints:
        """The highest address in use at each instruction."""
        return self.by_instruction.skyline(offsets * self.unit_bytes + self.by_instruction.size)


@dataclass(frozen=True, eq=False)
class Placement:
    offsets: Ints
    releases: dict[int, int]
    promise_bytes: int
    refault_bytes: int
    method: str
    holes: dict[int, tuple[Range, ...]] = field(default_factory=dict)


def place(
    graph: Graph, costs: Costs, plan: Plan, limits: Limits, budget_bytes: int | None = None, releasing: bool = True
) -> Plan:
    """The plan with offsets, releases and its promise, which may be over `budget_bytes`.

    A graph with no alignment has no addresses, and its plan comes back as it is.
    Without `releasing`, no page is given back during a step, so the layout adds no time.
    """
    if graph.alignment_bytes is None:
        return plan
    started_s, count, cuts = clock_s(), len(plan.instructions), limits.cuts
    limits.spend_passes(3, count)
    found = blocks(graph, plan.instructions)
    inside = [block for block in found if block.first >= 0 and block.last < count]
    packed = [block for block in inside if block.size_bytes]
    outside = live_bytes((block for block in found if block.first < 0 or block.last == count), count)
    if count:
        spans = np.array([(b.first, b.last + 1, b.size_bytes) for b in packed], np.int64).reshape(-1, 3).T.copy()
        demand = _demand(spans, np.array(outside, np.int64), graph.alignment_bytes)
        is_block = fits_one_block(graph) and all(each.action is Action.RUN for each in plan.instructions)
        releasing = releasing and not is_block
        best = _choose(demand, limits, budget_bytes, releasing)
        limit_bytes = max(budget_bytes or 0, int(plan.peak_bytes * (1 + _WIDE_GAPS / 2)))
        if releasing and best.promise_bytes > max(limit_bytes, plan.peak_bytes * (1 + _WIDE_GAPS)):
            best = min(best, _with_holes(demand, best, limit_bytes), key=lambda each: each.promise_bytes)
    else:
        best = Placement(np.zeros(0, np.int64), {}, outside[0], 0, "greedy")

    offsets_bytes = iter((best.offsets * graph.alignment_bytes).tolist())
    addresses = [(block, next(offsets_bytes) if block.size_bytes else 0) for block in inside]
    time_s = plan.time_s
    if plan.arena_peak_bytes is not None:  # it was placed before, and its time holds those releases
        time_s = costs.total_s + sum(added_s(graph, costs, plan.instructions))
    elapsed_s = clock_s() - started_s
    solve = Solve("address", best.method, best.promise_bytes, plan.peak_bytes, "every layout of this plan", elapsed_s)
    return replace(
        plan,
        instructions=_addressed(graph, plan.instructions, addresses, best),
        arena_peak_bytes=best.promise_bytes,
        time_s=time_s + best.refault_bytes / costs.transfers.refault_bytes_per_s,
        solves=(*plan.solves, solve),
        cut_short=plan.cut_short or limits.cuts > cuts,
    )


def lay_out(spans: Ints, outside_bytes: Ints, unit_bytes: int, limits: Limits, budget_bytes: int | None) -> Placement:
    """`spans` has the first instruction, the end and the size of each block. What is outside is from moment -1 on."""
    return _choose(_demand(spans, outside_bytes, unit_bytes), limits, budget_bytes, may_release=True)


def _demand(spans: Ints, outside_bytes: Ints, unit_bytes: int) -> _Demand:
    ones, outside = np.ones(spans.shape[1], np.int64), outside_bytes[1:-1].copy()
    outside[-1] = max(outside[-1], outside_bytes[0])
    return _Demand(Problem(spans[0], spans[1], spans[2], ones, -ones, np.zeros_like(outside)), unit_bytes, outside)


def fits_one_block(graph: Graph) -> bool:
    """Whether it is for a GPU, where pages cannot be released, and what it keeps outside the arena barely changes."""
    changing = {graph.values[value] for value in graph.initial} ^ {graph.values[value] for value in graph.outputs}
    changing_bytes = sum(graph.storages[at].size_bytes for at in changing)
    return graph.device != "cpu" and changing_bytes <= _CHANGE_BESIDE_A_BLOCK * graph.resident_bytes


def _choose(demand: _Demand, limits: Limits, budget_bytes: int | None, may_release: bool) -> Placement:
    """The layout with no releases if it is good enough, and otherwise the lower of the two."""
    unit, outside = demand.unit_bytes, demand.outside_bytes
    least, most = int(outside.min()), int(outside.max())
    flat, floored = demand.problem(), demand.problem(outside - least)
    bound_bytes = least + floored.bound * unit
    enough_bytes = int(bound_bytes * (1 + limits.address_gap))
    if budget_bytes is not None:
        enough_bytes = max(enough_bytes, min(budget_bytes, int(bound_bytes * (1 + SMALL_FRAGMENTATION))))
    accepted_bytes = max(enough_bytes, budget_bytes or 0)

    plain = None
    flat_bound_bytes = most + flat.bound * unit
    if flat_bound_bytes <= accepted_bytes or not may_release:
        steady = not may_release or most - least <= max(unit, limits.address_gap * bound_bytes)
        goal_bytes = max(enough_bytes, flat_bound_bytes + (enough_bytes - bound_bytes) // 2)
        goal_bytes = min(accepted_bytes, goal_bytes) if flat_bound_bytes <= accepted_bytes else goal_bytes
        layout = _pack(flat, limits if steady else limits.share(0.5), (goal_bytes - most) // unit)
        plain = Placement(layout.offsets, {}, most + int(demand.tops_bytes(layout.offsets).max()), 0, layout.method)
        if steady or plain.promise_bytes <= accepted_bytes:
            return plain

    layout = _pack(floored, limits, (enough_bytes - least) // unit)
    offsets = first_fit(flat, flipped(floored, layout.offsets))
    tops = demand.tops_bytes(offsets)
    lowest_bytes = int((tops + outside).max())
    spare_bytes = max(0, min(enough_bytes, budget_bytes or enough_bytes) - lowest_bytes)
    releases = _releases(tops.tolist(), (lowest_bytes + spare_bytes - outside).tolist(), spare_bytes, unit)
    resident, refault_bytes = _resident(tops.tolist(), releases)
    released = Placement(offsets, releases, int((outside + resident).max()), refault_bytes, layout.method)
    if plain is None or released.promise_bytes <= (budget_bytes or 0):
        return released
    return plain if plain.promise_bytes <= released.promise_bytes * (1 + limits.address_gap) else released


def _with_holes(demand: _Demand, placement: Placement, limit_bytes: int) -> Placement:
    spans, outside, tops = demand.by_instruction, demand.outside_bytes, demand.tops_bytes(placement.offsets)
    releases = _releases(tops.tolist(), np.maximum(tops, limit_bytes - outside).tolist(), 0, demand.unit_bytes)
    heights, refault_bytes = _resident(tops.tolist(), releases)
    starts = placement.offsets * demand.unit_bytes
    columns = (each.tolist() for each in (spans.first, spans.end - 1, starts, starts + spans.size))
    holes = find_holes(map(Placed, *columns), heights, outside.tolist(), limit_bytes)
    refault_bytes += holes.refault_bytes
    return Placement(placement.offsets, releases, holes.peak_bytes, refault_bytes, placement.method, holes.released)


def _pack(problem: Problem, limits: Limits, enough: int) -> Packing:
    if limits.only_ilps:
        return pack_by_ilp(problem, limits, enough)
    layout = pack(problem, limits, enough, PATIENCE)
    if limits.solver is None or layout.height <= enough:
        return layout
    return improve(problem, layout, limits.at_most(ILP_S))


def _releases(tops: list[int], allowed: list[int], spare_bytes: int, unit_bytes: int) -> dict[int, int]:
    """The offset to release to before each instruction that needs it, to keep the resident arena within `allowed`.

    Each release waits until it must happen, and then serves as many following instructions as one release can.
    The last `spare_bytes` of what is allowed are used only where that saves a release. O(instructions).
    """
    releases = {}
    resident = min(max(tops), allowed[-1])  # the most that the previous call can leave
    for instruction in range(len(tops)):
        if resident > allowed[instruction]:
            needed, resident = tops[instruction], allowed[instruction]
            for later in range(instruction + 1, len(tops)):
                if max(needed, tops[later]) > min(resident, allowed[later]):
                    break
                needed, resident = max(needed, tops[later]), min(resident, allowed[later])
            releases[instruction] = resident = max(needed, (resident - spare_bytes) // unit_bytes * unit_bytes)
        resident = max(resident, tops[instruction])
    levels, _ = _resident(tops, releases)
    return {instruction: offset for instruction, offset in releases.items() if levels[instruction - 1] > offset}


def _resident(tops: list[int], releases: dict[int, int]) -> tuple[list[int], int]:
    """The resident arena at each instruction of any call after the first, and the bytes that it faults back in."""
    level = 0
    for _ in range(2):
        levels, refault_bytes = [], 0
        for instruction, top in enumerate(tops):
            kept = min(level, releases.get(instruction, level))
            level = max(kept, top)
            refault_bytes += level - kept
            levels.append(level)
    return levels, refault_bytes


def _addressed(
    graph: Graph, instructions: tuple[Instruction, ...], addresses: list[tuple[Block, int]], placement: Placement
) -> tuple[Instruction, ...]:
    of_value = {birth: offset for block, offset in addresses for birth in block.values}
    of_workspace = {block.first: offset for block, offset in addresses if not block.values}
    placed = []
    for moment, instruction in enumerate(instructions):
        made = (instruction.index,) if instruction.action is Action.FETCH else ()
        values = graph.operators[instruction.index].makes if instruction.action is Action.RUN else made
        offsets = tuple(of_value.get((moment, value)) for value in values)
        workspace, release_to = of_workspace.get(moment), placement.releases.get(moment)
        placed.append(
            Instruction(
                instruction.action,
                instruction.index,
                instruction.workspace_bytes,
                instruction.overlap,
                offsets,
                workspace,
                release_to,
                placement.holes.get(moment, ()),
            )
        )
    return tuple(placed)

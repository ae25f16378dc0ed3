"""Merges a plan's updates into groups, since each call of an optimizer costs the host more than most kernels do.

An update is put off until later ones can join it, for as long as the gradients that wait, and the workspaces of the
whole group, fit under a limit. The bits stay eager's, since each parameter is still updated on its own.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from lowtide.core.costs import Cost, Costs
from lowtide.core.graph import Graph, Operator
from lowtide.core.plan import Action, Groups, Instruction, Plan
from lowtide.core.simulate import Block, blocks, live_bytes, with_instructions
from lowtide.ir.calls import UpdateCall


def group_updates(graph: Graph, costs: Costs, plan: Plan, limit_bytes: int) -> tuple[Graph, Costs, Plan]:
    """The new plan is unplaced, and names its groups."""
    order = _grouped(graph, plan.instructions, limit_bytes)
    steps = _steps(graph)
    runs = (group for group in order if group[0].action is Action.RUN and group[0].index in steps)
    groups = tuple(tuple(graph.operators[each.index].name for each in group) for group in runs)
    new_graph, new_costs = merged(graph, costs, groups)
    by_name = {operator.name: at for at, operator in enumerate(new_graph.operators)}
    places = {at: by_name.get(operator.name, 0) for at, operator in enumerate(graph.operators)}
    instructions = [
        Instruction(Action.RUN, places[first.index], new_costs.operators[places[first.index]].workspace_bytes)
        if first.action is Action.RUN
        else Instruction(first.action, first.index, overlap=first.overlap)
        for first, *_ in order
    ]
    solves = tuple(solve for solve in plan.solves if solve.problem != "address")
    plan = replace(plan, graph_digest=new_graph.digest, solves=solves, groups=groups)
    return new_graph, new_costs, with_instructions(new_graph, new_costs, plan, instructions)


def merged(graph: Graph, costs: Costs, groups: Groups) -> tuple[Graph, Costs]:
    """Each group is one operator, named as its first member. A `KeyError` if they are not the graph's updates."""
    steps = _steps(graph)
    unused = {graph.operators[at].name: at for at in steps}
    listed = [[unused.pop(name) for name in group] for group in groups if group]
    listed += [[at] for at in range(len(graph.operators)) if at not in steps or graph.operators[at].name in unused]
    # The updates of one `step()` are listed together, and among themselves as the plan runs them.
    listed.sort(key=lambda group: steps.get(group[0], group[0]))
    places = {index: place for place, group in enumerate(listed) for index in group}
    operators = []
    for group in listed:
        members = [graph.operators[index] for index in group]
        after = tuple(sorted({places[earlier] for member in members for earlier in member.after}))
        operators.append(replace(_merged(members), after=after))
    storages = tuple(replace(storage, eager_until=None) for storage in graph.storages)
    graph = replace(graph, storages=storages, operators=tuple(operators))
    totals = tuple(total_cost([costs.operators[index] for index in group]) for group in listed)
    return graph, replace(costs, graph_digest=graph.digest, operators=totals)


def _steps(graph: Graph) -> dict[int, int]:
    """For each update, the first that the same `optimizer.step()` made. Each of those numbers its members from zero."""
    steps, first, number = {}, 0, math.inf
    for at, operator in enumerate(graph.operators):
        if isinstance(call := operator.call, UpdateCall):
            first, number = at if call.members[0].number <= number else first, call.members[-1].number
            steps[at] = first
    return steps


def _grouped(graph: Graph, instructions: Sequence[Instruction], limit_bytes: int) -> list[list[Instruction]]:
    """One pass. What waits is run at the last moment at which it fits, or before anything that needs its tensors."""
    found, steps = blocks(graph, instructions), _steps(graph)
    live = live_bytes(found, len(instructions))[1:]
    copies = defaultdict(list)
    for block in found:
        for _, value in block.values:
            copies[value].append(block)
    spilled = {graph.values[each.index] for each in instructions if each.action is not Action.RUN}
    order, waiting, transfer_until = list[list[Instruction]](), _Waiting(), -1
    for moment, instruction in enumerate(instructions):
        operator = graph.operators[instruction.index] if instruction.action is Action.RUN else None
        used = {graph.values[v] for v in ((*operator.reads, *operator.makes) if operator else (instruction.index,))}
        written = {graph.values[old] for old, _ in operator.writes} if operator else set()
        transfer_until = max(transfer_until, moment + instruction.overlap if instruction.overlap else -1)
        can_wait = operator and _can_join(operator) and not used & spilled and moment > transfer_until
        # What waits must fit beside this instruction, and also if it is run right afterwards.
        own_bytes, late_bytes = instruction.workspace_bytes, waiting.late_bytes(moment)
        room_bytes = max(own_bytes, waiting.workspace_bytes + (own_bytes if can_wait else 0))
        too_large = live[moment] - own_bytes + late_bytes + room_bytes > limit_bytes
        needed = used & waiting.written or written & waiting.used if can_wait else used & waiting.used
        if too_large or needed or moment <= transfer_until:
            order += waiting.groups.values()
            waiting = _Waiting()
        if not can_wait or operator is None:
            order.append([instruction])
            continue
        waiting.groups.setdefault(steps[instruction.index], []).append(instruction)
        waiting.used |= used
        waiting.written |= written
        waiting.workspace_bytes += own_bytes
        waiting.keep(b for value in operator.reads for b in copies[value] if b.first <= moment <= b.last)
    return [*order, *waiting.groups.values()]


def _can_join(operator: Operator) -> bool:
    return isinstance(operator.call, UpdateCall) and not operator.call.rows


@dataclass
class _Waiting:
    groups: dict[int, list[Instruction]] = field(default_factory=dict)
    used: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    workspace_bytes: int = 0
    _kept: set[Block] = field(default_factory=set)
    _ends: list[tuple[int, int]] = field(default_factory=list)
    _late_bytes: int = 0

    def keep(self, found: Iterable[Block]) -> None:
        for block in set(found) - self._kept:
            self._kept.add(block)
            heapq.heappush(self._ends, (block.last, block.size_bytes))

    def late_bytes(self, moment: int) -> int:
        """What the plan would have freed by now."""
        while self._ends and self._ends[0][0] < moment:
            self._late_bytes += heapq.heappop(self._ends)[1]
        return self._late_bytes


def _merged(members: Sequence[Operator]) -> Operator:
    first = members[0]
    if len(members) == 1 or not isinstance(first.call, UpdateCall):
        return first
    parts = [part for each in members if isinstance(each.call, UpdateCall) for part in each.call.members]
    return replace(
        first,
        reads=tuple(dict.fromkeys(value for each in members for value in each.reads)),
        writes=tuple(pair for each in members for pair in each.writes),
        module="",
        moved_bytes=sum(each.moved_bytes for each in members),
        call=replace(first.call, members=tuple(parts)),
    )


def total_cost(costs: Sequence[Cost]) -> Cost:
    """Each member keeps a workspace of its own, since an optimizer may work on all of them at once."""
    if len(costs) == 1:
        return costs[0]
    requests, start_bytes = [], 0
    for cost in costs:
        moved = [(r, None if r.offset_bytes is None else start_bytes + r.offset_bytes) for r in cost.requests]
        requests += [replace(request, offset_bytes=offset_bytes) for request, offset_bytes in moved]
        start_bytes += cost.workspace_bytes
    time_s, measured = math.fsum(cost.time_s for cost in costs), all(cost.measured for cost in costs)
    return Cost(time_s, start_bytes, measured, tuple(requests))

"""The least memory possible while one operator runs, as a minimum cut.

The operators that have run by then form a set that is closed under precedence, and the live bytes are the storages
that cross its border. That is a closure problem (Picard, 1976). Over the whole order its optimum bounds every order's
peak; over a window it is a move that leaves the rest alone. Kayaaslan et al. (2018) order series-parallel graphs by
the same cut.
"""

import numpy as np

from lowtide.compiled import kernel
from lowtide.solve.order.effort import Effort
from lowtide.solve.order.flow import SINK, SOURCE, source_side
from lowtide.solve.order.problem import UNLIMITED, Ints, Problem
from lowtide.solve.order.schedule import Schedule

_UNSEEN, _HELD = -1, -2


def split(problem: Problem, schedule: Schedule, start: int, stop: int, at: int, effort: Effort) -> Ints | None:
    """The window `start:stop`, rearranged so that the operator now at `at` runs in the least memory.

    Operators keep their order on each side of it. The window is None if the effort runs out first.
    """
    window = schedule.order[start:stop]
    nodes, node_count, arcs, arc_count = _network(problem, schedule, start, stop, at)
    ran = nodes[: at - start]
    effort.charge(len(window))
    side = source_side(node_count, arcs[:arc_count], ran[ran != SOURCE], effort)
    if side is None:
        return None
    before = side[nodes] > 0
    after = ~before
    before[at - start] = False
    return np.concatenate((window[before], schedule.order[at : at + 1], window[after]))


@kernel
def _classify(problem: Problem, schedule: Schedule, start: int, stop: int, at: int) -> tuple[Ints, int]:
    """A node for each position of the window. Ancestors of `at` are the source, and descendants the sink."""
    order, position = schedule.order, schedule.position
    nodes = np.empty(stop - start, np.int64)
    for index in range(len(nodes)):
        nodes[index] = _UNSEEN
    nodes[at - start] = SOURCE
    for here in range(at, start - 1, -1):
        if nodes[here - start] == SOURCE:
            for edge in range(problem.earlier_start[order[here]], problem.earlier_start[order[here] + 1]):
                if position[problem.earlier[edge]] >= start:
                    nodes[position[problem.earlier[edge]] - start] = SOURCE
    for here in range(at, stop):
        if here == at or nodes[here - start] == SINK:
            for edge in range(problem.later_start[order[here]], problem.later_start[order[here] + 1]):
                if position[problem.later[edge]] < stop:
                    nodes[position[problem.later[edge]] - start] = SINK
    node_count = 2
    for index in range(len(nodes)):
        if nodes[index] == _UNSEEN:
            nodes[index] = node_count
            node_count += 1
    return nodes, node_count


@kernel
def _add(arcs: Ints, count: int, tail: int, head: int, capacity: int) -> int:
    arcs[count, 0], arcs[count, 1], arcs[count, 2] = tail, head, capacity
    return count + 1


@kernel
def _network(problem: Problem, schedule: Schedule, start: int, stop: int, at: int) -> tuple[Ints, int, Ints, int]:
    """Each position's node, the node count, the arcs and their count.

    A storage is a node behind an arc of its size from its maker, with uncuttable arcs to its users: it is paid for
    once if its maker has run and any user has not. An uncuttable arc leads from each operator to those before it.
    """
    order, position, uses_start, uses = schedule.order, schedule.position, problem.uses_start, problem.uses
    nodes, node_count = _classify(problem, schedule, start, stop, at)
    most_arcs = 0
    storage_node = np.empty(len(problem.maker), np.int64)
    for operator in order[start:stop]:
        most_arcs += 1 + problem.earlier_start[operator + 1] - problem.earlier_start[operator]
        most_arcs += 2 * (uses_start[operator + 1] - uses_start[operator])
        for use in range(uses_start[operator], uses_start[operator + 1]):
            storage_node[uses[use]] = _UNSEEN
    for use in range(uses_start[order[at]], uses_start[order[at] + 1]):
        if uses[use] != problem.donor[order[at]]:
            storage_node[uses[use]] = _HELD

    arcs, count = np.empty((most_arcs, 3), np.int64), 0
    for here in range(start, stop):
        operator, node = order[here], nodes[here - start]
        if node == SOURCE:
            continue
        for use in range(uses_start[operator], uses_start[operator + 1]):
            storage = uses[use]
            if storage_node[storage] == _HELD or position[schedule.last_user[storage]] >= stop:
                continue
            if storage_node[storage] == _UNSEEN:
                maker = problem.maker[storage]
                tail = nodes[position[maker] - start] if maker >= 0 and position[maker] >= start else SOURCE
                if tail == SINK:
                    continue
                storage_node[storage] = node_count
                count = _add(arcs, count, tail, node_count, problem.size_bytes[storage])
                node_count += 1
            count = _add(arcs, count, storage_node[storage], node, UNLIMITED)
        if node == SINK:
            continue
        leaving_bytes = problem.made_bytes[operator]
        for made in range(problem.makes_start[operator], problem.makes_start[operator + 1]):
            if position[schedule.last_user[problem.makes[made]]] < stop:
                leaving_bytes -= problem.size_bytes[problem.makes[made]]
        count = _add(arcs, count, node, SINK, leaving_bytes)
        for edge in range(problem.earlier_start[operator], problem.earlier_start[operator + 1]):
            there = position[problem.earlier[edge]]
            if there >= start and nodes[there - start] != SOURCE:
                count = _add(arcs, count, node, nodes[there - start], UNLIMITED)
    return nodes, node_count, arcs, count

"""Chooses what to recompute by playing the step once: whenever memory is short, the cheapest value goes.

This is Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021), which here knows the future. A value's price is
the time to make it again, over its bytes and the wait for its next use. Values that are lost next to each other come
back together, so each adds to its neighbours' price; a union-find keeps their totals. Prices only rise as the step goes
on, so a heap of stale ones serves. About O(n log n).
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowtide.compiled import as_int, kernel, subkernel
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Plan
from lowtide.core.simulate import run_instructions, with_instructions
from lowtide.core.structure import MOVABLE, NONE, ONCE, READS, Bytes, Indices, Structure, structure_of

Seconds = NDArray[np.float64]
LEAST_S = 1e-7
"""Every operator must cost some time."""
_MOST_RUNS = 3
"""A plan with more instructions than this for each operator is thrashing."""
_DEPTH = 96
"""A value that needs more operators than this counts as very dear."""
_NEIGHBOURS = 0.25
_STALE = 1.15
"""A price that has risen by less than this is taken without another look at the others."""


class _Play(NamedTuple):
    """By value, but for the last three, which are by operator."""

    last_uses: Indices
    is_resident: NDArray[np.bool_]
    times_s: Seconds
    marks: Indices
    stack: Indices


def recomputing(
    structure: Structure,
    order: Indices,
    sizes_bytes: Bytes,
    workspaces_bytes: Bytes,
    times_s: Seconds,
    limit_bytes: int,
) -> Indices | None:
    """The operators to run, whose first runs are in this order, and whose live bytes stay within the limit."""
    runs = np.empty(_MOST_RUNS * len(order), np.int32)
    count = _play(structure, order, sizes_bytes[structure.storages], workspaces_bytes, times_s, limit_bytes, runs)
    return None if count == NONE else runs[:count].copy()


def reads_late(graph: Graph, plan: Plan) -> bool:
    """Some first run reads a value that was destroyed and made again. Its first runs alone are then no valid order."""
    destroyed = set[int]()
    for index in dict.fromkeys(each.index for each in plan.instructions if each.action is Action.RUN):
        if not destroyed.isdisjoint(graph.operators[index].reads):
            return True
        destroyed.update(old for old, _ in graph.operators[index].writes)
    return False


def replanned(graph: Graph, costs: Costs, plan: Plan, limit_bytes: int) -> Plan | None:
    """An unplaced plan with the same first runs, and no spills. `plan` must not read late."""
    order = np.fromiter(dict.fromkeys(each.index for each in plan.instructions if each.action is Action.RUN), np.int32)
    sizes_bytes = np.array([storage.size_bytes for storage in graph.storages], np.int64)
    workspaces_bytes = np.array([cost.workspace_bytes for cost in costs.operators], np.int64)
    times_s = np.array([max(cost.rerun_s, LEAST_S) for cost in costs.operators])
    runs = recomputing(structure_of(graph), order, sizes_bytes, workspaces_bytes, times_s, limit_bytes)
    return None if runs is None else with_instructions(graph, costs, plan, run_instructions(costs, runs))


@kernel
def early_updates(graph: Structure) -> Indices:
    """The listed order, with each update as soon as its tensors allow, and after the Python's last read."""
    count = len(graph.flags)
    turns, used_at, last_read = np.empty(count, np.int64), np.zeros(len(graph.storages), np.int64), 0
    for index in range(count):
        last_read = 2 * index if graph.flags[index] & READS else last_read
    for index in range(count):
        reads = graph.reads[graph.read_starts[index] : graph.read_starts[index + 1]]
        results = graph.results[graph.result_starts[index] : graph.result_starts[index + 1]]
        turn = last_read + 1 if graph.flags[index] & MOVABLE else 2 * index
        for value in reads:
            turn = max(turn, used_at[value] | 1) if graph.flags[index] & MOVABLE else turn
        for value in reads:
            used_at[value] = max(used_at[value], turn)
        for value in results:
            used_at[value] = turn
        turns[index] = turn * count + index
    return (np.sort(turns) % count).astype(np.int32)


@subkernel
def _uses(graph: Structure, order: Indices) -> tuple[Indices, Indices, Indices, NDArray[np.bool_]]:
    """Where each value's list of turns starts, those lists, each value's last turn, and whether it may be dropped.

    It may be if all that it is made from can still be had at its last use.
    """
    value_count, end = len(graph.storages), len(order)
    starts, last_uses = np.zeros(value_count + 2, np.int32), np.full(value_count, -1, np.int32)
    for value in graph.reads:
        starts[value + 2] += 1
    for value in range(value_count):
        starts[value + 2] += starts[value + 1]
    turns = np.empty(len(graph.reads), np.int32)
    for turn in range(end):
        index = order[turn]
        for value in graph.reads[graph.read_starts[index] : graph.read_starts[index + 1]]:
            turns[starts[value + 1]], last_uses[value] = turn, turn
            starts[value + 1] += 1
    for value in range(value_count):
        last_uses[value] = end if graph.is_output[value] else last_uses[value]
    available, may_go = last_uses.copy(), np.zeros(value_count, np.bool_)
    for index in order:
        deadline = -1 if graph.flags[index] & ONCE else end
        for value in graph.reads[graph.read_starts[index] : graph.read_starts[index + 1]]:
            deadline = min(deadline, available[value])
        for value in graph.results[graph.result_starts[index] : graph.result_starts[index + 1]]:
            available[value] = max(deadline, last_uses[value])
            may_go[value] = last_uses[value] <= deadline and not graph.is_output[value]
    return starts, turns, last_uses, may_go


@subkernel
def _root(parents: list[int], node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@subkernel
def _behind(graph: Structure, play: _Play, value: int, turn: int, mark: int, edge: list[int]) -> float:
    """The time to make it again at this turn. `edge` gets the values that this starts from, which are needed later."""
    edge.clear()
    play.stack[0], waiting, seen, time_s = graph.producers[value], 1, 0, 0.0
    while waiting and seen < _DEPTH:
        waiting, seen = waiting - 1, seen + 1
        index = play.stack[waiting]
        time_s += play.times_s[index]
        for read in graph.reads[graph.read_starts[index] : graph.read_starts[index + 1]]:
            maker = graph.producers[read]
            if play.last_uses[read] >= turn:
                edge.append(as_int(read))
            elif play.marks[maker] != mark:
                play.stack[waiting], play.marks[maker], waiting = maker, mark, waiting + 1
    return time_s * (1 + 15 * (waiting > 0))


@subkernel
def _missing(graph: Structure, play: _Play, index: int, mark: int, steps: Indices, pins: Indices) -> list[int]:
    """The turns of this operator and of all that must run again for it, in order. Their reads are pinned."""
    found, at = [as_int(steps[index])], 0
    play.stack[0], waiting = index, 1
    while at < waiting:
        for value in graph.reads[graph.read_starts[play.stack[at]] : graph.read_starts[play.stack[at] + 1]]:
            pins[value] += 1
            maker = graph.producers[value]
            if not play.is_resident[value] and play.marks[maker] != mark:
                play.stack[waiting], play.marks[maker], waiting = maker, mark, waiting + 1
                found.append(as_int(steps[maker]))
        at += 1
    heapq.heapify(found)
    return found


@kernel
def _play(
    graph: Structure, order: Indices, sizes: Bytes, workspaces: Bytes, times_s: Seconds, limit: int, runs: Indices
) -> int:
    """Fills `runs`, and returns how many there are; or `NONE`."""
    starts, turns, last_uses, may_go = _uses(graph, order)
    is_resident, steps = graph.producers == NONE, np.empty(len(order), np.int32)
    groups = np.full(len(sizes), NONE, np.int32)  # of a value that was dropped, its node in the union-find
    dependants = np.full(len(sizes), NONE, np.int32)  # the head of a list of the dropped values that need it
    marks, stack = np.zeros(len(order), np.int32), np.empty(len(order) + 1, np.int32)
    play = _Play(last_uses, is_resident, times_s, marks, stack)
    pins, stamps = np.zeros(len(sizes), np.int32), np.zeros(len(sizes), np.int64)
    heap, edge, near, links = [(0.0, 0, 0)], [0], [0], [(0, 0)]
    parents, totals_s, own_s = [0], [0.0], [0.0]
    heap.clear()
    live = count = mark = 0
    for value in range(len(sizes)):
        live += sizes[value] * is_resident[value]
    if live > limit:
        return NONE
    for value in range(len(sizes)):
        live -= sizes[value] * (is_resident[value] and last_uses[value] < 0)
    for turn in range(len(order)):
        steps[order[turn]] = turn

    for turn in range(len(order)):
        mark += 1
        due = _missing(graph, play, order[turn], mark, steps, pins)
        while due:
            index = order[heapq.heappop(due)]
            reads = graph.reads[graph.read_starts[index] : graph.read_starts[index + 1]]
            results = graph.results[graph.result_starts[index] : graph.result_starts[index + 1]]
            needed, donor = workspaces[index], graph.overwrites[index]
            for value in results:
                live -= sizes[value] * is_resident[value]  # the new copy replaces it
                needed += sizes[value] * (graph.sources[value] == NONE)
                is_resident[value] = False
            if donor != NONE and pins[donor] == 1 and last_uses[donor] <= turn:
                needed -= sizes[donor]

            while live + needed > limit:
                if not heap:
                    return NONE
                _, value, stamp = heapq.heappop(heap)
                if stamp != stamps[value] or pins[value] or not is_resident[value]:
                    continue
                while turns[starts[value]] <= turn:
                    starts[value] += 1
                mark += 1
                time_s, near_s = _behind(graph, play, value, turns[starts[value]], mark, edge), 0.0
                near.clear()
                for other in edge:
                    if not is_resident[other] and groups[other] != NONE:
                        near.append(_root(parents, as_int(groups[other])))
                link = as_int(dependants[value])
                while link != NONE:
                    node, link = links[link]
                    if own_s[node]:
                        near.append(_root(parents, node))
                for node in near:  # each group counts once
                    near_s, totals_s[node] = near_s + max(0.0, totals_s[node]), -abs(totals_s[node])
                for node in near:
                    totals_s[node] = abs(totals_s[node])
                price = (time_s + _NEIGHBOURS * near_s) / (sizes[value] * (turns[starts[value]] - turn))
                if heap and price > _STALE * heap[0][0]:
                    heapq.heappush(heap, (price, value, stamp))
                    continue
                groups[value], is_resident[value], live = len(parents), False, live - sizes[value]
                for node in near:
                    parents[node] = len(parents)
                for other in edge:
                    if graph.producers[other] != NONE:
                        links.append((len(parents), as_int(dependants[other])))
                        dependants[other] = len(links) - 1
                parents.append(len(parents))
                totals_s.append(time_s + near_s)
                own_s.append(time_s)

            if count == len(runs):
                return NONE
            runs[count], count = index, count + 1
            for value in results:
                is_resident[value], live = True, live + sizes[value]
                if groups[value] != NONE:
                    node = as_int(groups[value])
                    root = _root(parents, node)
                    totals_s[root], own_s[node], groups[value] = max(0.0, totals_s[root] - own_s[node]), 0.0, NONE
            for value in reads:
                pins[value] -= 1
            for touched in (reads, results):
                for value in touched:
                    if pins[value]:
                        continue
                    stamps[value] += 1
                    if last_uses[value] <= turn:
                        is_resident[value], live = False, live - sizes[value]
                    elif may_go[value] and sizes[value]:
                        price = times_s[graph.producers[value]] / (sizes[value] * (last_uses[value] - turn))
                        heapq.heappush(heap, (price, as_int(value), stamps[value]))
    return count

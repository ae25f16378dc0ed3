"""Brute force over plans, by shortest paths through what is resident."""

import heapq
import math
from dataclasses import replace
from functools import cache
from itertools import combinations, count

from lowtide.core.simulate import eager_plan
from lowtide.solve.remat import Search
from tests.graphs import random_problem


def least_added_s(graph, costs, budget_bytes, recompute=True, spill=False, order=None, staged=False):
    """The least time that any plan within the budget adds, with blocking transfers; infinite if there is none.

    `order` fixes the first runs. With `staged`, what is redone before each first run keeps that order too, and a fetch
    comes where its maker would. A spill takes no memory directly after its value is made, so it is put there in
    hindsight and charged with the first fetch. A value is freed only to make room.
    """
    sizes, operators, transfers = graph.sizes_bytes, graph.operators, costs.transfers
    if sum(sizes[value] for value in graph.initial) > budget_bytes:
        return math.inf
    ranks = {}
    for index in (None, *(order or ())):
        ranks["run", index] = len(ranks)
        for value in graph.initial if index is None else operators[index].results:
            ranks["fetch", value] = len(ranks)

    @cache
    def fullest(values, room_bytes):
        if sum(sizes[value] for value in values) <= room_bytes:
            return [values]
        found, free = [], frozenset(value for value in values if not sizes[value])
        for length in range(len(values - free), -1, -1):
            for kept in map(free.union, combinations(values - free, length)):
                if sum(sizes[value] for value in kept) <= room_bytes and not any(kept < other for other in found):
                    found.append(kept)
        return found

    def runs(ran, resident, stored, rank):
        for index, operator in enumerate(operators):
            again = index in ran
            if again and (operator.once or not recompute or (staged and ranks["run", index] <= rank)):
                continue
            if (not again and order and order[len(ran)] != index) or not resident.issuperset(operator.reads):
                continue
            if any(later == index and earlier not in ran for earlier, later in graph.first_run_order):
                continue
            for donated in {None, operator.overwrites}:
                gone = {donated, *(old for old, _ in operator.writes)}
                held = frozenset((*operator.reads, *operator.results)) - gone
                room_bytes = budget_bytes - costs.operators[index].workspace_bytes - sum(sizes[v] for v in held)
                for kept in fullest(resident - held - gone, room_bytes):
                    state = (ran | {index}, held | kept, stored, ranks["run", index] if again and staged else -1)
                    yield again * costs.operators[index].rerun_s, state

    def fetches(ran, resident, stored, rank):
        made = {*graph.initial, *(value for index in ran for value in operators[index].results)}
        updated = {
            old for index in ran for old, _ in operators[index].writes if graph.values[old] in graph.held_storages
        }
        for value in made - updated - resident:
            if graph.storages[graph.values[value]].spillable and (not staged or ranks["fetch", value] > rank):
                time_s = transfers.fetch_s(sizes[value]) + (value not in stored) * transfers.spill_s(sizes[value])
                for kept in fullest(resident, budget_bytes - sizes[value]) if sizes[value] else ():
                    yield time_s, (ran, kept | {value}, stored | {value}, ranks["fetch", value] if staged else -1)

    def is_dominated(ran, resident, stored, rank):
        return any(resident <= other for other in seen.get((ran, stored, rank), ()))

    ties, seen = count(), {}
    queue = [(0.0, next(ties), (frozenset(), frozenset(graph.initial), frozenset(), -1))]
    while queue:
        added_s, _, state = heapq.heappop(queue)
        if is_dominated(*state):
            continue
        seen.setdefault((state[0], *state[2:]), []).append(state[1])
        if len(state[0]) == len(operators) and state[1].issuperset(graph.outputs):
            return added_s
        for time_s, successor in (*runs(*state), *(fetches(*state) if spill else ())):
            if not is_dominated(*successor):
                heapq.heappush(queue, (added_s + time_s, next(ties), successor))
    return math.inf


def tight_cases(wanted, operator_count, levers):
    """(search, eager's plan, budget) for random graphs, with budgets between the floor and eager's own peak."""
    found = 0
    for seed in count():
        graph, costs = random_problem(seed, operator_count)
        costs = replace(costs, transfers=replace(costs.transfers, overlap=False))
        search, plan = Search(graph, costs, levers), eager_plan(graph, costs)
        if search.floor.size_bytes < plan.peak_bytes:
            yield search, plan, (search.floor.size_bytes + plan.peak_bytes) // 2
            found += 1
            if found == wanted:
                return

"""Lowers spills and fetches. Only once later kernels wait for a transfer may its bytes be written, read or freed."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from lowtide.core.structure import NONE, RUN, SPILL, ArrayPlan, Indices
from lowtide.planning.flat import FlatGraph
from lowtide.runtime.table import Chore, House, MoveHome, MoveState, Settle, Transfer
from lowtide.solve.quick.lifetimes import Lifetimes

Chores = defaultdict[int, list[Chore]]


def add_transfers(
    graph: FlatGraph, plan: ArrayPlan, lives: Lifetimes, variables: Indices, before: Chores, after: Chores
) -> None:
    """`variables` are by copy."""
    schedule, storages, is_held = plan.schedule, graph.structure.storages.tolist(), graph.is_held.tolist()
    spilled = {storages[value] for value in schedule.indices[schedule.actions == SPILL]}
    leaving, arriving, ending = defaultdict[int, list[int]](list), set[int](), defaultdict[int, list[int]](list)
    for value, moment in zip(lives.values.tolist(), lives.last[lives.blocks].tolist(), strict=True):
        ending[moment].append(value)

    def moved(value: int, at_home: str, in_memory: str, *arguments: int) -> Chore:
        at = storages[value]
        return MoveHome(at_home, (at, *arguments)) if at in graph.away else MoveState(in_memory, (at, *arguments[1:]))

    def settled(values: Iterable[int], verb: str) -> list[Chore]:
        return [moved(value, verb, "settle") if is_held[storages[value]] else Settle(value) for value in values]

    def arrived(values: Iterable[int]) -> list[Chore]:
        due = sorted(arriving.intersection(values))
        arriving.difference_update(due)
        return settled(due, "arrive")

    for moment, (action, index, overlap) in enumerate(np.stack(schedule[:3], axis=1).tolist()):
        copies = lives.read_copies[lives.read_starts[moment] : lives.read_starts[moment + 1]]
        chores = arrived(lives.values[copies].tolist()) if arriving else []
        if action == RUN:
            results = lives.values[lives.copy_starts[moment] : lives.copy_starts[moment + 1]].tolist()
            written = (storages[value] for value in results if storages[value] in graph.away)
            chores += [MoveHome("change", (at,)) for at in written if is_held[at]]
        elif action == SPILL and is_held[storages[index]]:
            leaving[moment + overlap].append(index)
            chores.append(moved(index, "spill", "spill"))
        elif action == SPILL:
            leaving[moment + overlap].append(index)
            chores += [House(storages[index], index, int(variables[copies[0]]))] * (index in graph.bound_home)
            chores.append(Transfer(True, index, int(variables[copies[0]]), NONE))
        else:
            arriving.add(index)
            variable, offset = int(variables[copy := lives.copy_starts[moment]]), int(plan.offsets[copy])
            if is_held[storages[index]]:
                chores.append(moved(index, "fetch", "fetch", variable, offset, int(graph.sizes_bytes[storages[index]])))
            else:
                chores.append(Transfer(False, index, variable, offset))
        state = {storages[value]: value for value in ending[moment] if is_held[storages[value]]}
        later = [
            *settled(leaving.pop(moment, ()), "settle"),
            *arrived(ending[moment] if moment + 1 < len(schedule.actions) else set(arriving)),
            *(moved(value, "leave", "evict") for at, value in state.items() if at in spilled or at in graph.away),
        ]
        for table, new in ((before, chores), (after, later)):
            if new:
                table[moment] += new

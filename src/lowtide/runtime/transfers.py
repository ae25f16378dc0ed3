"""Lowers spills and fetches. Only once later kernels wait for a transfer may its bytes be written, read or freed."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from lowtide.core.structure import RUN, SPILL, ArrayPlan, Indices
from lowtide.planning.flat import FlatGraph
from lowtide.runtime.table import Chore, MoveState, Settle, Transfer
from lowtide.solve.quick.lifetimes import Lifetimes

Chores = defaultdict[int, list[Chore]]


def add_transfers(
    graph: FlatGraph,
    plan: ArrayPlan,
    lives: Lifetimes,
    variables: Indices,
    asynchronous: bool,
    before: Chores,
    after: Chores,
) -> None:
    """`variables` are by copy. Those of storages from outside are the storages themselves."""
    schedule, homes = plan.schedule, graph.structure.storages.tolist()
    is_held = dict(zip(lives.values.tolist(), (variables < len(graph.sizes_bytes)).tolist(), strict=True))
    spilled = {homes[value] for value in schedule.indices[schedule.actions == SPILL]}
    leaving, arriving, ending = defaultdict[int, list[int]](list), set[int](), defaultdict[int, list[int]](list)
    for value, moment in zip(lives.values.tolist(), lives.last[lives.blocks].tolist(), strict=True):
        ending[moment].append(value)

    def settled(values: Iterable[int]) -> list[Chore]:
        return [MoveState("settle", (homes[v],)) if is_held[v] else Settle(v) for v in values if asynchronous]

    def arrived(values: Iterable[int]) -> list[Chore]:
        due = sorted(arriving.intersection(values))
        arriving.difference_update(due)
        return settled(due)

    for moment, (action, index, overlap) in enumerate(np.stack(schedule[:3], axis=1).tolist()):
        copies = lives.read_copies[lives.read_starts[moment] : lives.read_starts[moment + 1]]
        chores = arrived(lives.values[copies].tolist()) if arriving else []
        if action == SPILL:
            leaving[moment + overlap].append(index)
            chores.append(
                MoveState("spill", (homes[index],))
                if is_held[index]
                else Transfer(True, index, int(variables[copies[0]]), 0)
            )
        elif action != RUN:
            arriving.add(index)
            offset, size_bytes = (
                int(plan.offsets[copy := lives.copy_starts[moment]]),
                int(graph.sizes_bytes[homes[index]]),
            )
            chores.append(
                MoveState("fetch", (homes[index], offset, size_bytes))
                if is_held[index]
                else Transfer(False, index, int(variables[copy]), offset)
            )
        evicted = dict.fromkeys(homes[value] for value in ending[moment] if is_held[value] and homes[value] in spilled)
        later = [
            *settled(leaving.pop(moment, ())),
            *arrived(ending[moment]),
            *(MoveState("evict", (at,)) for at in evicted),
        ]
        for table, new in ((before, chores), (after, later)):
            if new:
                table[moment] += new

"""A plan's collectives under FSDP2, each with the moment at which it begins."""

import numpy as np

from lowtide.core import link
from lowtide.core.graph import GATHER, WAIT
from lowtide.core.structure import RUN, Schedule
from lowtide.distributed.turns import REDUCTION, Planned
from lowtide.ir.calls import KernelCall
from lowtide.planning.flat import FlatGraph
from lowtide.solve.quick.lifetimes import lifetimes, live_bytes


def planned_turns(graph: FlatGraph, schedule: Schedule, room_bytes: int, has_arena: bool) -> list[Planned]:
    """The plan has left `room_bytes` for gathers in flight. With no arena, they also get what is below its peak."""
    structure, count, runs = graph.structure, len(schedule.actions), np.flatnonzero(schedule.actions == RUN)
    names, messages, compute_s = list[str](), list[link.Message](), [0.0] * count
    for moment, index in zip(runs.tolist(), schedule.indices[runs].tolist(), strict=True):
        operator, time_s = graph.examples[graph.kinds[index]], graph.costs[graph.kinds[index]].time_s
        if operator.target == GATHER and isinstance(operator.call, KernelCall):
            size_bytes = graph.sizes_bytes[structure.storages[structure.results[structure.result_starts[index]]]]
            names.append(operator.call.args[1])
            messages.append(link.Message(moment, time_s, int(size_bytes)))
        elif operator.communicates and operator.target != WAIT:
            names.append(REDUCTION)
            messages.append(link.Message(moment, time_s))
        else:
            compute_s[moment] = time_s
    spare_bytes = np.full(count, room_bytes, np.int64)
    if messages and not has_arena:
        lives = lifetimes(structure, schedule)
        sizes_bytes = graph.sizes_bytes[structure.storages[lives.values[heads := lives.heads]]]
        live = live_bytes(lives.born[heads], lives.last[heads], sizes_bytes, count)[1:-1] + schedule.workspaces_bytes
        spare_bytes += live.max() - live
    return list(map(Planned, names, link.starts(messages, compute_s, spare_bytes.tolist())))

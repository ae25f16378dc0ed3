"""The link between a sharded model's ranks, as one queue beside compute: when each gather begins, and what that hides.

A gather begins just after an earlier collective of its plan, into a buffer of its own. It takes only bytes that the
plan has to spare, so the plan's promise holds. O(instructions + the moments that gathers span).
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from lowtide.core.costs import Costs
from lowtide.core.graph import GATHER, WAIT, Graph
from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import blocks, live_bytes, run_instructions

ROOM = "gathers ahead"
"""The name of a storage that only holds room for them."""
_MARGIN = 2.0
"""A gather is given this many times its predicted time, since reductions share the link."""


class Message(NamedTuple):
    """A gather, or the start of a reduction."""

    moment: int
    time_s: float
    gathered_bytes: int = 0


def starts(messages: Sequence[Message], compute_s: Sequence[float], spare_bytes: Sequence[int]) -> list[int]:
    """For each, the place of the message after which it begins, or else its own. The last two are by moment.

    Gathers begin in their order, as late as still hides them, and no earlier than there is room.
    """
    clocks_s, moments = [0.0, *accumulate(compute_s)], [each.moment for each in messages]
    gathers = [(at, each) for at, each in enumerate(messages) if each.gathered_bytes]
    points_s, found, link_s = [clocks_s[moment] for moment in moments], list(range(len(messages))), math.inf
    for at, each in reversed(gathers):
        link_s = min(link_s, points_s[at]) - _MARGIN * each.time_s
        found[at] = min(at, bisect_right(points_s, link_s) - 1)
    start, free_bytes = 0, list(spare_bytes)
    for at, each in gathers:
        first = moments[max(start, found[at])]
        tight = (moment for moment in range(each.moment, first, -1) if free_bytes[moment] < each.gathered_bytes)
        found[at] = start = bisect_left(moments, next(tight, first))
        for moment in range(moments[start] + 1, each.moment + 1):
            free_bytes[moment] -= each.gathered_bytes
    return found


def with_link(graph: Graph, costs: Costs, plan: Plan) -> Plan:
    """Its times without what runs beside compute. Eager's gathers have all the room that they want."""
    if not costs.transfers.can_hide or not graph.has_gathers:
        return plan
    live = live_bytes(blocks(graph, plan.instructions), len(plan.instructions))
    room_bytes = sum(each.size_bytes for each in graph.storages if each.name == ROOM)
    spare_bytes = [room_bytes + (plan.peak_bytes - each) * (plan.arena_peak_bytes is None) for each in live[1:]]
    eager = run_instructions(costs, range(len(graph.operators)))
    return replace(
        plan,
        time_s=plan.time_s - _hidden_s(graph, costs, plan.instructions, spare_bytes),
        eager_time_s=plan.eager_time_s - _hidden_s(graph, costs, eager, [sum(graph.sizes_bytes)] * len(eager)),
    )


def _hidden_s(graph: Graph, costs: Costs, instructions: Sequence[Instruction], spare_bytes: Sequence[int]) -> float:
    messages, compute_s = list[Message](), [0.0] * len(instructions)
    awaited, senders = dict[int, int](), dict[int, int]()
    for moment, each in enumerate(instructions):
        if each.action is not Action.RUN:
            continue
        operator, time_s = graph.operators[each.index], costs.operators[each.index].time_s
        if operator.target == GATHER:
            awaited[moment] = len(messages)
            messages.append(Message(moment, time_s, graph.sizes_bytes[operator.makes[0]]))
        elif operator.communicates and operator.target != WAIT:
            senders |= dict.fromkeys(operator.results, len(messages))
            messages.append(Message(moment, time_s))
        else:
            compute_s[moment] = time_s
        if operator.target == WAIT and operator.reads[0] in senders:
            awaited[moment] = senders[operator.reads[0]]
    begun, done_s, clock_s, link_s = defaultdict[int, list[int]](list), dict[int, float](), 0.0, 0.0
    for at, start in enumerate(starts(messages, compute_s, spare_bytes)):
        begun[messages[start].moment + (start < at)].append(at)
    for moment, time_s in enumerate(compute_s):
        for at in begun.get(moment, ()):
            done_s[at] = link_s = max(link_s, clock_s) + messages[at].time_s
        clock_s = max(clock_s, done_s[awaited[moment]] if moment in awaited else 0.0) + time_s
    return math.fsum([*compute_s, *(each.time_s for each in messages)]) - max(clock_s, link_s)

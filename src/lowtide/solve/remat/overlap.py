"""Hides transfers behind compute: spills start as soon as their value exists, and fetches are issued early.

Only lifetimes grow, and only where the budget has room, so the instructions stay valid and within it.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Instruction
from lowtide.core.simulate import blocks, live_bytes


def overlap_transfers(
    graph: Graph, costs: Costs, instructions: Sequence[Instruction], budget_bytes: int
) -> tuple[Instruction, ...]:
    """`instructions` have blocking transfers. O(instructions + reads + the moments that transfers span)."""
    timeline = _Timeline(graph, costs, _spill_at_once(graph, instructions), budget_bytes)
    ends = timeline.spill_ends()
    starts = timeline.fetch_starts(ends)
    order = sorted(range(len(timeline.instructions)), key=lambda at: (starts.get(at, at), at not in starts))
    places = {at: place for place, at in enumerate(order)}
    return tuple(
        replace(timeline.instructions[at], overlap=places[ends[at]] - places[at])
        if at in ends
        else timeline.instructions[at]
        for at in order
    )


def _made(graph: Graph, instruction: Instruction) -> tuple[int, ...]:
    if instruction.action is Action.RUN:
        return graph.operators[instruction.index].results
    return (instruction.index,) if instruction.action is Action.FETCH else ()


def _spill_at_once(graph: Graph, instructions: Sequence[Instruction]) -> list[Instruction]:
    """Each spill directly after the instruction that made its copy."""
    births: dict[int, int] = {}
    keys = []
    for moment, instruction in enumerate(instructions):
        births.update((value, moment) for value in _made(graph, instruction))
        keys.append((births.get(instruction.index, -1), 1) if instruction.action is Action.SPILL else (moment, 0))
    return [instructions[moment] for moment in sorted(range(len(instructions)), key=keys.__getitem__)]


class _Timeline:
    """The spare bytes at each moment, which transfers take in turn."""

    def __init__(self, graph: Graph, costs: Costs, instructions: list[Instruction], budget_bytes: int) -> None:
        self.graph, self.transfers, self.instructions = graph, costs.transfers, instructions
        self.spare_bytes = budget_bytes - np.array(
            live_bytes(blocks(graph, instructions), len(instructions))[1:], np.int64
        )
        times_s = (
            costs.operators[instruction.index].time_s if instruction.action is Action.RUN else 0.0
            for instruction in instructions
        )
        self.starts_s = [0.0, *accumulate(times_s)]
        self.uses: dict[int, list[int]] = defaultdict(list)
        """The moments that read or spill each value."""
        self.barriers: dict[int, list[int]] = defaultdict(list)
        """The moments that make each value anew, or write over it."""
        for moment, instruction in enumerate(instructions):
            changed = _made(graph, instruction)
            if instruction.action is Action.RUN:
                operator = graph.operators[instruction.index]
                changed += tuple(old for old, _ in operator.writes)
                changed += () if operator.overwrites is None else (operator.overwrites,)
                for value in operator.reads:
                    self.uses[value].append(moment)
            elif instruction.action is Action.SPILL:
                self.uses[instruction.index].append(moment)
            for value in changed:
                self.barriers[value].append(moment)

    def spill_ends(self) -> dict[int, int]:
        """The last moment that each spill runs beside."""
        ends, engine_s = {}, 0.0
        for moment, instruction in enumerate(self.instructions):
            if instruction.action is not Action.SPILL:
                continue
            size_bytes, uses, barriers = (
                self.graph.sizes_bytes[instruction.index],
                self.uses[instruction.index],
                self.barriers[instruction.index],
            )
            engine_s = max(engine_s, self.starts_s[moment]) + self.transfers.spill_s(size_bytes)
            barrier = next((at for at in barriers if at > moment), len(self.instructions))
            held = uses[bisect_left(uses, barrier) - 1]  # it is resident this long in any case
            end = max(held, min(barrier, bisect_left(self.starts_s, engine_s)) - 1)
            tight = np.flatnonzero(self.spare_bytes[held + 1 : end + 1] < size_bytes)
            end = held + int(tight[0]) if len(tight) else end
            while end > moment and self.instructions[end].action is not Action.RUN:
                end -= 1
            self.spare_bytes[held + 1 : end + 1] -= size_bytes
            ends[moment] = end
            engine_s = min(engine_s, self.starts_s[end + 1])  # compute waits for the rest
        return ends

    def fetch_starts(self, ends: dict[int, int]) -> dict[int, int]:
        """The moment before which each fetch is issued: as late as still hides it and those queued behind it."""
        spilled_until = {self.instructions[moment].index: end for moment, end in ends.items()}
        starts, engine_s = {}, self.starts_s[-1]
        for moment in reversed(range(len(self.instructions))):
            if self.instructions[moment].action is not Action.FETCH:
                continue
            value = self.instructions[moment].index
            size_bytes = self.graph.sizes_bytes[value]
            engine_s = min(engine_s, self.starts_s[moment]) - self.transfers.fetch_s(size_bytes)
            last = max(at for at in (*self.uses[value], *self.barriers[value]) if at < moment)
            start = min(moment, max(last + 1, spilled_until[value] + 1, bisect_right(self.starts_s, engine_s) - 1))
            tight = np.flatnonzero(self.spare_bytes[start:moment] < size_bytes)
            start += int(tight[-1]) + 1 if len(tight) else 0
            self.spare_bytes[start:moment] -= size_bytes
            starts[moment] = start
            engine_s = max(engine_s, self.starts_s[start])
        return starts

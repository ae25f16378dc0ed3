"""Hides transfers behind compute: spills start as soon as their value exists, and fetches are issued early.

Only lifetimes grow, and only where the budget has room, so the instructions stay valid and within it.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Instruction
from lowtide.core.simulate import blocks, live_bytes


def overlap_transfers(
    graph: Graph,
    costs: Costs,
    instructions: Sequence[Instruction],
    budget_bytes: int,
    margin: float = 1.0,
    kept_bytes: int = 0,
) -> tuple[Instruction, ...]:
    """`instructions` have blocking transfers. O(instructions + reads + the moments that transfers span).

    Each transfer is given `margin` times its predicted time, where there is room. Fetches leave `kept_bytes` to spills.
    """
    timeline = _Timeline(graph, costs, _spill_at_once(graph, instructions), budget_bytes, margin, kept_bytes)
    timeline.play()
    starts, ends = timeline.starts, timeline.ends
    order = sorted(range(len(timeline.instructions)), key=lambda at: (starts.get(at, at), at not in starts))
    places = {at: place for place, at in enumerate(order)}
    for at in starts:  # a spill that was to end with a fetch ends with what now precedes that moment
        places[at] = -1
    last = list(accumulate((places[at] for at in range(len(order))), max))
    return tuple(
        replace(timeline.instructions[at], overlap=last[ends[at]] - places[at])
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


class _Spill(NamedTuple):
    moment: int
    value: int
    needed_until: int
    """Its value is resident this long in any case."""
    barrier: int
    """The moment that makes its value anew, or writes over it."""
    done_s: float
    safe_s: float


class _Timeline:
    """Plays the step against the clock. Transfers take the bytes that each moment has to spare."""

    def __init__(
        self,
        graph: Graph,
        costs: Costs,
        instructions: list[Instruction],
        budget_bytes: int,
        margin: float,
        kept_bytes: int,
    ) -> None:
        self.graph, self.transfers, self.instructions = graph, costs.transfers, instructions
        self.margin, self.kept_bytes = margin, kept_bytes
        live = live_bytes(blocks(graph, instructions), len(instructions))[1:]
        self.spare_bytes = budget_bytes - np.array(live, np.int64)
        self.times_s = [
            costs.operators[each.index].time_s if each.action is Action.RUN else 0.0 for each in instructions
        ]
        self.uses: dict[int, list[int]] = defaultdict(list)
        """The moments that read or spill each value."""
        self.barriers: dict[int, list[int]] = defaultdict(list)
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
        self.starts, self.ends = dict[int, int](), dict[int, int]()
        """By the moment of a fetch, the one before which it is issued; and by that of a spill, its last."""
        self.flying, self.waiting = list[_Spill](), self._fetches()
        self.arrivals_s: dict[int, float] = {}
        self.clock_s = self.spills_s = self.fetches_s = 0.0

    def _fetches(self) -> deque[tuple[int, int]]:
        """Each with the moment from which it is due: as late as still hides it and those queued behind it."""
        starts_s, found = [0.0, *accumulate(self.times_s)], deque[tuple[int, int]]()
        engine_s = starts_s[-1]
        for moment, each in reversed(list(enumerate(self.instructions))):
            if each.action is Action.FETCH:
                time_s = self.margin * self.transfers.fetch_s(self.graph.sizes_bytes[each.index])
                engine_s = min(engine_s, starts_s[moment]) - time_s
                earlier = (at for at in (*self.uses[each.index], *self.barriers[each.index]) if at < moment)
                found.appendleft((moment, max(max(earlier, default=-1) + 1, bisect_right(starts_s, engine_s) - 1)))
        return found

    def play(self) -> None:
        for moment, instruction in enumerate(self.instructions):
            for spill in [each for each in self.flying if each.barrier <= moment or each.safe_s <= self.clock_s]:
                self._end(spill, moment)
            while self._draining_bytes(moment) > max(0, self.spare_bytes[moment]):
                self._end(next(each for each in self.flying if each.needed_until < moment), moment)
            while self.waiting and self._may_fetch(moment, *self.waiting[0]):
                self._fetch(moment, self.waiting.popleft()[0])
            if instruction.action is Action.RUN:
                reads = self.graph.operators[instruction.index].reads
                self.clock_s = max([self.clock_s, *(self.arrivals_s.pop(value, 0.0) for value in reads)])
                self.clock_s += self.times_s[moment]
            elif instruction.action is Action.SPILL:
                self._spill(moment, instruction.index)
        for spill in list(self.flying):
            self._end(spill, len(self.instructions))

    def _draining_bytes(self, moment: int) -> int:
        return sum(self.graph.sizes_bytes[each.value] for each in self.flying if each.needed_until < moment)

    def _end(self, spill: _Spill, before: int) -> None:
        self.flying.remove(spill)
        self.ends[spill.moment], self.clock_s = before - 1, max(self.clock_s, spill.done_s)

    def _spill(self, moment: int, value: int) -> None:
        uses, time_s = self.uses[value], self.transfers.spill_s(self.graph.sizes_bytes[value])
        barrier = next((at for at in self.barriers[value] if at > moment), len(self.instructions))
        self.spills_s = max(self.spills_s, self.clock_s) + time_s
        safe_s = self.spills_s + (self.margin - 1) * time_s
        self.flying.append(_Spill(moment, value, uses[bisect_left(uses, barrier) - 1], barrier, self.spills_s, safe_s))

    def _may_fetch(self, moment: int, needed_at: int, due: int) -> bool:
        value = self.instructions[needed_at].index
        if needed_at == moment or due > moment:
            return needed_at == moment
        size_bytes = self.graph.sizes_bytes[value]
        if self.spare_bytes[moment:needed_at].min() < size_bytes + self.kept_bytes:
            return False
        for spill in [each for each in self.flying if each.done_s <= self.clock_s]:
            if spill.value == value or self.spare_bytes[moment] - self._draining_bytes(moment) < size_bytes:
                self._end(spill, moment)
        has_room = self.spare_bytes[moment] - self._draining_bytes(moment) >= size_bytes
        return has_room and all(each.value != value for each in self.flying)

    def _fetch(self, moment: int, needed_at: int) -> None:
        value = self.instructions[needed_at].index
        self.spare_bytes[moment:needed_at] -= self.graph.sizes_bytes[value]
        self.fetches_s = max(self.fetches_s, self.clock_s) + self.transfers.fetch_s(self.graph.sizes_bytes[value])
        self.arrivals_s[value] = self.fetches_s
        self.starts[needed_at] = moment

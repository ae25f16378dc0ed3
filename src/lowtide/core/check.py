"""The checker: replays a plan in plain integers and trusts nothing.

It shares no code with the solvers or with `simulate`. Every plan passes it before it is written or run.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

from lowtide.core.costs import Costs
from lowtide.core.errors import PlanError, for_another_graph
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Instruction, Plan


@dataclass(eq=False)
class _Copy:
    label: str
    size_bytes: int
    born: int
    last_use: int
    offset: int | None = None
    in_flight_until: int = -1
    source: "_Copy | None" = None
    """The copy that it is written into in place."""
    donor: "_Copy | None" = None
    """The copy whose bytes it takes, if that one dies at its birth."""

    @property
    def parent(self) -> "_Copy | None":
        return self.donor if self.donor and self.donor.last_use == self.born else self.source


def check(graph: Graph, plan: Plan, costs: Costs | None = None, budget_bytes: int | None = None) -> None:
    """Raise `PlanError` with the first fault. Without `costs`, the plan's own workspace sizes are believed."""
    if plan.graph_digest != graph.digest:
        raise for_another_graph("the plan")
    copies = _Replay(graph, plan, costs).copies
    peak_bytes, arena_peak_bytes = _account(graph, plan, copies)
    if plan.peak_bytes != peak_bytes:
        raise PlanError(
            f"the plan claims a peak of {plan.peak_bytes:,} bytes, but its instructions reach {peak_bytes:,}"
        )
    if plan.arena_peak_bytes not in (None, arena_peak_bytes):
        raise PlanError(
            f"the plan promises {plan.arena_peak_bytes:,} bytes, but its addresses need {arena_peak_bytes:,}"
        )
    if len(plan.instructions) == len(graph.operators) and plan.order_bound_bytes > peak_bytes:
        raise PlanError(f"the plan's order bound of {plan.order_bound_bytes:,} bytes is above its own peak")
    if budget_bytes is not None and plan.promise_bytes > budget_bytes:
        raise PlanError(f"the plan needs {plan.promise_bytes:,} bytes, over the budget of {budget_bytes:,}")


class _Replay:
    """Walks the instructions, and collects every copy of every value with its last use."""

    def __init__(self, graph: Graph, plan: Plan, costs: Costs | None) -> None:
        self.graph, self.plan, self.costs = graph, plan, costs
        self.copies: list[_Copy] = []
        self.resident: dict[int, _Copy] = {}
        self.spilled: set[int] = set()
        self.ran: set[int] = set()
        self.random_to_run = [index for index, operator in enumerate(graph.operators) if operator.random][::-1]
        made = {value for op in graph.operators for value in (*op.makes, *(new for _, new in op.writes))}
        self.now, self.away, self.streamed = -1, set(plan.homes.fetched), set(plan.homes.streamed)
        self.state = {graph.values[value] for value in range(len(graph.values)) if value not in made}
        lasting = {graph.values[value] for value in graph.outputs}
        if not (self.away <= lasting and self.streamed <= self.state - self.away):
            raise PlanError("a storage that has a home does not outlast the step, or is streamed and is no state")
        for value in range(len(graph.values)):
            if value not in made and graph.values[value] in self.away:
                self.spilled.add(value)
            elif value not in made:
                self.make(value, None)
        for self.now, instruction in enumerate(plan.instructions):
            known = graph.operators if instruction.action is Action.RUN else graph.values
            if not 0 <= instruction.index < len(known):
                raise self.fault(f"cannot {instruction.action} {instruction.index}, which is not in the graph")
            {Action.RUN: self.run, Action.SPILL: self.spill, Action.FETCH: self.fetch}[instruction.action](instruction)
        self.now = len(plan.instructions)
        for index, operator in enumerate(graph.operators):
            if index not in self.ran:
                raise PlanError(f"operator {operator.name!r} never runs")
        for value in graph.outputs:
            if graph.values[value] in self.away:
                if value not in self.spilled:
                    raise PlanError(f"output value {value} is not at home when the plan ends")
            elif value not in self.resident:
                raise PlanError(f"output value {value} is not resident when the plan ends")
            else:
                self.resident[value].last_use = self.now

    def fault(self, what: str) -> PlanError:
        return PlanError(f"instruction {self.now}: {what}")

    def make(self, value: int, offset: int | None) -> _Copy:
        at = self.graph.values[value]
        size_bytes = 0 if at in self.streamed else self.graph.storages[at].size_bytes
        self.resident[value] = copy = _Copy(f"value {value}", size_bytes, self.now, self.now, offset)
        self.copies.append(copy)
        return copy

    def use(self, value: int, user: str, until: int) -> _Copy:
        if value not in self.resident:
            raise self.fault(f"{user} needs value {value}, which has not been made or was destroyed in place")
        copy = self.resident[value]
        copy.last_use = max(copy.last_use, until)
        return copy

    def offsets(self, instruction: Instruction, count: int) -> tuple[int | None, ...]:
        if self.plan.arena_peak_bytes is None:
            return (None,) * count
        if len(instruction.offsets) != count:
            raise self.fault(f"it has {len(instruction.offsets)} offsets for {count} new values")
        return instruction.offsets

    def run(self, instruction: Instruction) -> None:
        operator = self.graph.operators[instruction.index]
        user = f"operator {operator.name!r}"
        if instruction.index not in self.ran:
            self.first_run(instruction.index, user)
        elif operator.once:
            raise self.fault(f"{user} has a side effect, and runs twice")
        needed_bytes = self.costs.operators[instruction.index].workspace_bytes if self.costs else 0
        if instruction.workspace_bytes < needed_bytes:
            raise self.fault(
                f"{user} gets a workspace of {instruction.workspace_bytes:,} bytes, and needs {needed_bytes:,}"
            )
        read = {value: self.use(value, user, self.now) for value in operator.reads}
        for old, new in operator.writes:
            if read[old].in_flight_until >= self.now:
                raise self.fault(f"{user} writes value {old} while it is being spilled")
            del self.resident[old]
            if self.graph.values[old] in self.state:
                self.spilled.discard(old)
            self.make(new, read[old].offset).source = read[old]
        for value, offset in zip(operator.makes, self.offsets(instruction, len(operator.makes)), strict=True):
            self.make(value, offset).donor = None if operator.overwrites is None else read[operator.overwrites]
        if operator.overwrites is not None and read[operator.overwrites].in_flight_until == self.now:
            raise self.fault(f"{user} may overwrite value {operator.overwrites} as its spill ends")
        if instruction.workspace_bytes:
            if self.plan.arena_peak_bytes is not None and instruction.workspace_offset is None:
                raise self.fault(f"the workspace of {user} has no offset")
            label = f"the workspace of {user}"
            self.copies.append(
                _Copy(label, instruction.workspace_bytes, self.now, self.now, instruction.workspace_offset)
            )

    def first_run(self, index: int, user: str) -> None:
        operator = self.graph.operators[index]
        if operator.random and self.random_to_run.pop() != index:
            raise self.fault(f"random {user} first runs out of eager's order")
        for earlier in operator.after:
            if earlier not in self.ran:
                raise self.fault(f"{user} must come after operator {self.graph.operators[earlier].name!r}")
        self.ran.add(index)

    def spill(self, instruction: Instruction) -> None:
        at = self.graph.values[instruction.index]
        if at in self.streamed or not (self.graph.storages[at].spillable or at in self.away):
            raise self.fault(f"value {instruction.index} cannot be spilled")
        if not 0 <= instruction.overlap < len(self.plan.instructions) - self.now:
            raise self.fault("the spill overlaps instructions that do not exist")
        copy = self.use(instruction.index, "the spill", self.now + instruction.overlap)
        copy.in_flight_until = max(copy.in_flight_until, self.now + instruction.overlap)
        self.spilled.add(instruction.index)

    def fetch(self, instruction: Instruction) -> None:
        if instruction.index not in self.spilled:
            raise self.fault(f"value {instruction.index} is fetched, but it was not spilled or has since been updated")
        if instruction.index in self.resident and self.resident[instruction.index].in_flight_until >= self.now:
            raise self.fault(f"value {instruction.index} is fetched while it is being spilled")
        self.make(instruction.index, *self.offsets(instruction, 1))


def _account(graph: Graph, plan: Plan, copies: list[_Copy]) -> tuple[int, int]:
    """The peak of live bytes, and of the resident arena plus all that is outside it."""
    end = len(plan.instructions)
    replaced = {copy.parent for copy in copies}
    born, dying = defaultdict(list), defaultdict(list)
    for copy in copies:
        if copy.parent is None:
            born[copy.born].append(copy)
        elif copy.offset != copy.parent.offset:
            raise PlanError(
                f"instruction {copy.born}: {copy.label} overwrites {copy.parent.label}, but has another offset"
            )
        if copy not in replaced:
            dying[copy.last_use].append(copy)
        if copy.offset is not None and copy.last_use == end:
            raise PlanError(f"{copy.label} outlasts the step, so it must be outside the arena")

    live_bytes = outside_bytes = peak_bytes = top = 0
    ranges: list[tuple[int, int]] = []
    labels: dict[int, str] = {}
    ceiling = None  # the lowest release so far: only pages below it can remain from the previous call
    holes: list[tuple[int, int]] = []
    moments = []
    for now in range(-1, end + 1):
        release_to = plan.instructions[now].release_to if 0 <= now < end else None
        if release_to is not None:
            if release_to < (ranges[-1][1] if ranges else 0):
                raise PlanError(f"instruction {now}: it releases arena pages that are in use")
            top, ceiling = min(top, release_to), release_to if ceiling is None else min(ceiling, release_to)
            holes = _except(holes, release_to, math.inf)
        for copy in born[now]:
            live_bytes += copy.size_bytes
            if copy.offset is None:
                outside_bytes += copy.size_bytes
            elif copy.size_bytes:
                _occupy(ranges, labels, copy, copy.offset, graph.alignment_bytes or 1)
                top = max(top, copy.offset + copy.size_bytes)
                holes = _except(holes, copy.offset, copy.offset + copy.size_bytes)
        for start, stop in plan.instructions[now].holes if 0 <= now < end else ():
            if not 0 <= start < stop <= top or any(a < stop and start < b for a, b in (*ranges, *holes)):
                raise PlanError(f"instruction {now}: the hole at {start} is not a gap in the resident arena")
            holes.append((start, stop))
        peak_bytes = max(peak_bytes, live_bytes)
        released_bytes = sum(stop - start for start, stop in holes) if now < end - 1 else 0
        moments.append((outside_bytes - released_bytes, top, ceiling))
        for copy in dying[now]:
            live_bytes -= copy.size_bytes
            if copy.offset is None:
                outside_bytes -= copy.size_bytes
            elif copy.size_bytes:
                del ranges[bisect_left(ranges, (copy.offset, 0))]
    carried = top
    return peak_bytes, max(
        outside + max(top, carried if ceiling is None else min(carried, ceiling)) for outside, top, ceiling in moments
    )


def _except(holes: list[tuple[int, int]], first: int, end: float) -> list[tuple[int, int]]:
    below = [(start, min(stop, first)) for start, stop in holes if start < first]
    return below + [(max(start, int(end)), stop) for start, stop in holes if stop > end]


def _occupy(ranges: list[tuple[int, int]], labels: dict[int, str], copy: _Copy, offset: int, alignment: int) -> None:
    if offset < 0 or offset % alignment:
        raise PlanError(
            f"instruction {copy.born}: {copy.label} is at {offset}, which is negative or not aligned to {alignment}"
        )
    place = bisect_left(ranges, (offset, 0))
    for start, stop in ranges[max(0, place - 1) : place + 1]:
        if start < offset + copy.size_bytes and offset < stop:
            raise PlanError(f"instruction {copy.born}: {copy.label} overlaps {labels[start]} in the arena")
    insort(ranges, (offset, offset + copy.size_bytes))
    labels[offset] = copy.label

"""Lowers a graph to tasks, so that the search has one rule to keep: a run finds what it reads.

A spill is a task that makes a stored twin of a value, with no bytes; a fetch is a second way to make the value, from
its twin. Updating state voids the twin. An ordering of first runs is a value with no bytes. A source task makes the
initial values and a sink reads the outputs. Times are in units of the mean operator's.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Instruction
from lowtide.solve.remat.state import (
    DESTROY,
    DONATE,
    FIRST_OPERATOR,
    MAKE,
    NONE,
    READ,
    SINK,
    SOURCE,
    TASK,
    USE,
    VALUE,
    VOID,
)

_UNLIMITED = 2**30
LEAST_TIME = 1e-4
"""Added to every task, so that work which is free is still not repeated for nothing."""


@dataclass(frozen=True)
class Levers:
    recompute: bool = True
    spill: bool = False
    homes: bool = False
    """State may stay away between steps, where it does not fit otherwise."""

    @property
    def name(self) -> str:
        return "remat" if not self.spill else "joint" if self.recompute else "spill"


@dataclass(frozen=True)
class Tasks:
    tasks: np.ndarray
    uses: np.ndarray
    values: np.ndarray
    instructions: tuple[Instruction, ...]
    """The instruction of each task from FIRST_OPERATOR on."""
    unit_s: float

    @cached_property
    def operator_count(self) -> int:
        return int(np.count_nonzero(self.tasks["fewest"])) - FIRST_OPERATOR

    @cached_property
    def mean_bytes(self) -> float:
        sizes = self.values["size_bytes"]
        return max(1.0, float(sizes.sum()) / max(1, int(np.count_nonzero(sizes))))

    @cached_property
    def least_time(self) -> float:
        """Of a sequence that adds no work."""
        return float(self.tasks["time"][self.tasks["fewest"] > 0].sum())

    @cached_property
    def event_count(self) -> int:
        """Of such a sequence."""
        return max(1, int(self.tasks["use_count"][self.tasks["fewest"] > 0].sum()))

    def encode(self, instructions: Iterable[Instruction]) -> np.ndarray:
        count = FIRST_OPERATOR + self.operator_count
        transfers = {
            (instruction.action, instruction.index): at
            for at, instruction in enumerate(self.instructions[self.operator_count :], count)
        }
        tasks = (
            FIRST_OPERATOR + instruction.index
            if instruction.action is Action.RUN
            else transfers[instruction.action, instruction.index]
            for instruction in instructions
        )
        return np.array([SOURCE, *tasks, SINK], np.uint32)

    def decode(self, sequence: np.ndarray) -> tuple[Instruction, ...]:
        return tuple(self.instructions[task - FIRST_OPERATOR] for task in sequence[1:-1].tolist())


def can_spill(graph: Graph, value: int) -> bool:
    storage = graph.storages[graph.values[value]]
    return storage.spillable and storage.size_bytes > 0


def lower(graph: Graph, costs: Costs, levers: Levers, exposed: float = 1.0) -> Tasks:
    """`exposed` is the share of a transfer's time that is charged; the rest is expected to hide behind compute."""
    sizes, count = graph.sizes_bytes, len(graph.values)
    spilled = [value for value in range(count) if levers.spill and can_spill(graph, value)]
    twins = {value: count + at for at, value in enumerate(spilled)}
    values = np.zeros(count + len(twins) + len(graph.first_run_order), VALUE)
    values["size_bytes"][:count] = sizes
    values["orders"][count + len(twins) :] = True
    orderings: dict[int, list[tuple[int, int]]] = {}
    for token, (earlier, later) in enumerate(graph.first_run_order, count + len(twins)):
        orderings.setdefault(earlier, []).append((token, MAKE))
        orderings.setdefault(later, []).append((token, READ))
    always_resident = set(graph.initial).intersection(graph.outputs).difference(twins)
    unit_s = costs.total_s / len(graph.operators) if costs.total_s else 1.0
    tasks = np.zeros(FIRST_OPERATOR + len(graph.operators) + 2 * len(twins), TASK)
    uses: list[tuple[int, int]] = []
    instructions: list[Instruction] = []

    def define(task: int, events: list[tuple[int, int]], time_s: float, own_bytes: int, fewest: int, most: int) -> None:
        tasks[task] = (time_s / unit_s + LEAST_TIME, own_bytes, len(uses), len(events), fewest, most, 0, NONE)
        uses.extend(events)

    define(SOURCE, [(value, MAKE) for value in graph.initial], 0, sum(sizes[value] for value in graph.initial), 1, 1)
    define(SINK, [(value, READ) for value in dict.fromkeys(graph.outputs)], 0, 0, 1, 1)
    for index, (operator, cost) in enumerate(zip(graph.operators, costs.operators, strict=True)):
        kinds = {value: READ for value in operator.reads if value not in always_resident}
        if operator.overwrites is not None:
            kinds[operator.overwrites] = DONATE
        for old, _ in operator.writes:
            kinds[old] = DESTROY
            if old in twins and graph.values[old] in graph.held_storages:
                kinds[twins[old]] = VOID
        events = [*kinds.items(), *((value, MAKE) for value in operator.results), *orderings.get(index, ())]
        own_bytes = cost.workspace_bytes + sum(sizes[value] for value in operator.makes)
        most = _UNLIMITED if levers.recompute and not operator.once else 1
        define(FIRST_OPERATOR + index, events, cost.rerun_s, own_bytes, 1, most)
        instructions.append(Instruction(Action.RUN, index, cost.workspace_bytes))
    values["maker"][list(graph.producers)] = [FIRST_OPERATOR + index for index in graph.producers.values()]
    for value, twin in twins.items():
        spill = FIRST_OPERATOR + len(instructions)
        spill_s, fetch_s = costs.transfers.spill_s(sizes[value]), costs.transfers.fetch_s(sizes[value])
        define(spill, [(value, READ), (twin, MAKE)], exposed * spill_s, 0, 0, _UNLIMITED)
        define(spill + 1, [(twin, READ), (value, MAKE)], exposed * fetch_s, sizes[value], 0, _UNLIMITED)
        values["maker"][twin], values["fetcher"][value] = spill, spill + 1
        instructions += [Instruction(Action.SPILL, value), Instruction(Action.FETCH, value)]
    return Tasks(tasks, np.array(uses, USE), values, tuple(instructions), unit_s)

"""Takes recomputations and spills out of a plan, for as long as it still fits: what a smaller batch needs of it.

Leaving out a repeat keeps the copy before it alive instead. Those that save most time for their bytes go first.
A round is O(instructions × repeats) in NumPy, and a few rounds free what the earlier ones made useless.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import blocks, live_bytes, with_instructions

_ROUNDS = 3


def relaxed(graph: Graph, costs: Costs, plan: Plan, limit_bytes: float) -> Plan:
    """An unplaced plan. Its peak is within the limit if that of `plan` was."""
    instructions = plan.instructions
    for _ in range(_ROUNDS):
        if len(instructions) == len(graph.operators) or not (spare := _spare(graph, costs, instructions, limit_bytes)):
            break
        instructions = _without(instructions, spare)
        instructions = _without(instructions, _useless(graph, instructions))
    return plan if instructions is plan.instructions else with_instructions(graph, costs, plan, instructions)


def _spare(graph: Graph, costs: Costs, instructions: Sequence[Instruction], limit_bytes: float) -> set[int]:
    """The moments of repeats whose earlier copies there is room to keep."""
    last_use, ran, repeats = dict.fromkeys(graph.initial, 0), set(), []
    for moment, instruction in enumerate(instructions):
        index = instruction.index
        if instruction.action is Action.SPILL:
            last_use[index] = moment
            continue
        operator = graph.operators[index] if instruction.action is Action.RUN else None
        results = operator.results if operator else (index,)
        if (not operator or index in ran) and all(value in last_use for value in results):
            gaps = [(last_use[value], graph.sizes_bytes[value]) for value in results]
            size_bytes = sum(size for _, size in gaps)
            time_s = costs.operators[index].rerun_s if operator else costs.transfers.fetch_s(size_bytes)
            repeats.append((time_s / max(1, size_bytes), moment, gaps))
        last_use.update(dict.fromkeys(operator.reads + results if operator else results, moment))
        if operator:
            ran.add(index)
            for destroyed, _ in operator.writes:
                del last_use[destroyed]
    live, spare = np.array(live_bytes(blocks(graph, instructions), len(instructions))[1:]), set()
    for _, moment, gaps in sorted(repeats, reverse=True):
        start = min((since for since, _ in gaps), default=moment)
        if live[start : moment + 1].max() + sum(size for _, size in gaps) <= limit_bytes:
            spare.add(moment)
            for since, size_bytes in gaps:
                live[since : moment + 1] += size_bytes
    return spare


def _useless(graph: Graph, instructions: Sequence[Instruction]) -> set[int]:
    """The moments of repeats and spills whose results nothing reads."""
    first_runs = {each.index: at for at, each in reversed(list(enumerate(instructions))) if each.action is Action.RUN}
    needed, fetched, useless = set(graph.outputs), set(), set()
    for moment, instruction in reversed(list(enumerate(instructions))):
        index = instruction.index
        if instruction.action is Action.FETCH and index in needed:
            needed.remove(index)
            fetched.add(index)
        elif instruction.action is Action.SPILL and index in fetched:
            fetched.remove(index)
            needed.add(index)
        elif instruction.action is not Action.RUN:
            useless.add(moment)
        elif moment == first_runs[index] or not needed.isdisjoint(graph.operators[index].results):
            needed.difference_update(graph.operators[index].results)
            needed.update(graph.operators[index].reads)
        else:
            useless.add(moment)
    return useless


def _without(instructions: Sequence[Instruction], moments: set[int]) -> tuple[Instruction, ...]:
    """A spill still ends where it did."""
    kept = list(accumulate(moment not in moments for moment in range(len(instructions))))
    return tuple(
        replace(each, overlap=kept[moment + each.overlap] - kept[moment]) if each.overlap else each
        for moment, each in enumerate(instructions)
        if moment not in moments
    )

"""Spills as an ILP. It is exact for all plans that run each operator once in a given order, with blocking transfers.

No such plan gains by spilling later than directly after a value is made, or by fetching earlier than directly before a
read. So there are O(reads) candidate instructions.
"""

from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import run_instructions
from lowtide.solve.ilp.remat import first_runs
from lowtide.solve.ilp.subsequence import Choice, choose
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Search
from lowtide.solve.remat.tasks import can_spill

SPACE = "plans that run each operator once in this order, with blocking transfers"


def solve_spill(search: Search, plan: Plan, budget_bytes: int, limits: Limits) -> Choice:
    """The fastest spills and fetches around the first runs of `plan`."""
    graph = search.graph

    def transfers(action: Action, values: tuple[int, ...]) -> list[Instruction]:
        return [Instruction(action, value) for value in dict.fromkeys(values) if can_spill(graph, value)]

    instructions = transfers(Action.SPILL, graph.initial)
    for instruction in run_instructions(search.costs, first_runs(plan)):
        operator = graph.operators[instruction.index]
        instructions += [
            *transfers(Action.FETCH, operator.reads),
            instruction,
            *transfers(Action.SPILL, operator.results),
        ]
    return choose(search, plan, instructions + transfers(Action.FETCH, graph.outputs), SPACE, budget_bytes, limits)

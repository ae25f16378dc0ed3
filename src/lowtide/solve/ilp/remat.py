"""Recomputation as an ILP, with or without spills, over the stages of Checkmate (Jain et al., MLSys 2020).

It is exact for these plans: first runs keep a given order; before each of them and before the end, any earlier
operators may run once more, in that order; a value may be spilled directly after it is first made, and fetched where
its maker might run again (initial values first); transfers block. There are O(operators²) candidate instructions.
"""

from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import run_instructions
from lowtide.solve.ilp.subsequence import Choice, choose
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Search
from lowtide.solve.remat.tasks import can_spill

SPACE = "plans with this order of first runs that redo each earlier step at most once before each, in that order"


def first_runs(plan: Plan) -> list[int]:
    return list(
        dict.fromkeys(instruction.index for instruction in plan.instructions if instruction.action is Action.RUN)
    )


def solve_remat(search: Search, plan: Plan, budget_bytes: int, limits: Limits) -> Choice:
    """The fastest staged plan with the first runs of `plan`."""
    graph = search.graph
    instructions: list[Instruction] = []
    stage: list[Instruction] = []  # all that may be redone so far

    def offer_spills(values: tuple[int, ...]) -> None:
        for value in values:
            if search.levers.spill and can_spill(graph, value):
                instructions.append(Instruction(Action.SPILL, value))
                stage.append(Instruction(Action.FETCH, value))

    offer_spills(graph.initial)
    for instruction in run_instructions(search.costs, first_runs(plan)):
        instructions += [*stage, instruction]
        if not graph.operators[instruction.index].once:
            stage.append(instruction)
        offer_spills(graph.operators[instruction.index].results)
    return choose(search, plan, instructions + stage, SPACE, budget_bytes, limits)

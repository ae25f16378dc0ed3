"""Recomputation as an ILP, with or without spills, over the stages of Checkmate (Jain et al., MLSys 2020).

It is exact for these plans: first runs keep a given order; before each of them and before the end, any earlier
operators may run once more, in that order; a value may be spilled directly after it is first made, and fetched where
its maker might run again (initial values first); transfers block. There are O(operators²) candidate instructions.
"""

from collections.abc import Iterable

from lowtide.core.plan import Action, Instruction, Plan
from lowtide.core.simulate import run_instructions
from lowtide.solve.ilp.subsequence import Choice, choose
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Search
from lowtide.solve.remat.tasks import can_spill

SPACE = "plans with this order of first runs that redo each earlier step at most once before each, in that order"
SPACE_AT_READS = "plans with this order of first runs that redo only short chains, directly before a read"
_CHAIN = 3
_NEAR = 4
"""A value that was used this few runs ago is not worth making again."""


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


def solve_remat_at_reads(search: Search, plan: Plan, budget_bytes: int, limits: Limits) -> Choice:
    """For graphs too large for stages. A value is made again only where it is read: O(reads) candidates."""
    graph, order = search.graph, first_runs(plan)
    runs = dict(zip(order, run_instructions(search.costs, order), strict=True))
    last_use = dict.fromkeys(graph.initial, -_NEAR)

    def transfers(action: Action, values: Iterable[int]) -> list[Instruction]:
        return [Instruction(action, value) for value in values if search.levers.spill and can_spill(graph, value)]

    def makers(values: Iterable[int], depth: int) -> set[int]:
        found = {at for v in values if (at := graph.producers.get(v)) is not None and not graph.operators[at].once}
        return found.union(*(makers(graph.operators[at].reads, depth - 1) for at in found if depth > 1))

    instructions = transfers(Action.SPILL, graph.initial)
    for moment, index in enumerate(order):
        operator = graph.operators[index]
        old = [value for value in operator.reads if moment - last_use[value] >= _NEAR]
        instructions += [*transfers(Action.FETCH, old), *(runs[at] for at in sorted(makers(old, _CHAIN))), runs[index]]
        instructions += transfers(Action.SPILL, operator.results)
        last_use.update(dict.fromkeys(operator.reads + operator.results, moment))
    instructions += transfers(Action.FETCH, graph.outputs)
    return choose(search, plan, instructions, SPACE_AT_READS, budget_bytes, limits)

"""Recomputation as an ILP, with or without spills, over the stages of Checkmate (Jain et al., MLSys 2020).

It is exact for these plans: first runs keep a given order; before each of them and before the end, any earlier
operators may run once more, in that order; a value may be spilled directly after it is first made, and fetched where
its maker might run again (initial values first); transfers block. There are O(operators²) candidate steps.
"""

from lowtide.core.plan import Action, Plan, Step
from lowtide.core.simulate import run_steps
from lowtide.solve.ilp.subsequence import Choice, choose
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Search
from lowtide.solve.remat.tasks import can_spill

SPACE = "plans with this order of first runs that redo each earlier step at most once before each, in that order"


def first_runs(plan: Plan) -> list[int]:
    return list(dict.fromkeys(step.index for step in plan.steps if step.action is Action.RUN))


def solve_remat(search: Search, plan: Plan, budget_bytes: int, limits: Limits) -> Choice:
    """The fastest staged plan with the first runs of `plan`."""
    graph = search.graph
    steps: list[Step] = []
    stage: list[Step] = []  # all that may be redone so far

    def offer_spills(values: tuple[int, ...]) -> None:
        for value in values:
            if search.levers.spill and can_spill(graph, value):
                steps.append(Step(Action.SPILL, value))
                stage.append(Step(Action.FETCH, value))

    offer_spills(graph.initial)
    for step in run_steps(search.costs, first_runs(plan)):
        steps += [*stage, step]
        if not graph.operators[step.index].once:
            stage.append(step)
        offer_spills(graph.operators[step.index].results)
    return choose(search, plan, steps + stage, SPACE, budget_bytes, limits)

"""Spills as an ILP. It is exact for all plans that run each operator once in a given order, with blocking transfers.

No such plan gains by spilling later than directly after a value is made, or by fetching earlier than directly before a
read. So there are O(reads) candidate steps.
"""

from lowtide.core.plan import Action, Plan, Step
from lowtide.core.simulate import run_steps
from lowtide.solve.ilp.remat import first_runs
from lowtide.solve.ilp.subsequence import Choice, choose
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Search
from lowtide.solve.remat.tasks import can_spill

SPACE = "plans that run each operator once in this order, with blocking transfers"


def solve_spill(search: Search, plan: Plan, budget_bytes: int, limits: Limits) -> Choice:
    """The fastest spills and fetches around the first runs of `plan`."""
    graph = search.graph

    def transfers(action: Action, values: tuple[int, ...]) -> list[Step]:
        return [Step(action, value) for value in dict.fromkeys(values) if can_spill(graph, value)]

    steps = transfers(Action.SPILL, graph.initial)
    for step in run_steps(search.costs, first_runs(plan)):
        operator = graph.operators[step.index]
        steps += [*transfers(Action.FETCH, operator.reads), step, *transfers(Action.SPILL, operator.results)]
    return choose(search, plan, steps + transfers(Action.FETCH, graph.outputs), SPACE, budget_bytes, limits)

"""A plan that computes every operand again just before its use, so that no fault of a repeat hides behind a search."""

from lowtide.core.simulate import eager_plan, run_instructions, with_instructions
from lowtide.solve import address

MAX_DEPTH = 3


def wasteful_plan(graph, costs, _budget, limits, _levers, place, *_):
    resident, order = set(graph.initial), []

    def repeats(value, depth):
        """The operators that make it again, or None."""
        index = graph.producers.get(value)
        if index is None or (operator := graph.operators[index]).once or depth > MAX_DEPTH:
            return None
        needed = [each for each in operator.reads if each not in resident or each in dict(operator.writes)]
        if len(needed) > 1 or (earlier := repeats(needed[0], depth + 1) if needed else []) is None:
            return None
        return [*earlier, index]

    for index, operator in enumerate(graph.operators):
        for at in (*(each for value in operator.reads for each in repeats(value, 0) or ()), index):
            order.append(at)
            resident.difference_update(old for old, _ in graph.operators[at].writes)
            resident.update(graph.operators[at].results)
    plan = with_instructions(graph, costs, eager_plan(graph, costs), run_instructions(costs, order))
    return address.place(graph, costs, plan, limits) if place else plan

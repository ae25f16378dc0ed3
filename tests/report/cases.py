"""A case whose figures follow from arithmetic: a chain of layers, with activations of 1 KiB and weights of 256 B."""

from dataclasses import replace

from lowtide.core.plan import Solve
from lowtide.report.case import CaseResult, Run, Tradeoff
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from tests.graphs import training_chain


def chain_case(layers=4, **changes):
    graph, costs = training_chain(layers)
    ordered = reorder(graph, costs, Limits.after(60))
    placed = place(graph, costs, ordered, Limits.after(60))
    solve = Solve("remat", "search", 2.0, 1.5, "every plan", 0.1)
    tradeoffs = (
        Tradeoff("remat", 0.1, 0.125, False, 6000, 6400, 0.2, 0.5, solve),
        Tradeoff("remat", 1, 0.3, True, 5000, 5000, 0.9, 0.5, solve),
    )
    runs = {"order": Run("SUCCESS", None, 7200, 7168, 15.0, 16.0)}
    return replace(CaseResult("chain", "train", 1, {}, graph, costs, ordered, placed, tradeoffs, {}, runs), **changes)

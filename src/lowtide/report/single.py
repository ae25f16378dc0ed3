"""The report for one graph and one plan: solves what the page sets beside that plan, in about the time given."""

from time import process_time

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.core.progress import working
from lowtide.core.simulate import eager_plan
from lowtide.report.case import LEVERS, CaseResult, last_solve
from lowtide.report.page import page
from lowtide.report.points import tradeoff
from lowtide.report.table import Row, row
from lowtide.report.view import view
from lowtide.solve.address import place
from lowtide.solve.limits import Limits
from lowtide.solve.order import reorder
from lowtide.solve.sweep import sweep, sweep_tiles

_SWEEPS = ((0.1, 0.25, 0.5, 0.75, 1.0), (0.25, 0.5, 1.0), (0.5,))
"""The first that there is time for is used."""
_PASSES_A_POINT = 15
"""Whatever its timeout, a point takes about as long as this many passes over the graph, to place and check it."""


@working("planning the curves of the report")
def single_page(
    graph: Graph, costs: Costs, asked: Plan, settings: Row, limits: Limits, tiled: tuple[Graph, Costs] | None = None
) -> str:
    """`settings` are cells of the case's row: `model`, and whichever of `mode`, `batch_size`, `budget`... are known.

    `tiled` is the graph that `asked` is for, if that was cut into tiles.
    """
    ordered = placed = asked
    if tiled or last_solve(asked, *LEVERS) or len(asked.instructions) > len(graph.operators):
        ordered = reorder(graph, costs, limits.share(0.15))
        placed = place(graph, costs, ordered, limits.share(0.1))
    started_s = process_time()
    eager_plan(graph, costs)
    least_s, lever_s = _PASSES_A_POINT * (process_time() - started_s), limits.remaining_s / (len(LEVERS) - (not tiled))
    savings = next((each for each in _SWEEPS if len(each) * least_s <= lever_s), _SWEEPS[-1])
    swept = sweep(graph, costs, ordered, savings, lever_s / len(savings), limits)
    if tiled:
        swept["tiles"] = sweep_tiles(*tiled, ordered, savings, lever_s / len(savings), limits)
    plans = {tradeoff(lever, point): point.plan for lever, points in swept.items() for point in points}
    case = CaseResult(
        settings["model"],
        settings.get("mode", ""),
        settings.get("batch_size", 0),
        graph=graph,
        costs=costs,
        ordered=ordered,
        asked=asked,
        tiled=tiled,
        placed=None if placed.arena_peak_bytes is None else placed,
        tradeoffs=tuple(plans),
        drawn={point.name: plan for point, plan in plans.items()},
    )
    return page([row(case) | settings], [view(case)], savings)

"""The report for one graph and one plan: solves what the page sets beside that plan, within the limits given."""

from lowtide.analysis.points import tradeoff
from lowtide.core.budget import Budget
from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.progress import working
from lowtide.planning.plan import solved
from lowtide.planning.request import Outcome, PlanRequest, Target
from lowtide.planning.sweep import sweep
from lowtide.report.case import LEVERS, CaseResult, last_solve
from lowtide.report.page import page
from lowtide.report.table import Row, row
from lowtide.report.view import view
from lowtide.solve.limits import Limits

_SWEEPS = ((0.1, 0.25, 0.5, 0.75, 1.0), (0.25, 0.5, 1.0), (0.5,))
"""The first that there is time for is used."""
_PASSES_A_POINT = 20
"""Whatever its timeout, a point takes about as long as this many passes over the graph, to place and check it."""


@working("planning the curves of the report")
def single_page(graph: Graph, costs: Costs, asked: Outcome, settings: Row, limits: Limits, exact: bool = True) -> str:
    """`settings` are cells of the case's row: `model`, and whichever of `mode`, `batch_size`, `budget`... are known."""
    is_used = {"tiles": asked.graph.tiling, "offload": asked.graph.homes.storages}
    levers = [lever for lever in LEVERS if is_used.get(lever, True)]
    target, apart = Target.named(costs.device), asked.ungrouped or asked
    only_reorders = not (apart.graph.tiling or apart.graph.homes.storages or last_solve(apart.plan, *LEVERS))
    reordered = apart if only_reorders else solved(graph, costs, target, PlanRequest(Budget(), limits.anew(0.25)))
    least, per_lever = Limits.after(0), limits.left * 0.75 / len(levers)
    least.spend_passes(_PASSES_A_POINT, len(graph.operators))
    savings = next((each for each in _SWEEPS if len(each) * least.account.spent <= per_lever), _SWEEPS[-1])
    swept = sweep(graph, costs, reordered.plan, savings, limits.allowing(per_lever / len(savings)), levers, exact)
    outcomes = {tradeoff(lever, point): point.outcome for lever, points in swept.items() for point in points}
    case = CaseResult(
        settings["model"],
        settings.get("mode", ""),
        settings.get("batch_size", 0),
        graph=graph,
        costs=reordered.costs,
        ordered=reordered.plan,
        asked=reordered.plan if only_reorders else asked.plan,
        placed=None if reordered.plan.arena_peak_bytes is None else reordered.plan,
        tradeoffs=tuple(outcomes),
        drawn={point.name: outcome.plan for point, outcome in outcomes.items()},
        rewritten={each.graph.digest: (each.graph, each.costs) for each in (asked, *outcomes.values())},
    )
    return page([row(case) | settings], [view(case)], savings)

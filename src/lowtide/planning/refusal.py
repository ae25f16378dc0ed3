"""Puts an outcome that does not fit into words: why not, and what would."""

from lowtide.core.budget import format_bytes
from lowtide.core.errors import BudgetError
from lowtide.core.graph import Graph
from lowtide.planning.request import Outcome, PlanRequest
from lowtide.solve.remat.floor import peak_floor


def refusal(whole: Graph, outcome: Outcome, request: PlanRequest, inexact: str) -> BudgetError:
    """`whole` is the graph that was asked for. `inexact` is how the caller's user gives up eager's bits."""
    graph, budget_bytes = outcome.graph, outcome.budget_bytes or 0
    floor = peak_floor(graph, outcome.costs, request.levers.spill)
    is_proven = budget_bytes < floor.size_bytes
    ways = [f"ask for {outcome.minimum_bytes} bytes or more"]
    if graph.alignment_bytes is not None and graph.resident_bytes < budget_bytes:
        ways.append("use a smaller batch")
    if not request.levers.spill and peak_floor(graph, outcome.costs, spill=True).size_bytes <= budget_bytes:
        ways.append("allow spills")
    if not is_proven and outcome.plan.cut_short:
        ways.append("try again on a less busy machine" if outcome.was_stopped else "raise the timeout")
    if request.exact and request.tiles and all(operator.call for operator in whole.operators):
        from lowtide.planning.tiling import inexact_would_help

        ways += [inexact] * inexact_would_help(whole, graph)
    size = format_bytes(budget_bytes)
    verdict = f"no plan was found that fits in {size}. None can go below {format_bytes(floor.size_bytes)}, as"
    return BudgetError(
        f"{f'no plan can fit in {size}:' if is_proven else verdict} {floor.reason}. The lowest peak found is "
        f"{format_bytes(outcome.minimum_bytes)}; {', or '.join(ways)}",
        outcome.minimum_bytes,
    )

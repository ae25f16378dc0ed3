"""What the stages that make or read plans share. None of it needs the profiled device."""

from dataclasses import replace

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.planning.request import Target
from lowtide.solve.limits import Limits
from stages.common import Record
from stages.schema import settings


def planned_costs(record: Record, graph: Graph) -> Costs:
    """The profile, with what its device adds to every step. All plans of a case are made and read with these."""
    costs = record.costs(graph)
    return Target.named(costs.device).completed(graph, costs)


def limits() -> Limits:
    """For one solve."""
    solver = settings().solver
    return replace(Limits.after(solver.timeout, solver.name), seed=solver.seed, only_ilps=solver.method == "ilp")


def times_of(plan: Plan, total_s: float | None = None) -> list[float | None]:
    return [*(solve.elapsed_s for solve in plan.solves), total_s]

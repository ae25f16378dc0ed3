"""Opens a plan's file as an outcome: with the graph that the plan is for, with its homes and merged updates."""

from pathlib import Path

from lowtide.core.costs import Costs
from lowtide.core.errors import for_another_graph
from lowtide.core.graph import Graph
from lowtide.core.simulate import eager_plan
from lowtide.formats import files
from lowtide.planning.request import Outcome
from lowtide.solve.groups import merged
from lowtide.solve.homes import homed


def read_outcome(path: Path, graph: Graph, costs: Costs) -> Outcome:
    """`graph` has the plan's tiles, if there are any. The plan is not yet checked."""
    _, groups = files.read_rewrites(path)
    if not groups:
        plan = files.read_plan(path, graph)
        apart = Outcome(graph, costs, eager_plan(graph, costs)) if plan.homes.storages else None
        return Outcome(*homed(graph, costs, plan.homes), plan, ungrouped=apart)
    try:
        grouped, totals = merged(graph, costs, groups)
    except KeyError:
        raise for_another_graph(path) from None
    apart = Outcome(graph, costs, eager_plan(graph, costs))
    return Outcome(grouped, totals, files.read_plan(path, grouped), ungrouped=apart)

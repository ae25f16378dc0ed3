"""Sweeps the savings for recomputation, for spills, for both and for tiles. Each point is a complete, placed plan."""

from dataclasses import replace

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.formats.files import write_costs, write_graph, write_plan
from lowtide.formats.records import to_json
from lowtide.report.points import tradeoff
from lowtide.solve.sweep import sweep, sweep_tiles
from stages.common import Done, Record, continue_from, cores, refusing
from stages.points import swept_costs
from stages.schema import settings
from stages.solving import limits


def solve(record: Record) -> Done:
    graph, chosen = record.graph(), settings().remat_spill
    costs, ordered = swept_costs(record.costs(graph)), record.plan(graph, "reorder")
    gaps = replace(limits(), overhead_gap=chosen.gap, address_gap=settings().address.gap)
    terms = chosen.savings, settings().solver.timeout, gaps
    swept = sweep(graph, costs, ordered, *terms, [lever for lever in chosen.levers if lever != "tiles"])
    tiled = _in_tiles(graph, costs) if "tiles" in chosen.levers else None
    if tiled and (points := sweep_tiles(tiled[0], tiled[1], ordered, *terms)):
        write_graph(record.path("remat_spill", "tiled"), tiled[0])
        write_costs(record.path("remat_spill", "tiled-profile"), tiled[1])
        swept["tiles"] = points
    tradeoffs = []
    for lever, points in swept.items():
        own = tiled if tiled and lever == "tiles" else (graph, costs)
        for point in points:
            tradeoffs.append(tradeoff(lever, point))
            write_plan(record.path("remat_spill", tradeoffs[-1].name), *own, point.plan)
    deepest = (f"{lever} {last.reached:z.0%} for +{last.plan.overhead:.0%}" for lever, (*_, last) in swept.items())
    return Done(", ".join(deepest), to_json(tuple(tradeoffs)))


def _in_tiles(graph: Graph, costs: Costs) -> tuple[Graph, Costs] | None:
    """With the smallest exact tiles that help, if any do. Finding them takes PyTorch's schemas, but runs no kernel."""
    try:
        from lowtide.planning.tiled_costs import costs_from_whole
        from lowtide.planning.tiling import levels
    except ImportError:
        return None
    *_, finest = levels(graph, exact=True)
    return None if finest.graph is graph else (finest.graph, costs_from_whole(graph, costs, finest.graph))


if __name__ == "__main__":
    with refusing():
        work = solve if settings().remat_spill.enabled else None
        continue_from("reorder", "remat_spill", work, cores())

"""Sweeps the savings for recomputation, for spills and for both. Each point is a complete, placed plan."""

from dataclasses import replace

from lowtide.formats.files import write_plan
from lowtide.formats.records import to_json
from lowtide.report.points import tradeoff
from lowtide.solve.sweep import sweep
from stages.common import Done, Record, continue_from, cores, params, refusing
from stages.points import swept_costs
from stages.solving import limits


def solve(record: Record) -> Done:
    graph, chosen = record.graph(), params()["remat_spill"]
    costs, ordered = swept_costs(record.costs(graph)), record.plan(graph, "reorder")
    gaps = replace(limits(), overhead_gap=chosen["gap"], address_gap=params()["address"]["gap"])
    swept = sweep(graph, costs, ordered, chosen["savings"], params()["solver"]["timeout"], gaps, chosen["levers"])
    tradeoffs = []
    for lever, points in swept.items():
        for point in points:
            tradeoffs.append(tradeoff(lever, point))
            write_plan(record.path("remat_spill", tradeoffs[-1].name), graph, costs, point.plan)
    deepest = (f"{lever} {last.reached:.0%} for +{last.plan.overhead:.0%}" for lever, (*_, last) in swept.items())
    return Done(", ".join(deepest), to_json(tuple(tradeoffs)))


if __name__ == "__main__":
    with refusing():
        work = solve if params()["remat_spill"]["enabled"] else None
        continue_from("reorder", "remat_spill", work, cores())

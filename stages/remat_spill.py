"""Sweeps the savings for recomputation, for spills and for both. Each point is a complete, placed plan."""

from dataclasses import replace

from lowtide.core.files import write_plan
from lowtide.core.records import to_json
from lowtide.report.case import LEVERS, Tradeoff, last_solve
from lowtide.solve.sweep import sweep
from stages.common import Done, Record, cores, model_argument, params, read_records, refusing, run_stage
from stages.solving import limits


def solve(record: Record) -> Done:
    graph, chosen = record.graph(), params()["remat_spill"]
    costs, ordered = record.costs(graph), record.plan(graph, "reorder")
    if rate := chosen["spill_bytes_per_s"]:
        fixed = {"spill_bytes_per_s": rate, "fetch_bytes_per_s": rate, "latency_s": 0.0}
        costs = replace(costs, transfers=replace(costs.transfers, **fixed, overlap=False, measured=False))
    gaps = replace(limits(), overhead_gap=chosen["gap"], address_gap=params()["address"]["gap"])
    swept = sweep(graph, costs, ordered, chosen["savings"], params()["solver"]["timeout"], gaps, chosen["levers"])
    tradeoffs = []
    for lever, points in swept.items():
        for point in points:
            plan = point.plan
            figures = plan.peak_bytes, plan.promise_bytes, plan.overhead, point.elapsed_s, last_solve(plan, *LEVERS)
            tradeoffs.append(Tradeoff(lever, point.saving, point.reached, point.clipped, *figures))
            write_plan(record.path("remat_spill", tradeoffs[-1].name), graph, costs, plan)
    deepest = (f"{lever} {last.reached:.0%} for +{last.plan.overhead:.0%}" for lever, (*_, last) in swept.items())
    return Done(", ".join(deepest), to_json(tuple(tradeoffs)))


if __name__ == "__main__":
    with refusing():
        work = solve if params()["remat_spill"]["enabled"] else None
        run_stage("remat_spill", read_records("reorder", model_argument()), work, cores())

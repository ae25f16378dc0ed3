"""Sweeps the savings for recomputation, for spills, for both and for tiles. Each point is a complete, placed plan."""

from dataclasses import replace

from lowtide.analysis.points import tradeoff
from lowtide.formats.files import write_costs, write_graph, write_plan
from lowtide.formats.records import to_json
from lowtide.planning.sweep import sweep
from stages.common import Done, Record, Refusal, continue_from, cores, refusing
from stages.points import swept_costs, tiled_paths
from stages.schema import settings
from stages.solving import limits, planned_costs, times_of


def solve(record: Record) -> Done:
    graph, chosen = record.graph(), settings().remat_spill
    if "tiles" in chosen.levers:
        _require_torch()
    costs, ordered = swept_costs(planned_costs(record, graph)), record.plan(graph, "reorder")
    allowed = replace(limits(), overhead_gap=chosen.gap, address_gap=settings().address.gap)
    swept, tradeoffs, times_s = sweep(graph, costs, ordered, chosen.savings, allowed, chosen.levers), [], {}
    for lever, point in ((lever, point) for lever, points in swept.items() for point in points):
        figures, outcome, apart = tradeoff(lever, point), point.outcome, point.outcome.ungrouped or point.outcome
        if apart.graph.tiling and not (paths := tiled_paths(record, apart.graph.tiling))[0].exists():
            write_graph(paths[0], apart.graph)
            write_costs(paths[1], apart.costs)
        write_plan(record.path("remat_spill", figures.name), outcome.graph, outcome.costs, outcome.plan)
        times_s[figures.name] = times_of(outcome.plan, point.elapsed_s)
        tradeoffs.append(
            replace(figures, elapsed_s=None, solve=figures.solve and replace(figures.solve, elapsed_s=None))
        )
    deepest = (
        f"{name} saves {last.reached:z.0%} ({last.saving:.0%} asked) for +{last.outcome.plan.overhead:.0%} time"
        for name, (*_, last) in swept.items()
    )
    was_stopped = any(point.outcome.was_stopped for points in swept.values() for point in points)
    return Done("; ".join(deepest), to_json(tuple(tradeoffs)), times_s, was_stopped)


def _require_torch() -> None:
    """Finding tiles takes PyTorch's schemas, but runs no kernel and needs no device."""
    try:
        import torch  # noqa: F401
    except ImportError:
        way_out = "install it, or set remat_spill.levers=[remat,spill,joint]"
        raise Refusal(f"torch is not installed, which the lever `tiles` needs; {way_out}") from None


if __name__ == "__main__":
    with refusing():
        work = solve if settings().remat_spill.enabled else None
        continue_from("reorder", "remat_spill", work, cores())

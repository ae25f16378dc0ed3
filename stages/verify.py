"""Runs plans beside eager, one case at a time. A case that this machine cannot run is marked, and is no failure."""

from lowtide.formats.records import to_json
from lowtide.report.case import Run, Tradeoff
from stages.cases import case_of, spec_of
from stages.common import Done, Record, continue_from, missing_for_running, refusing
from stages.points import tradeoffs_of
from stages.schema import settings


def run(record: Record) -> Done:
    graph, chosen = record.graph(), settings().verify
    costs = record.costs(graph)
    plans = {"order": record.plan(graph, "address")} if record.as_left_by("address").found else {}
    points = [point for point in tradeoffs_of(record) if point.lever != "tiles"]  # the sweep only assumes their bits
    plans |= {
        each.name: record.plan(graph, "remat_spill", each.name) for each in points if each.saving in chosen.savings
    }
    for point in sorted(points, key=_depth)[::-1] if chosen.deepest else ():
        if len((plan := record.plan(graph, "remat_spill", point.name)).instructions) > len(graph.operators):
            plans[point.name] = plan
            break
    if not plans:
        return Done("no placed plan to run")
    if obstacle := _misrecorded(record) or missing_for_running():
        runs, allocator = dict.fromkeys(plans, Run("not run", obstacle)), dict[str, dict[str, float]]()
    else:
        from lowtide.zoo.verify import VerifySettings, verify

        spec, case = spec_of(record.model), case_of(record.mode, record.batch_size)
        follow = case.device == "cuda" if chosen.allocator is None else chosen.allocator
        limits = VerifySettings(chosen.max_bytes, chosen.max_step_s, follow)
        runs, allocator = verify(spec, case, graph, costs, plans, limits)
    summary = ", ".join(
        f"{name} {run.status}" + (f" ({run.reason})" if run.reason else "") for name, run in runs.items()
    )
    return Done(summary, {"runs": {name: to_json(run) for name, run in runs.items()}, "allocator": allocator})


def _depth(point: Tradeoff) -> tuple[bool, float]:
    """A target that was met counts for more than any that was missed."""
    return not point.clipped, point.reached if point.clipped else point.saving


def _misrecorded(record: Record) -> str | None:
    """Recording checks a kernel's layouts by running it, unless it is very large. The profile then finds the fault."""
    kernels = record.as_left_by("profile").found["misrecorded"]
    return f"the real results of {', '.join(kernels)} differ in layout from the graph's" if kernels else None


if __name__ == "__main__":
    with refusing():
        continue_from("address", "verify", run if settings().verify.enabled else None, jobs=1)

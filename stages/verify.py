"""Runs plans beside eager, one case at a time. A case that is too large to run is marked, and is no failure."""

from lowtide.core.graph import ASSUMED_GPU
from lowtide.formats.records import to_json
from lowtide.planning.request import Outcome
from lowtide.report.case import Tradeoff, Verification
from stages.cases import case_of, spec_of
from stages.common import Done, Record, continue_from, refusing, require_torch
from stages.points import outcomes_of, tradeoffs_of
from stages.schema import settings
from stages.solving import planned_costs


def run(record: Record) -> Done:
    graph, chosen, points = record.graph(), settings().verify, tradeoffs_of(record)
    costs = planned_costs(record, graph)
    plans = (
        {"order": Outcome(graph, costs, record.plan(graph, "address"))} if record.as_left_by("address").found else {}
    )
    plans |= outcomes_of(record, graph, costs, (each.name for each in points if each.saving in chosen.savings))
    for has_tiles in (False, True) if chosen.deepest else ():
        for point in sorted((each for each in points if (each.lever == "tiles") == has_tiles), key=_depth)[::-1]:
            found = outcomes_of(record, graph, costs, [point.name])[point.name]
            if found.graph.tiling if has_tiles else len(found.plan.instructions) > len(found.graph.operators):
                plans[point.name] = found
                break
    if not plans:
        return Done("no placed plan to run")
    if obstacle := "it was captured with no GPU" if graph.device == ASSUMED_GPU else _misrecorded(record):
        runs, allocator = dict.fromkeys(plans, Verification("not run", obstacle)), dict[str, dict[str, float]]()
    else:
        require_torch("running the plans", "run this stage elsewhere, or set verify.enabled=false")
        from lowtide.zoo.verify import VerifySettings, verify

        spec, case = spec_of(record.model), case_of(record.mode, record.batch_size)
        follow = case.device == "cuda" if chosen.allocator is None else chosen.allocator
        runs, allocator = verify(spec, case, plans, VerifySettings(chosen.max_bytes, chosen.max_step_s, follow))
    summary = ", ".join(
        f"{name} {run.status}" + (f" ({run.reason})" if run.reason else "") for name, run in runs.items()
    )
    figures = {"runs": {name: to_json(run) for name, run in runs.items()}, "allocator": allocator}
    return Done(summary, figures, is_provisional=any(run.status == "FAIL" for run in runs.values()))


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

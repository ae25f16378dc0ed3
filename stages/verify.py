"""Runs plans beside eager, one case at a time. A case that this machine cannot run is marked, and is no failure."""

from lowtide.core.budget import parse_bytes
from lowtide.formats.records import to_json
from lowtide.report.case import Run
from stages.cases import case_of, spec_of
from stages.common import (
    Done,
    Record,
    continue_from,
    missing_for_running,
    params,
    refusing,
)
from stages.points import tradeoffs_of


def run(record: Record) -> Done:
    graph, chosen = record.graph(), params()["verify"]
    costs = record.costs(graph)
    plans = {"order": record.plan(graph, "address")} if record.as_left_by("address").found else {}
    for point in tradeoffs_of(record):
        if point.saving in chosen["savings"] and point.lever != "tiles":  # the sweep only assumes their bits
            plans[point.name] = record.plan(graph, "remat_spill", point.name)
    if not plans:
        return Done("no placed plan to run")
    if obstacle := _misrecorded(record) or missing_for_running():
        runs, allocator = dict.fromkeys(plans, Run("not run", obstacle)), dict[str, dict[str, float]]()
    else:
        from lowtide.zoo.verify import VerifySettings, verify

        spec, case = spec_of(record.model), case_of(record.mode, record.batch_size)
        max_bytes = chosen["max_bytes"] and parse_bytes(chosen["max_bytes"], "verify.max_bytes")
        follow = case.device == "cuda" if chosen["allocator"] is None else chosen["allocator"]
        runs, allocator = verify(
            spec, case, graph, costs, plans, VerifySettings(max_bytes, chosen["max_step_s"], follow)
        )
    summary = ", ".join(
        f"{name} {run.status}" + (f" ({run.reason})" if run.reason else "") for name, run in runs.items()
    )
    return Done(summary, {"runs": {name: to_json(run) for name, run in runs.items()}, "allocator": allocator})


def _misrecorded(record: Record) -> str | None:
    """Recording checks a kernel's layouts by running it, unless it is very large. The profile then finds the fault."""
    kernels = record.as_left_by("profile").found["misrecorded"]
    return f"the real results of {', '.join(kernels)} differ in layout from the graph's" if kernels else None


if __name__ == "__main__":
    with refusing():
        continue_from("address", "verify", run if params()["verify"]["enabled"] else None, jobs=1)

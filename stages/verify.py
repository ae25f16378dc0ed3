"""Runs plans beside eager, one case at a time. A case that this machine cannot run is marked, and is no failure."""

from dataclasses import fields

from lowtide.core.budget import parse_bytes
from lowtide.core.records import to_json
from lowtide.report.case import Run
from stages.cases import case_of, spec_of
from stages.common import Done, Record, missing_for_running, model_argument, params, read_records, refusing, run_stage
from stages.points import tradeoffs_of


def run(record: Record) -> Done:
    graph, chosen = record.graph(), params()["verify"]
    costs = record.costs(graph)
    plans = {"order": record.plan(graph, "address")} if record.as_left_by("address").found else {}
    for point in tradeoffs_of(record):
        if point.saving in chosen["savings"]:
            plans[point.name] = record.plan(graph, "remat_spill", point.name)
    if not plans:
        return Done("no placed plan to run")
    if missing := missing_for_running():
        runs = dict.fromkeys(plans, Run("not run", missing))
    else:
        from lowtide.zoo.verify import verify

        spec, case = spec_of(record.model), case_of(record.mode, record.batch_size)
        max_bytes = parse_bytes(chosen["max_bytes"], "verify.max_bytes")
        verdicts = verify(spec, case, graph, costs, plans, max_bytes, chosen["max_step_s"])
        runs = {name: Run(*(getattr(found, each.name) for each in fields(Run))) for name, found in verdicts.items()}
    summary = ", ".join(
        f"{name} {run.status}" + (f" ({run.reason})" if run.reason else "") for name, run in runs.items()
    )
    return Done(summary, {name: to_json(run) for name, run in runs.items()})


if __name__ == "__main__":
    with refusing():
        run_stage(
            "verify", read_records("address", model_argument()), run if params()["verify"]["enabled"] else None, 1
        )

"""Gathers every case into results/: the table, the metrics, the plots and the page. Its last lines count failures.

It ends with an error if a case has failed, and sees to it that the next run tries that case again.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lowtide.core.plan import Plan
from lowtide.formats.files import read_document, write_text
from lowtide.formats.records import from_json
from lowtide.report.case import CaseResult, Verification
from lowtide.report.draw import write_drawing
from lowtide.report.page import page
from lowtide.report.table import (
    SETTING_COLUMNS,
    SOLVER_COLUMNS,
    Row,
    allocator_cells,
    failure,
    plots,
    results_csv,
    row,
    summary,
)
from lowtide.report.trace import write_trace
from lowtide.report.view import no_collection, view
from stages.cases import spec_of
from stages.common import (
    RESULTS,
    SOLVING,
    STAGES,
    Done,
    Record,
    cores,
    needs_another_try,
    read_records,
    reading,
    refusing,
    run_cases,
    times_path,
)
from stages.inputs import ask_for_another_try
from stages.points import outcomes_of, swept_costs, tradeoffs_of
from stages.schema import settings
from stages.solving import planned_costs

_EXPORTS = RESULTS / "cases"


@no_collection()
def gather(record: Record) -> CaseResult:
    left = {stage: record.as_left_by(stage) for stage in STAGES}
    errors = {each.failed_in: each.error or "" for each in left.values() if each.failed_in}
    named = record.model, record.mode, record.batch_size, errors
    if left["load"].failed_in:
        return CaseResult(*named)
    graph, tradeoffs = record.graph(), tradeoffs_of(record)
    costs = None if left["profile"].failed_in else swept_costs(planned_costs(record, graph))
    outcomes = outcomes_of(record, graph, costs, (point.name for point in tradeoffs)) if costs else {}
    with reading():
        runs = {name: from_json(Verification, run, record.label) for name, run in _verified(record, "runs").items()}
        ordering, placing, sweeping = (
            read_document(times_path(stage, record.model), "times").get(record.stem) or {} for stage in SOLVING
        )
    return CaseResult(
        *named,
        graph=graph,
        costs=costs,
        ordered=None if left["reorder"].failed_in else _timed(record.plan(graph, "reorder"), ordering["order"]),
        placed=_timed(record.plan(graph, "address"), placing["order"]) if left["address"].found else None,
        tradeoffs=tuple(replace(point, elapsed_s=sweeping[point.name][-1]) for point in tradeoffs),
        drawn={name: _timed(outcome.plan, sweeping[name]) for name, outcome in outcomes.items()},
        runs=runs,
        rewritten={outcome.graph.digest: (outcome.graph, outcome.costs) for outcome in outcomes.values()},
    )


def _timed(plan: Plan, times_s: list[float | None]) -> Plan:
    return replace(
        plan, solves=tuple(replace(each, elapsed_s=s) for each, s in zip(plan.solves, times_s, strict=False))
    )


def _verified(record: Record, part: str) -> dict[str, Any]:
    return dict((record.as_left_by("verify").found or {}).get(part, {}))


def describe(record: Record) -> Done:
    case, chosen = gather(record), settings().report
    stem = f"{record.model}-{record.mode}-{record.batch_size}"
    if chosen.draw and case.graph:
        write_drawing(_EXPORTS / f"{stem}.{chosen.draw}", case.graph)
    if chosen.trace and case.graph and case.costs and case.ordered:
        write_trace(_EXPORTS / f"{stem}.trace.json", case.graph, case.costs, case.ordered)
    cells = row(case) | _settings() | allocator_cells(_verified(record, "allocator"))
    return Done("read", (cells, view(case)))


def _settings() -> Row:
    solver = {column: getattr(settings().solver, column.removeprefix("solver.")) for column in SOLVER_COLUMNS}
    return settings().model_dump(include=set(SETTING_COLUMNS)) | solver


def main() -> int:
    write_text(_EXPORTS / "README.txt", "With report.draw or report.trace, each case's drawing or trace is here.\n")
    loaded = [record for model in settings().models for record in read_records("load", model)]
    records = run_cases(
        "report", [Record(each.model, each.mode, each.batch_size) for each in loaded], describe, cores()
    )
    rows, views = zip(*(record.found or _undescribed(record) for record in records), strict=True)
    savings = settings().remat_spill.savings
    write_text(RESULTS / "results.csv", results_csv(rows, savings))
    write_text(RESULTS / "summary.json", json.dumps(totals := summary(rows, savings), indent=2) + "\n")
    write_text(RESULTS / "report.html", page(rows, views, savings))
    for name, text in plots(rows, savings).items():
        write_text(RESULTS / "plots" / f"{name}.csv", text)
    failed = {record.label: cause for record, each in zip(records, rows, strict=True) if (cause := failure(each))}
    for label, cause in failed.items():
        print(f"failed: {label}: {cause[:200]}")
    absent = sorted(settings().models.keys() - {record.model for record in records})
    if absent:
        print(f"left out, since a package that they require is not installed: {', '.join(absent)}")
    if busy := [record.label for record in records if record.as_left_by("profile").is_provisional]:
        print(f"other work had the cores, so these times are estimates: {', '.join(busy)}")
    again = {("load", model) for model in absent if not spec_of(model).missing}
    again |= {(at, each.model) for at in STAGES for each in loaded if needs_another_try(at, each.as_left_by(at))}
    if names := sorted(f"{stage}@{model}" for stage, model in again):
        ask_for_another_try(names)
        print(f"The next run tries these again: {', '.join(names)}")
    print(_verified_line(rows, totals["verified"]))
    print(f"{len(failed)} of {len(rows)} cases failed. See {RESULTS}/report.html and {RESULTS}/results.csv")
    return int(bool(failed))


def _verified_line(rows: Sequence[Row], verified: int) -> str:
    chosen = [(each, name) for each in rows for name in each if name.endswith(".verification")]
    reasons = [each.get(f"{name}.reason") for each, name in chosen if each[name] is None]
    why = f"; {len(reasons)} did not run, the first because {reasons[0]}" if reasons else ""
    return f"{verified} of {len(chosen)} plans that were chosen to run were verified against eager{why}"


def _undescribed(record: Record) -> tuple[dict, dict]:
    case = CaseResult(record.model, record.mode, record.batch_size, {"report": record.error or ""})
    return row(case) | _settings(), view(case)


if __name__ == "__main__":
    with refusing():
        sys.exit(main())

"""Gathers every case into results/: the table, the metrics, the plots and the page. Its last lines count failures."""

import json
from typing import Any

from lowtide.formats.files import write_text
from lowtide.formats.records import from_json
from lowtide.report.case import CaseResult, Run
from lowtide.report.draw import write_drawing
from lowtide.report.page import page
from lowtide.report.table import SETTING_COLUMNS, Row, allocator_cells, failure, plots, results_csv, row, summary
from lowtide.report.trace import write_trace
from lowtide.report.view import no_collection, view
from stages.common import RESULTS, STAGES, Done, Record, cores, read_records, reading, refusing, run_cases
from stages.points import swept_costs, tiled_of, tradeoffs_of
from stages.schema import settings

_EXPORTS = RESULTS / "cases"


@no_collection()
def gather(record: Record) -> CaseResult:
    left = {stage: record.as_left_by(stage) for stage in STAGES}
    errors = {each.failed_in: each.error or "" for each in left.values() if each.failed_in}
    named = record.model, record.mode, record.batch_size, errors
    if left["load"].failed_in:
        return CaseResult(*named)
    graph, tradeoffs, tiled = record.graph(), tradeoffs_of(record), tiled_of(record)
    with reading():
        runs = {name: from_json(Run, run, record.label) for name, run in _verified(record, "runs").items()}
    return CaseResult(
        *named,
        graph=graph,
        costs=None if left["profile"].failed_in else swept_costs(record.costs(graph)),
        ordered=None if left["reorder"].failed_in else record.plan(graph, "reorder"),
        placed=record.plan(graph, "address") if left["address"].found else None,
        tradeoffs=tradeoffs,
        drawn={
            point.name: record.plan(tiled[0] if tiled and point.lever == "tiles" else graph, "remat_spill", point.name)
            for point in tradeoffs
        },
        runs=runs,
        tiled=tiled,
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
    return settings().model_dump(include=set(SETTING_COLUMNS))


def main() -> None:
    _EXPORTS.mkdir(parents=True, exist_ok=True)
    loaded = [record for model in settings().models for record in read_records("load", model)]
    records = run_cases(
        "report", [Record(each.model, each.mode, each.batch_size) for each in loaded], describe, cores()
    )
    rows, views = zip(*(record.found or _undescribed(record) for record in records), strict=True)
    savings = settings().remat_spill.savings
    write_text(RESULTS / "results.csv", results_csv(rows, savings))
    write_text(RESULTS / "summary.json", json.dumps(summary(rows, savings), indent=2) + "\n")
    write_text(RESULTS / "report.html", page(rows, views, savings))
    for name, text in plots(rows, savings).items():
        write_text(RESULTS / "plots" / f"{name}.csv", text)
    failed = {record.label: cause for record, each in zip(records, rows, strict=True) if (cause := failure(each))}
    for label, cause in failed.items():
        print(f"failed: {label}: {cause[:200]}")
    if absent := sorted(settings().models.keys() - {record.model for record in records}):
        print(f"left out, since a package that they require is not installed: {', '.join(absent)}")
    print(f"{len(failed)} of {len(rows)} cases failed. See {RESULTS}/report.html and {RESULTS}/results.csv")


def _undescribed(record: Record) -> tuple[dict, dict]:
    case = CaseResult(record.model, record.mode, record.batch_size, {"report": record.error or ""})
    return row(case) | _settings(), view(case)


if __name__ == "__main__":
    with refusing():
        main()

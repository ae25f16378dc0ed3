"""Gathers every case into results/: the table, the metrics, the plots and the page. Its last lines count failures."""

import json
from collections.abc import Iterable
from pathlib import Path

from lowtide.core.files import write_text
from lowtide.core.records import from_json
from lowtide.report.case import CaseResult, Run, Tradeoff
from lowtide.report.page import page
from lowtide.report.table import failure, plots, results_csv, row, summary
from lowtide.report.view import view
from stages.common import STAGES, Done, Record, cores, params, read_records, reading, refusing, run_cases
from stages.points import tradeoffs_of

RESULTS = Path("results")
_TITLES = {"remat": "Recomputing", "spill": "Spilling", "joint": "Both"}


def gather(record: Record) -> CaseResult:
    left = {stage: record.as_left_by(stage) for stage in STAGES}
    errors = {each.failed_in: each.error or "" for each in left.values() if each.failed_in}
    named = record.model, record.mode, record.batch_size, errors
    if left["load"].failed_in:
        return CaseResult(*named)
    graph, tradeoffs = record.graph(), tradeoffs_of(record)
    with reading():
        runs = {name: from_json(Run, run, record.label) for name, run in (left["verify"].found or {}).items()}
    return CaseResult(
        *named,
        graph=graph,
        costs=None if left["profile"].failed_in else record.costs(graph),
        ordered=None if left["reorder"].failed_in else record.plan(graph, "reorder"),
        placed=record.plan(graph, "address") if left["address"].found else None,
        tradeoffs=tradeoffs,
        drawn={_TITLES[point.lever]: record.plan(graph, "remat_spill", point.name) for point in _drawn(tradeoffs)},
        runs=runs,
    )


def _drawn(tradeoffs: Iterable[Tradeoff]) -> Iterable[Tradeoff]:
    """For each lever, the deepest point that aims to save at most half, or else its first."""
    chosen: dict[str, Tradeoff] = {}
    for point in tradeoffs:
        if point.saving <= 0.5 or point.lever not in chosen:
            chosen[point.lever] = point
    return chosen.values()


def describe(record: Record) -> Done:
    case = gather(record)
    return Done("read", (row(case), view(case)))


def main() -> None:
    loaded = [record for model in params()["models"] for record in read_records("load", model)]
    records = run_cases(
        "report", [Record(each.model, each.mode, each.batch_size) for each in loaded], describe, cores()
    )
    rows, views = zip(*(record.found or _undescribed(record) for record in records), strict=True)
    savings = params()["remat_spill"]["savings"]
    write_text(RESULTS / "results.csv", results_csv(rows, savings))
    write_text(RESULTS / "summary.json", json.dumps(summary(rows, savings), indent=2) + "\n")
    write_text(RESULTS / "report.html", page(rows, views, savings))
    for name, text in plots(rows, savings).items():
        write_text(RESULTS / "plots" / f"{name}.csv", text)
    failed = {record.label: cause for record, each in zip(records, rows, strict=True) if (cause := failure(each))}
    for label, cause in failed.items():
        print(f"failed: {label}: {cause[:200]}")
    print(f"{len(failed)} of {len(rows)} cases failed. See {RESULTS}/report.html and {RESULTS}/results.csv")


def _undescribed(record: Record) -> tuple[dict, dict]:
    case = CaseResult(record.model, record.mode, record.batch_size, {"report": record.error or ""})
    return row(case), view(case)


if __name__ == "__main__":
    with refusing():
        main()

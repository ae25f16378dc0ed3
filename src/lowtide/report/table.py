"""One row for each case, under MODeL's column names, and the figures that sum the rows up.

As in MODeL, `peak_mem_usage` and `allocated_mem_at_peak` are GiB, and times are seconds.
An empty cell was not computed.
"""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median
from typing import Any

from lowtide.core.plan import Solve
from lowtide.formats.records import to_json
from lowtide.formats.sheets import csv_text
from lowtide.report.case import LEVERS, CaseResult, Verification, last_solve

Row = dict[str, Any]
GIB = 2**30
ERROR_COLUMNS = {
    "load": "load_model.error",
    "profile": "profile.error",
    "reorder": "node_ordering.error",
    "address": "address_generation.error",
    "remat_spill": "remat_spill.error",
    "verify": "verification.error",
    "report": "report.error",
}
_USUAL_LEVERS = [lever for lever in LEVERS if lever != "offload"]
"""They have columns even in a run without them."""
SETTING_COLUMNS = ("seq_len", "optimizer", "dtype", "autocast", "clip", "ranks", "shard", "link_rate")
SOLVER_COLUMNS = ("solver.name", "solver.method", "solver.timeout", "solver.seed")
_SOLVE = ("solver_time", "method", "gap")
_ALLOCATOR = ("allocated_mem_at_peak", "max_mem_fragmentation", "alloc_runtime", "alloc_count")
_RUN = ("reason", "measured_peak_bytes", "promised_peak_bytes", "measured_time_s", "predicted_time_s")
_TRADEOFF = ("overhead", "reached", "clipped", "cut_short", "peak_mem_usage", "fragmentation", *_SOLVE, "bound_for")


def prefix(lever: str, saving: float) -> str:
    return f"{LEVERS[lever]}.savings_{float(saving)}"


def row(case: CaseResult) -> Row:
    found: Row = {"model": case.model, "mode": case.mode, "batch_size": case.batch_size}
    found |= {ERROR_COLUMNS[stage]: error for stage, error in case.errors.items()}
    if case.graph:
        found |= {"operators": len(case.graph.operators), "resident_mem_usage": case.graph.resident_bytes / GIB}
    if costs := case.costs:
        basis = f"simulated from {costs.basis} costs"
        found |= {"basis": basis, "device": costs.device, "hardware": costs.hardware, "simulated.time": costs.total_s}
    if ordered := case.ordered:
        found["simulated.peak_mem_usage"] = ordered.eager_peak_bytes / GIB
        if solve := last_solve(ordered, "order"):
            saving = 1 - ordered.peak_bytes / ordered.eager_peak_bytes if ordered.eager_peak_bytes else 0.0
            figures = {"peak_mem_usage": ordered.peak_bytes / GIB, "bound": ordered.order_bound_bytes / GIB}
            found |= _under(
                "node_ordering", figures | {"saving": saving, "cut_short": ordered.cut_short} | _solved(solve)
            )
    if placed := case.placed:
        figures = {"peak_mem_usage": placed.promise_bytes / GIB, "fragmentation": placed.fragmentation}
        found |= _under("address_generation", figures | _solved(last_solve(placed, "address")))
    found |= _under("node_ordering", _verified(case.runs.get("order")))
    for point in case.tradeoffs:
        cells = _solved(point.solve) | {
            "overhead": point.overhead,
            "reached": point.reached,
            "clipped": point.clipped,
            "cut_short": point.cut_short,
            "peak_mem_usage": point.arena_peak_bytes / GIB,
            "fragmentation": 1 - point.peak_bytes / point.arena_peak_bytes if point.arena_peak_bytes else 0.0,
            "solver_time": point.elapsed_s,
            "bound_for": point.solve.bound_for if point.solve else None,
        }
        found |= _under(prefix(point.lever, point.saving), cells | _verified(case.runs.get(point.name)))
    return found


def allocator_cells(figures: Mapping[str, Mapping[str, float]]) -> Row:
    """MODeL's CUDA columns, from the allocator's measured figures for `eager` and for `order`."""

    def memory(found: Mapping[str, float]) -> Row:
        at_peak = found["allocated_at_peak_bytes"] / GIB
        return {"allocated_mem_at_peak": at_peak, "max_mem_fragmentation": found["fragmentation"]}

    def timing(found: Mapping[str, float]) -> Row:
        count = found["allocation_count"]
        return {"alloc_runtime": count * found["allocation_s"], "alloc_count": count}

    if not (eager := figures.get("eager")):
        return {}
    cells = _under("profile", {"peak_mem_usage": eager["peak_reserved_bytes"] / GIB} | memory(eager) | timing(eager))
    if not (planned := figures.get("order")):
        return cells | {"node_ordering.profile": "FAIL"}
    ordered = {"peak_reserved_bytes": planned["peak_reserved_bytes"]} | memory(planned) | timing(planned)
    return cells | {"node_ordering.profile": "SUCCESS"} | _under("node_ordering.profile", ordered)


def _under(head: str, cells: Row) -> Row:
    return {f"{head}.{name}": value for name, value in cells.items()}


def _solved(solve: Solve | None) -> Row:
    return dict(zip(_SOLVE, (solve.elapsed_s, solve.method, solve.gap), strict=True)) if solve else {}


def _verified(run: Verification | None) -> Row:
    if run is None:
        return {}
    details = to_json(run)
    status = details.pop("status")
    return {"verification": status if status in ("SUCCESS", "FAIL") else None} | _under("verification", details)


def columns(rows: Iterable[Row], savings: Sequence[float]) -> list[str]:
    """The same for every run with these savings, whatever failed; a verified tradeoff adds its own at the end."""
    ordering: tuple[str, ...] = ("peak_mem_usage", "saving", "bound", "cut_short", *_SOLVE, "verification")
    ordering += tuple(f"verification.{name}" for name in _RUN)
    fixed = [
        *("model", "mode", "batch_size", *SETTING_COLUMNS, *SOLVER_COLUMNS),
        *("basis", "device", "hardware", "operators", "resident_mem_usage"),
        *("simulated.peak_mem_usage", "simulated.time"),
        *(f"node_ordering.{name}" for name in ordering),
        *(f"address_generation.{name}" for name in ("peak_mem_usage", "fragmentation", *_SOLVE)),
        *(
            f"{prefix(lever, saving)}.{name}"
            for lever in _USUAL_LEVERS
            for saving in sorted(savings)
            for name in _TRADEOFF
        ),
        *(f"profile.{name}" for name in ("peak_mem_usage", *_ALLOCATOR)),
        "node_ordering.profile",
        *(f"node_ordering.profile.{name}" for name in ("peak_reserved_bytes", *_ALLOCATOR)),
        *ERROR_COLUMNS.values(),
    ]
    return list(dict.fromkeys([*fixed, *(name for each in rows for name in each)]))


def results_csv(rows: Sequence[Row], savings: Sequence[float]) -> str:
    return csv_text(columns(rows, savings), rows)


def failure(each: Row) -> str | None:
    """Why this case failed: an error in a stage, or a plan that did not do what eager does."""
    errors = [f"{stage}: {each[column]}" for stage, column in ERROR_COLUMNS.items() if each.get(column)]
    wrong = [name for name, value in each.items() if name.endswith(".verification") and value == "FAIL"]
    return next(iter(errors + [f"{name}: {each.get(f'{name}.reason')}" for name in wrong]), None)


def summary(rows: Sequence[Row], savings: Sequence[float]) -> dict[str, Any]:
    """Few enough numbers to compare experiments by. A lever's overhead is a mean over the cases that met the target."""

    def cells(column: str) -> list[float]:
        return [each[column] for each in rows if each.get(column) is not None]

    def mean(values: list[float]) -> float | None:
        return fmean(values) if values else None

    verdicts = [value for each in rows for name, value in each.items() if name.endswith(".verification")]
    found: dict[str, Any] = {
        "cases": len(rows),
        "failed": sum(failure(each) is not None for each in rows),
        "verified": verdicts.count("SUCCESS"),
        "basis": "; ".join(sorted({each["basis"] for each in rows if "basis" in each})),
        "solver_time_s": sum(v or 0 for each in rows for name, v in each.items() if name.endswith(".solver_time")),
        "order": {
            "mean_saving": mean(cells("node_ordering.saving")),
            "mean_gap": mean(cells("node_ordering.gap")),
            "max_gap": max(cells("node_ordering.gap"), default=None),
        },
        "address": {"max_fragmentation": max(cells("address_generation.fragmentation"), default=None)},
    }
    for lever in LEVERS:
        heads = {saving: prefix(lever, saving) for saving in sorted(savings)}
        deepest = [max(reached) for each in rows if (reached := _reached(each, heads.values()))]
        if deepest:
            found[lever] = {"mean_deepest_saving": fmean(deepest)}
        for saving, head in heads.items():
            if met := _overheads(rows, head):
                figures = {"cases": len(met), "overhead": fmean(met)}
                found[lever][f"saving_{100 * saving:g}".replace(".", "_")] = figures
    return found


def _overheads(rows: Sequence[Row], head: str) -> list[float]:
    """Of the cases that met this target."""
    return [each[f"{head}.overhead"] for each in rows if each.get(f"{head}.clipped") is False]


def _reached(each: Row, heads: Iterable[str]) -> list[float]:
    return [each[f"{head}.reached"] for head in heads if f"{head}.reached" in each]


def plots(rows: Sequence[Row], savings: Sequence[float]) -> dict[str, str]:
    """The CSV text behind each DVC plot, by name."""
    labelled = [(f"{each['model']} {each['mode']} {each['batch_size']}", each) for each in rows]
    saved = [(label, each["node_ordering.saving"]) for label, each in labelled if "node_ordering.saving" in each]
    texts = {"order": csv_text(["case", "saving"], saved)}
    for lever in LEVERS:
        points = [
            (label, each[f"{head}.reached"], each[f"{head}.overhead"])
            for label, each in labelled
            for head in (prefix(lever, saving) for saving in sorted(savings))
            if f"{head}.reached" in each
        ]
        texts[lever] = csv_text(["case", "saving", "overhead"], points)
        typical = [(saving, met) for saving in sorted(savings) if (met := _overheads(rows, prefix(lever, saving)))]
        medians = [(saving, median(met), len(met)) for saving, met in typical]
        texts[f"{lever}_median"] = csv_text(["saving", "overhead", "cases"], medians)
    return texts

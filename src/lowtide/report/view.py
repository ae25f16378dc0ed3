"""What the page shows of one case: a few figures for each plan, and packed details that it opens on demand.

A plan has one size, `size_bytes`, which is its placed peak. Its added time is over the whole graph's in eager,
whichever graph it is for. Plans with the same instructions share one picture.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

from lowtide.core.graph import Graph, Tiling
from lowtide.core.plan import Action, Plan
from lowtide.formats.records import to_json
from lowtide.report.case import CaseResult, headline_points
from lowtide.report.encoding import pack
from lowtide.report.owners import alive_at_peak, short_tables
from lowtide.report.pictures import arena_picture, memory_picture
from lowtide.report.timeline import eager_timeline, plan_timeline
from lowtide.solve.homes import homed

Json = dict[str, Any]


@contextmanager
def no_collection() -> Iterator[None]:
    """Plans and timelines are many small records with no cycles, and looking for cycles takes a third of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@no_collection()
def view(case: CaseResult) -> Json:
    """`plans` is empty for a case that failed before it had one. Among the pictures, eager's comes first."""
    shown: Json = {
        "plans": [],
        "abstract": case.graph is not None and case.graph.alignment_bytes is None,
        "transfers": case.costs and asdict(case.costs.transfers),
        "runs": {name: to_json(run) for name, run in case.runs.items()},
        "details": pack({"pictures": [], "solves": {}}),
    }
    if not (case.graph and case.costs and case.ordered):
        return shown
    eager = eager_timeline(case.graph, case.costs)
    pictures, alive = [memory_picture(case.graph, eager)], [alive_at_peak(case.graph, eager)]
    drawn: list[Plan] = []
    solves = {}
    for figures, plan in _plans(case, case.ordered):
        graph, costs = homed(*case.rewritten.get(plan.graph_digest, (case.graph, case.costs)), plan.homes)
        at = next((at for at, other in enumerate(drawn) if _same(plan, other)), len(drawn))
        if at == len(drawn):
            timeline = plan_timeline(graph, costs, plan)
            arena = None if plan.arena_peak_bytes is None else arena_picture(graph, timeline)
            drawn.append(plan)
            pictures.append(memory_picture(graph, timeline) | {"arena": arena})
            alive.append(alive_at_peak(graph, timeline))
        flags = {name: value for name, value in figures.items() if value is not False}
        overhead = replace(plan, eager_time_s=case.costs.total_s).overhead
        origin = {"costs": costs.basis, "ilp": _ilp_solver(plan)}
        shown["plans"].append(flags | origin | {"overhead": overhead, "picture": at + 1, "uses": _uses(graph, plan)})
        solves[figures["key"]] = [to_json(solve) | {"gap": solve.gap} for solve in plan.solves]
    pictures = [each | {"owners": rows} for each, rows in zip(pictures, short_tables(case.graph, alive), strict=True)]
    return shown | {"eager_bytes": pictures[0]["live_bytes"], "details": pack({"pictures": pictures, "solves": solves})}


def _plans(case: CaseResult, ordered: Plan) -> Iterator[tuple[Json, Plan]]:
    """Each plan with its figures. `key` names it in links and among the runs, and `way` is its lever."""

    def alone(key: str, plan: Plan) -> Json:
        figures = {"size_bytes": plan.promise_bytes, "cut_short": plan.cut_short}
        return {"key": key, "way": key, "headline": True, **figures}

    placed = case.placed or ordered
    if case.asked and case.asked is not placed:
        yield alone("asked", case.asked) | {"asked": True}, case.asked
    searched = replace(placed, cut_short=placed.cut_short or ordered.cut_short)
    yield alone("order", searched) | {"asked": case.asked is placed}, placed
    headlines = headline_points(case.tradeoffs)
    for point in case.tradeoffs:
        figures = {
            "key": point.name,
            "way": point.lever,
            "headline": point is headlines[point.lever],
            "size_bytes": point.arena_peak_bytes,
            "cut_short": point.cut_short,
            "target": point.saving,
            "reached": point.reached,
            "missed": point.clipped,
        }
        yield figures, case.drawn[point.name]


def _ilp_solver(plan: Plan) -> str | None:
    """The one that gave the plan its order, its recomputations or its addresses, if any did."""
    return next((each.method.removeprefix("ilp:") for each in plan.solves if each.method.startswith("ilp:")), None)


def _same(plan: Plan, other: Plan) -> bool:
    return (plan.graph_digest, plan.instructions) == (other.graph_digest, other.instructions)


def _uses(graph: Graph, plan: Plan) -> dict[str, int]:
    """What the plan really does, whichever levers it was allowed. What it does not do is left out."""
    runs = [each.index for each in plan.instructions if each.action is Action.RUN]
    spills = [graph.sizes_bytes[each.index] for each in plan.instructions if each.action is Action.SPILL]
    first_runs, tiling = dict.fromkeys(runs), graph.tiling or Tiling()
    tiled = {name for cut in tiling.cuts for name in cut.operators} | {each.operator for each in tiling.updates}
    tiled |= {name for narrowing in tiling.narrowings for name in narrowing.operators}
    counts = {
        "reordered": int(any(later < earlier for earlier, later in pairwise(first_runs))),
        "tiled": len(tiled),
        "fused": len(tiling.fusions),
        "recomputed": len(runs) - len(first_runs),
        "spills": len(spills),
        "spilled_bytes": sum(spills),
        "home_bytes": graph.home_bytes,
        "inexact": int(not tiling.exact),
    }
    return {name: count for name, count in counts.items() if count}

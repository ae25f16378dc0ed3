"""What the page draws for one case, as plain JSON whose size does not grow with the graph.

Time is cut into columns that each keep their highest moment, so that the peak drawn is the true one.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.plan import Action, Plan, Solve
from lowtide.formats.records import to_json
from lowtide.report.case import CaseResult, headline_points
from lowtide.report.owners import alive_at_peaks, owner
from lowtide.report.timeline import RECOMPUTED, Timeline, eager_timeline, plan_timeline

COLUMNS = 160
SCALE = 960
"""Positions in a drawing are whole parts of its width or height, out of this many."""
NAMED_BLOCKS = 120
_CELL = 12
"""The arena's other blocks are sampled on a grid with cells this wide and high."""

Shares = NDArray[np.float64]


def view(case: CaseResult) -> dict[str, Any]:
    """`pictures` has eager first, and then each plan; it is empty for a case that failed before it had a plan."""
    pictures = []
    if (graph := case.graph) and (costs := case.costs) and case.ordered:
        ordered, plans = case.placed or case.ordered, {"Your plan": case.asked} if case.asked else {}
        plans |= {} if ordered is case.asked else {"Reordering": ordered}
        pictures = _pictures(graph, costs, {**plans, **case.drawn}, case.tiled)
    headlines = headline_points(case.tradeoffs)
    return {
        "pictures": pictures,
        "asked": case.asked is not None,
        "abstract": case.graph is not None and case.graph.alignment_bytes is None,
        "transfers": case.costs and asdict(case.costs.transfers),
        "tradeoffs": [
            to_json(point) | {"solve": _solved(point.solve), "headline": point is headlines[point.lever]}
            for point in case.tradeoffs
        ],
        "runs": {name: to_json(run) for name, run in case.runs.items()},
    }


def _solved(solve: Solve | None) -> dict[str, Any] | None:
    return to_json(solve) | {"gap": solve.gap} if solve else None


@contextmanager
def _no_collection() -> Iterator[None]:
    """Timelines are many small records with no cycles, and looking for cycles among them takes a third of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_no_collection()
def _pictures(
    graph: Graph, costs: Costs, plans: dict[str, Plan], tiled: tuple[Graph, Costs] | None
) -> list[dict[str, Any]]:
    drawn = [(graph, eager_timeline(graph, costs))]
    pictures = [{"title": "Eager", "time_s": costs.total_s} | _memory(*drawn[0])]
    for title, plan in plans.items():
        own, own_costs = tiled if tiled and plan.graph_digest != graph.digest else (graph, costs)
        drawn.append((own, plan_timeline(own, own_costs, plan)))
        pictures.append({"title": title} | _planned(*drawn[-1], plan))
    return [each | {"owners": owners} for each, owners in zip(pictures, alive_at_peaks(drawn), strict=True)]


def _planned(graph: Graph, timeline: Timeline, plan: Plan) -> dict[str, Any]:
    spills = [
        graph.sizes_bytes[instruction.index] for instruction in plan.instructions if instruction.action is Action.SPILL
    ]
    return _memory(graph, timeline) | {
        "time_s": plan.time_s,
        "overhead": plan.overhead,
        "promise_bytes": plan.promise_bytes,
        "recomputed": timeline.activities.count(RECOMPUTED),
        "tiled": sum(len(cut.operators) for cut in graph.tiling.cuts) if graph.tiling else 0,
        "spills": len(spills),
        "spilled_bytes": sum(spills),
        "solves": [_solved(solve) for solve in plan.solves],
        "arena": _arena(graph, timeline) if plan.arena_peak_bytes is not None else None,
    }


def _edges(timeline: Timeline) -> Shares:
    """Where each moment starts, and then where the last ends, as shares of the step's time."""
    edges_s = timeline.edges_s
    edges = edges_s / edges_s[-1] if edges_s[-1] else np.linspace(0, 1, len(edges_s))
    return np.concatenate(([0.0], edges, [1.0]))


def _memory(graph: Graph, timeline: Timeline) -> dict[str, Any]:
    live, edges = timeline.live_bytes, _edges(timeline)
    total = live.sum(axis=0)
    cuts = np.linspace(0, 1, COLUMNS + 1)
    firsts, ends = np.searchsorted(edges[1:], cuts[:-1]), np.searchsorted(edges[:-1], cuts[1:], "right")
    highest = [first + total[first:end].argmax() for first, end in zip(firsts, ends, strict=True)]
    peak = timeline.peak_moment + 1
    tops = np.rint(live[:, highest].cumsum(axis=0) / max(total[peak], 1) * SCALE).astype(int)
    layers = np.diff(tops, axis=0, prepend=0).tolist()
    return {
        "peak_bytes": int(total[peak]),
        "peak_column": highest.index(peak),
        "peak_in": _running(graph, timeline, peak - 1),
        "at_peak": live[:, peak].tolist(),
        "layers": [layer if len(set(layer)) > 1 else layer[:1] for layer in layers],
        "activities": _activities(timeline, edges),
    }


def _running(graph: Graph, timeline: Timeline, moment: int) -> str:
    if not 0 <= moment < len(timeline.instructions):
        return "between steps"
    instruction = timeline.instructions[moment]
    if instruction.action is not Action.RUN:
        return f"during a {instruction.action}"
    operator = graph.operators[instruction.index]
    if graph.alignment_bytes is None:
        return f"at node {operator.name}"
    module = f" of {operator.module}" if operator.module else ""
    return f"in {operator.target or operator.name}{module} ({timeline.activities[moment]})"


def _activities(timeline: Timeline, edges: Shares) -> list[tuple[str, int]]:
    """Runs of (first letter of the activity, columns), from what is going on in the middle of each column."""
    if not timeline.instructions:
        return []
    middles = np.searchsorted(edges[2:], (np.arange(COLUMNS) + 0.5) / COLUMNS)
    return [(letter, len(list(run))) for letter, run in groupby(timeline.activities[at][0] for at in middles)]


def _arena(graph: Graph, timeline: Timeline) -> dict[str, Any] | None:
    """Rectangles of (left, width, bottom, height, kind); None if nothing has an address.

    The largest blocks are drawn one by one, and carry the index of a label. The rest are sampled, so that the map is
    as full as the arena is, whatever the size of the graph.
    """
    pieces, spans = [], []
    for piece in (piece for piece in timeline.pieces if piece.block.first >= 0):
        instruction = timeline.instructions[piece.block.first]
        offset = instruction.workspace_offset if piece.value is None else instruction.offsets[piece.block.slot]
        if offset is not None:
            pieces.append(piece)
            spans.append((piece.first + 1, piece.last + 2, offset, offset + piece.block.size_bytes))
    if not pieces:
        return None
    first, end, bottom, top = np.array(spans, np.int64).T
    edges, size_bytes = _edges(timeline), int(top.max())
    boxes = SCALE * np.column_stack((edges[first], edges[end], bottom / size_bytes, top / size_bytes))
    ranked = np.argsort((boxes[:, 0] - boxes[:, 1]) * (boxes[:, 3] - boxes[:, 2]), kind="stable")
    named, rest = ranked[:NAMED_BLOCKS], ranked[NAMED_BLOCKS:]
    labels, rectangles = dict[str, int](), []
    for at, (left, right, low, high) in zip(named, np.rint(boxes[named]).astype(int).tolist(), strict=True):
        if left < right and low < high:
            label = labels.setdefault(owner(graph, timeline, pieces[at]), len(labels))
            rectangles.append([left, right - left, low, high - low, pieces[at].kind, label])
    rectangles += _sampled(boxes[rest], [pieces[at].kind for at in rest])
    count = sum(piece.first == piece.block.first for piece in pieces)
    return {"size_bytes": size_bytes, "blocks": count, "labels": list(labels), "rectangles": rectangles}


def _sampled(boxes: Shares, kinds: list[int]) -> list[list[int]]:
    """The kind at the centre of each cell, as few rectangles: runs along time, joined where they lie on each other."""
    grid = np.full((SCALE // _CELL, SCALE // _CELL), -1)
    for (left, right, low, high), kind in zip(np.rint(boxes / _CELL).astype(int).tolist(), kinds, strict=True):
        if left < right and low < high:
            grid[low:high, left:right] = kind
    rectangles: list[list[int]] = []
    below: dict[tuple[int, int, int], list[int]] = {}
    for row, cells in enumerate(grid.tolist()):
        left, here = 0, {}
        for kind, run in groupby(cells):
            width = _CELL * len(list(run))
            if kind >= 0:
                if (key := (left, width, kind)) not in below:
                    rectangles.append([left, width, _CELL * row, 0, kind])
                here[key] = below.get(key, rectangles[-1])
                here[key][3] += _CELL
            left += width
        below = here
    return rectangles

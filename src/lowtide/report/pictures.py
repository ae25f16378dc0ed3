"""A timeline as the page draws it, in plain JSON whose size does not grow with the graph.

Time is cut into columns that each keep their highest moment, so that the peak drawn is the true one.
"""

from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowtide.core.graph import Graph
from lowtide.core.plan import Action
from lowtide.report.owners import owner
from lowtide.report.timeline import Timeline, offset_of

COLUMNS = 160
SCALE = 960
"""Positions in a drawing are whole parts of its width or height, out of this many."""
NAMED_BLOCKS = 120
_CELL = 12
"""The arena's other blocks are sampled on a grid with cells this wide and high."""

Shares = NDArray[np.float64]


def _edges(timeline: Timeline) -> Shares:
    """Where each moment starts, and then where the last ends, as shares of the step's time."""
    edges_s = timeline.edges_s
    edges = edges_s / edges_s[-1] if edges_s[-1] else np.linspace(0, 1, len(edges_s))
    return np.concatenate(([0.0], edges, [1.0]))


def memory_picture(graph: Graph, timeline: Timeline) -> dict[str, Any]:
    """Live bytes by kind in each column, as parts of the highest. A layer that never changes has one entry."""
    live, edges = timeline.live_bytes, _edges(timeline)
    total = live.sum(axis=0)
    cuts = np.linspace(0, 1, COLUMNS + 1)
    firsts, ends = np.searchsorted(edges[1:], cuts[:-1]), np.searchsorted(edges[:-1], cuts[1:], "right")
    highest = [first + total[first:end].argmax() for first, end in zip(firsts, ends, strict=True)]
    peak = timeline.peak_moment + 1
    tops = np.rint(live[:, highest].cumsum(axis=0) / max(total[peak], 1) * SCALE).astype(int)
    layers = np.diff(tops, axis=0, prepend=0).tolist()
    return {
        "time_s": float(timeline.edges_s[-1]),
        "faults_s": float(timeline.faults_s.sum()),
        "live_bytes": int(total[peak]),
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


def arena_picture(graph: Graph, timeline: Timeline) -> dict[str, Any] | None:
    """Address against time; None if nothing has an address.

    The largest blocks are `named`: (left, width, bottom, height, kind, index of a label, bytes), in order of time. The
    rest are `sampled` into rectangles of the first five, so that the map is as full as the arena is, whatever the size
    of the graph. Both are stored a field at a time, which deflates better.
    """
    pieces, spans = [], []
    for piece in timeline.pieces:
        if (offset := offset_of(piece.block, timeline.instructions)) is not None:
            pieces.append(piece)
            spans.append((piece.first + 1, piece.last + 2, offset, offset + piece.block.size_bytes))
    if not pieces:
        return None
    first, end, bottom, top = np.array(spans, np.int64).T
    edges, size_bytes = _edges(timeline), int(top.max())
    boxes = SCALE * np.column_stack((edges[first], edges[end], bottom / size_bytes, top / size_bytes))
    ranked = np.argsort((boxes[:, 0] - boxes[:, 1]) * (boxes[:, 3] - boxes[:, 2]), kind="stable")
    named, rest = ranked[:NAMED_BLOCKS], ranked[NAMED_BLOCKS:]
    labels, blocks = dict[str, int](), []
    for (left, right, low, high), at in sorted(zip(np.rint(boxes[named]).astype(int).tolist(), named, strict=True)):
        if left < right and low < high:
            piece = pieces[at]
            label = labels.setdefault(owner(graph, timeline, piece), len(labels))
            blocks.append([left, right - left, low, high - low, piece.kind, label, piece.block.size_bytes])
    return {
        "size_bytes": size_bytes,
        "blocks": sum(piece.first == piece.block.first for piece in pieces),
        "labels": list(labels),
        "named": list(zip(*blocks, strict=True)),
        "sampled": list(zip(*_sampled(boxes[rest], [pieces[at].kind for at in rest]), strict=True)),
    }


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

"""What the page draws for one case, as plain JSON whose size does not grow with the graph.

Long steps are cut into buckets that each keep their highest moment, so that the peak drawn is the true one.
"""

from collections import Counter
from typing import Any

import numpy as np

from lowtide.core.graph import Graph, Role
from lowtide.core.plan import Action, Plan
from lowtide.core.records import to_json
from lowtide.core.simulate import Block, blocks, eager_blocks
from lowtide.report.case import CaseResult

KINDS = ("weights", "optimizer state", "inputs", "activations", "gradients", "workspace")
_KIND_OF = {
    Role.PARAMETER: 0,
    Role.BUFFER: 0,
    Role.OPTIMIZER_STATE: 1,
    Role.INPUT: 2,
    Role.ACTIVATION: 3,
    Role.GRADIENT: 4,
}
_WORKSPACE = KINDS.index("workspace")
BUCKETS = 240
SCALE = 1000
"""Positions in a drawing are whole thousandths of its width or height."""
_RECTANGLES = 400
_OWNERS = 12


def view(case: CaseResult) -> dict[str, Any]:
    pictures = []
    if (graph := case.graph) and case.costs and case.ordered:
        count = len(graph.operators)
        pictures.append({"title": "Eager"} | _memory(graph, eager_blocks(graph, case.costs), list(range(count))))
        for title, plan in {"Planned": case.placed or case.ordered, **case.drawn}.items():
            pictures.append({"title": title} | _planned(graph, plan))
    return {
        "pictures": pictures,
        "tradeoffs": [to_json(point) | {"gap": point.solve and point.solve.gap} for point in case.tradeoffs],
        "runs": {name: to_json(run) for name, run in case.runs.items()},
    }


def _planned(graph: Graph, plan: Plan) -> dict[str, Any]:
    found = blocks(graph, plan.steps)
    operators = [step.index if step.action is Action.RUN else None for step in plan.steps]
    actions = Counter(step.action for step in plan.steps)
    return _memory(graph, found, operators) | {
        "arena": _arena(graph, plan, found),
        "promise_bytes": plan.promise_bytes,
        "overhead": plan.overhead,
        "recomputed": actions[Action.RUN] - len(graph.operators),
        "spilled": actions[Action.SPILL],
    }


def _kind(graph: Graph, block: Block) -> int:
    return _KIND_OF[graph.storages[graph.values[block.values[0][1]]].role] if block.values else _WORKSPACE


def _memory(graph: Graph, found: list[Block], operators: list[int | None]) -> dict[str, Any]:
    """`operators` holds what each step runs, or None for a transfer."""
    change = np.zeros((len(KINDS), len(operators) + 3), np.int64)
    for block in found:
        kind = _kind(graph, block)
        change[kind, block.first + 1] += block.size_bytes
        change[kind, block.last + 2] -= block.size_bytes
    live = change.cumsum(axis=1)[:, :-1]
    total = live.sum(axis=0)
    buckets = np.array_split(np.arange(len(total)), min(BUCKETS, len(total)))
    highest = [bucket[total[bucket].argmax()] for bucket in buckets]
    peak, peak_bytes = int(total.argmax()) - 1, int(total.max())
    running = operators[peak] if 0 <= peak < len(operators) else None
    at_peak = None if running is None else graph.operators[running]
    tops = np.rint(live[:, highest].cumsum(axis=0) / max(peak_bytes, 1) * SCALE).astype(int)
    alive = [block for block in found if block.first <= peak <= block.last]
    return {
        "peak_bytes": peak_bytes,
        "peak_in": " ".join(filter(None, (at_peak.phase, at_peak.module, at_peak.target))) if at_peak else "",
        "steps": len(operators),
        "layers": np.diff(tops, axis=0, prepend=0).tolist(),
        "owners": _owners(graph, alive, at_peak.module if at_peak else ""),
    }


def _owners(graph: Graph, alive: list[Block], running: str) -> list[tuple[str, list[int]]]:
    """Bytes of each kind by module, at the finest depth of module path that leaves a readable number of rows."""

    def path(block: Block) -> list[str]:
        if not block.values:
            return running.split(".")
        value = block.values[0][1]
        if value in graph.producers:
            return graph.operators[graph.producers[value]].module.split(".")
        return graph.storages[graph.values[value]].name.split(".")[:-1]

    paths = [path(block) for block in alive]
    depth = 1
    while depth < max(map(len, paths), default=0) and len({tuple(each[: depth + 1]) for each in paths}) <= 3 * _OWNERS:
        depth += 1
    owned: dict[str, list[int]] = {}
    for block, each in zip(alive, paths, strict=True):
        name = ".".join(each[:depth]) or "(no module)"
        owned.setdefault(name, [0] * len(KINDS))[_kind(graph, block)] += block.size_bytes
    ranked = sorted(owned.items(), key=lambda item: -sum(item[1]))
    if len(ranked) > _OWNERS:
        rest = [sizes for _, sizes in ranked[_OWNERS - 1 :]]
        ranked[_OWNERS - 1 :] = [(f"({len(rest)} others)", [sum(sizes) for sizes in zip(*rest, strict=True)])]
    return ranked


def _arena(graph: Graph, plan: Plan, found: list[Block]) -> dict[str, Any] | None:
    """The largest blocks as (left, width, bottom, height, kind); None if nothing has an address."""
    placed = []
    for block in found if plan.arena_peak_bytes is not None else ():
        if block.first >= 0 and block.size_bytes:
            step = plan.steps[block.first]
            offset = step.offsets[block.slot] if block.values else step.workspace_offset
            if offset is not None:
                placed.append((offset, block))
    if not placed:
        return None
    size_bytes, moments = max(offset + block.size_bytes for offset, block in placed), len(plan.steps) + 2
    placed.sort(key=lambda item: -item[1].size_bytes * (item[1].last - item[1].first + 1))
    rectangles = [
        [
            (block.first + 1) * SCALE // moments,
            max(1, (block.last + 2) * SCALE // moments - (block.first + 1) * SCALE // moments),
            offset * SCALE // size_bytes,
            max(1, (offset + block.size_bytes) * SCALE // size_bytes - offset * SCALE // size_bytes),
            _kind(graph, block),
        ]
        for offset, block in placed[:_RECTANGLES]
    ]
    return {"size_bytes": size_bytes, "blocks": len(placed), "rectangles": rectangles}

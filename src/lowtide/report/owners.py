"""Whose bytes they are: the module behind each piece of memory, and short tables of modules."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

from lowtide.core.graph import Graph, Role
from lowtide.report.timeline import KINDS, Piece, Timeline

ROWS = 12
_DEEPEST = 10
_NO_MODULE = "(the step itself)"
_INDEX = re.compile(r"(?<![^._])\d+(?![^.])")

Table = list[tuple[str, list[int]]]
"""Rows of (module, bytes of each kind)."""


def owner(graph: Graph, timeline: Timeline, piece: Piece) -> str:
    """The module that made it, or that holds it as state. A graph with no modules has only its nodes' names."""
    if piece.value is None:
        operator = graph.operators[timeline.instructions[piece.first].index]
    elif (home := graph.values[piece.value]) in graph.held_storages:
        storage = graph.storages[home]  # named as module.weight, or module.weight.exp_avg
        return storage.name.rsplit(".", 2 if storage.role is Role.OPTIMIZER_STATE else 1)[0] or _NO_MODULE
    else:
        operator = graph.operators[graph.producers[piece.value]]
    return operator.module or (str(operator.name) if graph.alignment_bytes is None else _NO_MODULE)


def alive_at_peak(graph: Graph, timeline: Timeline) -> Table:
    moment, owned = timeline.peak_moment, dict[str, list[int]]()
    for piece in timeline.pieces:
        if piece.first <= moment <= piece.last:
            owned.setdefault(owner(graph, timeline, piece), [0] * len(KINDS))[piece.kind] += piece.block.size_bytes
    return list(owned.items())


def short_tables(graph: Graph, alive: Sequence[Table]) -> list[Table]:
    """Each table in at most `ROWS` rows, largest first, with the same total.

    All cut their paths at one depth, with or without folding `layers.0`, `layers.1`... into `layers.*`: whichever
    spreads the bytes most evenly over the rows, and leaves little to the row of others.
    """
    cuts: list[Callable[[str], str]] = [str]
    if graph.alignment_bytes is not None:
        deepest = min(_DEEPEST, max((name.count(".") + 1 for table in alive for name, _ in table), default=1))
        cuts = [_cut(depth, fold) for fold in (False, True) for depth in range(1, deepest + 1)]
    totals = [{name: sum(sizes) for name, sizes in table} for table in alive]
    best = min(cuts, key=lambda cut: sum(_lumpiness(each, cut) for each in totals))
    return [_shortened(_summed(table, best)) for table in alive]


def _cut(depth: int, fold: bool) -> Callable[[str], str]:
    return cache(lambda name: ".".join((_INDEX.sub("*", name) if fold else name).split(".")[:depth]))


def _lumpiness(totals: dict[str, int], cut: Callable[[str], str]) -> int:
    rows = defaultdict[str, int](int)
    for name, size_bytes in zip(map(cut, totals), totals.values(), strict=True):
        rows[name] += size_bytes
    ranked = sorted(rows.values(), reverse=True)
    return sum(size**2 for size in ranked[:ROWS]) + (2 * sum(ranked[ROWS:])) ** 2


def _summed(table: Table, rename: Callable[[str], str]) -> Table:
    groups: dict[str, list[list[int]]] = {}
    for name, sizes in table:
        groups.setdefault(rename(name), []).append(sizes)
    return [(name, [sum(kind) for kind in zip(*group, strict=True)]) for name, group in groups.items()]


def _shortened(table: Table) -> Table:
    ranked = sorted(table, key=lambda row: -sum(row[1]))
    rest = ranked[ROWS - 1 :]
    return ranked if len(ranked) <= ROWS else ranked[: ROWS - 1] + _summed(rest, lambda _: f"({len(rest):,} others)")

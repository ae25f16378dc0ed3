"""A case's sweeps: the costs that they use, and the points that they left."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from lowtide.core.costs import Costs, Transfers
from lowtide.core.graph import Graph, Tiling
from lowtide.formats import files
from lowtide.formats.records import from_json, to_json
from lowtide.planning.plan_files import read_outcome
from lowtide.planning.request import Outcome
from lowtide.report.case import Tradeoff
from stages.common import Record, reading
from stages.finished import digest
from stages.schema import settings


def swept_costs(costs: Costs) -> Costs:
    if not (rate := settings().remat_spill.spill_bytes_per_s):
        return costs
    return replace(costs, transfers=Transfers(rate, rate, refault_bytes_per_s=costs.transfers.refault_bytes_per_s))


def tiled_paths(record: Record, tiling: Tiling) -> tuple[Path, Path]:
    """Of the case's graph in these tiles, and of its costs. They are stored, so that reading them needs no torch."""
    part = f"tiled-{digest(to_json(tiling), ())[:8]}"
    return record.path("remat_spill", part), record.path("remat_spill", f"{part}-profile")


def outcomes_of(record: Record, graph: Graph, costs: Costs, names: Iterable[str]) -> dict[str, Outcome]:
    """Of these points of the sweep."""

    @cache
    def in_tiles(tiling: Tiling | None) -> tuple[Graph, Costs]:
        if tiling is None:
            return graph, costs
        graph_path, costs_path = tiled_paths(record, tiling)
        return (tiled := files.read_graph(graph_path)), files.read_costs(costs_path, tiled)

    with reading():
        paths = {name: record.path("remat_spill", name) for name in names}
        return {name: read_outcome(path, *in_tiles(files.read_rewrites(path)[0])) for name, path in paths.items()}


def tradeoffs_of(record: Record) -> tuple[Tradeoff, ...]:
    with reading():
        found = record.as_left_by("remat_spill").found or []
        return from_json(tuple[Tradeoff, ...], found, f"the sweep of {record.label}")

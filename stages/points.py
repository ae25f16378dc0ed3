"""A case's sweeps: the costs that they use, and the points that they left."""

from dataclasses import replace

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.formats import files
from lowtide.formats.records import from_json
from lowtide.report.case import Tradeoff
from stages.common import Record, reading
from stages.schema import settings


def swept_costs(costs: Costs) -> Costs:
    if not (rate := settings().remat_spill.spill_bytes_per_s):
        return costs
    fixed = {"spill_bytes_per_s": rate, "fetch_bytes_per_s": rate, "latency_s": 0.0}
    return replace(costs, transfers=replace(costs.transfers, **fixed, overlap=False, measured=False))


def tiled_of(record: Record) -> tuple[Graph, Costs] | None:
    """The graph that the lever `tiles` was swept on."""
    if not any(point.lever == "tiles" for point in tradeoffs_of(record)):
        return None
    with reading():
        graph = files.read_graph(record.path("remat_spill", "tiled"))
        return graph, files.read_costs(record.path("remat_spill", "tiled-profile"), graph)


def tradeoffs_of(record: Record) -> tuple[Tradeoff, ...]:
    with reading():
        found = record.as_left_by("remat_spill").found or []
        return from_json(tuple[Tradeoff, ...], found, f"the sweep of {record.label}")

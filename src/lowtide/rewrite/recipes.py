"""Applies a whole `Tiling` to a graph: its cuts, and then its fused runs."""

from dataclasses import replace

from lowtide.core.graph import Graph, Tiling
from lowtide.rewrite import tiles
from lowtide.rewrite.fusion import fused
from lowtide.rewrite.tiles.exactness import Tester


def applied(graph: Graph, tiling: Tiling, tester: Tester | None) -> Graph | None:
    """For a graph with the structure of the one that it was found for. None if these sizes do not allow it."""
    return fused(before_fusion(graph, tiling), tiling.fusions) if tiles.holds(graph, tiling, tester) else None


def before_fusion(graph: Graph, tiling: Tiling) -> Graph:
    return tiles.tiled(graph, replace(tiling, fusions=())) if tiling.cuts or tiling.narrowings else graph

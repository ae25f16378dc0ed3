"""The one way from a followed step to the graph that is planned, whether it is then run, stored or only studied."""

from collections.abc import Collection, Sequence

from lowtide.capture.builder import Links, build_graph
from lowtide.capture.paths import Node
from lowtide.capture.segment import Segment
from lowtide.core.graph import Graph
from lowtide.rewrite import rewrite


def graph_of(
    segment: Segment, nodes: Sequence[Node], kept: Collection[int], name: str, assumed_gpu: bool = False
) -> tuple[Graph, Links]:
    graph, links = build_graph(segment, nodes, kept, name, assumed_gpu)
    return rewrite(graph, links.commits), links

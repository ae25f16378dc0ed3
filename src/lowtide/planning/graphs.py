"""The one way from a followed step to the graph that is planned, whether it is then run, stored or only studied."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch.optim import Optimizer

from lowtide.capture.builder import Links, build_graph
from lowtide.capture.optimizers import future_state_bytes
from lowtide.capture.segment import Node, Segment
from lowtide.core.graph import Graph, Role, Storage
from lowtide.device.find import require_device
from lowtide.ir.calls import UPDATE
from lowtide.rewrite import rewrite


def graph_of(
    segment: Segment, nodes: Sequence[Node], kept: Collection[int], name: str, assumed_gpu: bool = False
) -> tuple[Graph, Links]:
    graph, links = build_graph(segment, nodes, kept, name, assumed_gpu)
    return rewrite(graph, links.commits, links.large_writes), links


def whole_graph(segment: Segment, name: str, trains: bool) -> tuple[Graph, Links]:
    """`trains` says that each optimizer is sure to step."""
    graph, links = graph_of(segment, segment.nodes(), segment.tracker.alive(), name)
    return _with_future_state(graph, segment.declared.optimizers) if trains else graph, links


def _with_future_state(graph: Graph, optimizers: Sequence[Optimizer]) -> Graph:
    """A graph with no update leaves room for the state that a later call will make, so that a refusal comes first."""
    if any(operator.target == UPDATE for operator in graph.operators) or not (
        size_bytes := future_state_bytes(optimizers)
    ):
        return graph
    return _with_resident(graph, Storage(size_bytes, Role.OPTIMIZER_STATE, spillable=False))


def with_overhead(graph: Graph) -> Graph:
    """A graph that is to run leaves room for what the device's allocator holds in any case."""
    size_bytes = require_device(graph.device).overhead_bytes()
    overhead = Storage(size_bytes, Role.BUFFER, "libraries and allocator", spillable=False)
    return _with_resident(graph, overhead) if size_bytes else graph


def _with_resident(graph: Graph, storage: Storage) -> Graph:
    values, outputs = (*graph.values, len(graph.storages)), (*graph.outputs, len(graph.values))
    return replace(graph, storages=(*graph.storages, storage), values=values, outputs=outputs)

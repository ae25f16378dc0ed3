"""The one way from a followed step to the graph that is planned, whether it is then run, stored or only studied."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch.optim import Optimizer

from lowtide.capture.builder import Links, StateSlot, build_graph
from lowtide.capture.optimizers import future_state
from lowtide.capture.segment import Node, Segment
from lowtide.core.graph import Graph, Role, Storage, allocation_bytes
from lowtide.core.link import ROOM
from lowtide.device.find import require_device
from lowtide.ir.calls import UPDATE
from lowtide.rewrite import rewrite


def graph_of(
    segment: Segment, nodes: Sequence[Node], kept: Collection[int], name: str, assumed_gpu: bool = False
) -> tuple[Graph, Links]:
    graph, links = build_graph(segment, nodes, kept, name, assumed_gpu)
    graph = rewrite(graph, links.commits, links.large_writes)
    if segment.ahead_bytes and graph.has_gathers:
        size_bytes = allocation_bytes(segment.ahead_bytes, graph.device)
        graph = _with_resident(graph, Storage(size_bytes, Role.BUFFER, ROOM, spillable=False))
    return graph, links


def whole_graph(segment: Segment, name: str, trains: bool) -> tuple[Graph, Links]:
    """`trains` says that each optimizer is sure to step."""
    graph, links = graph_of(segment, segment.nodes(), segment.tracker.alive(), name)
    return _with_future_state(graph, links, segment.declared.optimizers) if trains else graph, links


def _with_future_state(graph: Graph, links: Links, optimizers: Sequence[Optimizer]) -> Graph:
    """A graph with no update leaves room for the state that a later call will make, so that a refusal comes first."""
    storages = []
    if not any(operator.target == UPDATE for operator in graph.operators):
        for at, (*slot, size_bytes) in enumerate(future_state(optimizers), len(graph.storages)):
            links.owners[at] = StateSlot(*slot)  # type: ignore[arg-type]
            storages.append(Storage(size_bytes, Role.OPTIMIZER_STATE, spillable=False))
    return _with_resident(graph, *storages)


def with_overhead(graph: Graph) -> Graph:
    """A graph that is to run leaves room for what the device's allocator holds in any case."""
    size_bytes = require_device(graph.device).overhead_bytes()
    overhead = Storage(size_bytes, Role.BUFFER, "libraries and allocator", spillable=False)
    return _with_resident(graph, overhead) if size_bytes else graph


def _with_resident(graph: Graph, *storages: Storage) -> Graph:
    if not storages:
        return graph
    places, values = (range(len(each), len(each) + len(storages)) for each in (graph.storages, graph.values))
    own = (*graph.storages, *storages), (*graph.values, *places), (*graph.outputs, *values)
    return replace(graph, storages=own[0], values=own[1], outputs=own[2])

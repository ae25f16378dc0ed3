"""Makes a program for a segment that no known one serves: its graph, a plan for that, and the code."""

import gc
from collections.abc import Sequence
from functools import partial

from torch.optim import Optimizer

from lowtide.capture.builder import Links
from lowtide.capture.segment import Segment
from lowtide.core.graph import Graph, Role
from lowtide.device.arena import trim_heap
from lowtide.device.find import require_device
from lowtide.distributed.agreement import Agreement
from lowtide.ir import switches
from lowtide.planning.graphs import graph_of, with_future_state
from lowtide.planning.planner import CallPart, Planner
from lowtide.planning.profiler import LiveCall
from lowtide.runtime.program import Program
from lowtide.runtime.state import spilled

_WORTH_COLLECTING_BYTES = 64 * 2**20
_ALONE = Agreement()


def new_program(
    segment: Segment, name: str, part: CallPart, planner: Planner, optimizers: Sequence[Optimizer], ranks: Agreement
) -> Program:
    nodes = segment.node.path()
    graph, links = graph_of(segment, nodes, segment.tracker.alive(), name)
    graph = with_future_state(graph, optimizers) if planner.options.trains else graph
    ranks = ranks if any(node.communication for node in nodes) else _ALONE
    with switches.switched(segment.switches):
        outcome = planner.plan(graph, part, live_call(segment, graph, links, ranks))
    program = Program(graph, outcome, links, nodes, segment.sizes_bytes())
    if outcome.measured and program.promise_bytes > _WORTH_COLLECTING_BYTES:
        gc.collect()
    trim_heap()  # what planning has freed must not stay resident beside the arena
    return program


def live_call(segment: Segment, graph: Graph, links: Links, ranks: Agreement = _ALONE) -> LiveCall:
    outside = segment.collect_outside()
    weights = {at: outside[links.numbers[at]] for at in links.bases if graph.storages[at].role is Role.PARAMETER}
    sizes_bytes = {at: graph.storages[at].size_bytes for at in links.homes if graph.storages[at].spillable}
    return LiveCall(weights, partial(spilled, segment, links, sizes_bytes, require_device(graph.device)), ranks)

"""Works out a value that the Python reads on a path with no program yet.

Only what the value needs is run, and nothing is kept for backward. If a step reads again and again, as a mixture of
experts does in each layer, the latest few results are kept, so that each read does not start from the beginning.
"""

from collections.abc import Sequence

import torch

from lowtide.capture.paths import Node
from lowtide.capture.segment import Segment
from lowtide.capture.undo import Applied
from lowtide.planning.graphs import graph_of
from lowtide.planning.planner import Planner
from lowtide.runtime.building import live_call
from lowtide.runtime.instructions import END
from lowtide.runtime.program import Program
from lowtide.runtime.run import Run

_LONG_NODES, _SMALL_BYTES = 16, 2**20
_KEPT_LARGEST = 4
"""What is kept between reads takes at most this many times the largest tensor so far."""


class Evaluator:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._kept: dict[int, torch.Tensor] = {}
        self._long_reads = self._largest_bytes = 0

    def forget(self) -> None:
        self._kept = {}

    def values_for(self, segment: Segment, applied: Applied) -> Sequence[torch.Tensor]:
        """For the read that is the segment's latest node."""
        flow, read = segment.flow, segment.node
        self._kept = {number: tensor for number, tensor in self._kept.items() if number not in flow.written}
        makers = {flow.makers[number] for number in self._kept}
        complete = {at for at in makers if all(number in self._kept for number in flow.nodes[at].makes)}
        self._kept = {number: tensor for number, tensor in self._kept.items() if flow.makers[number] in complete}
        nodes = [*flow.needed_for(read.reads, complete), read]
        self._long_reads += len(nodes) > _LONG_NODES
        wanted = self._worth_keeping(segment, nodes)
        graph, links = graph_of(segment, nodes, wanted, "a value")
        planned, sizes_bytes = (
            self._planner.plan_for_value(graph, live_call(segment, graph, links)),
            segment.sizes_bytes(),
        )
        program = Program(graph, planned, links, nodes, sizes_bytes)
        # It allocates from the system, so the pages of an earlier call's plan must not stay beside it.
        if planned.plan.peak_bytes - graph.resident_bytes > _SMALL_BYTES and (arena := program.device.arena()):
            arena.release()
        run = Run(program, segment, applied, given=self._kept)
        try:
            values = run.advance(read.position, sizes_bytes, reading=True)
            run.advance(END, sizes_bytes)
        finally:
            run.close()
        assert values is not None
        self._kept = {
            n: tensor for n, tensor in (self._kept | run.outputs).items() if n in wanted and tensor is not None
        }
        return values

    def _worth_keeping(self, segment: Segment, nodes: Sequence[Node]) -> set[int]:
        flow = segment.flow
        makers = [*(flow.nodes[flow.makers[number]] for number in self._kept), *nodes]
        every_size = segment.sizes_bytes().tolist()
        sizes_bytes = {number: every_size[number] for node in makers for number in node.makes}
        self._largest_bytes = max([self._largest_bytes, *sizes_bytes.values()])
        room_bytes, wanted = _KEPT_LARGEST * self._largest_bytes * (self._long_reads > 1), set()
        alive = set(segment.tracker.alive()) - flow.written
        for number in sorted(sizes_bytes.keys() & alive, reverse=True):
            if (room_bytes := room_bytes - sizes_bytes[number]) < 0:
                break
            wanted.add(number)
        return wanted

"""A checked plan as code, for one path of a step: the unit that is kept and run."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

from lowtide.capture.builder import Links
from lowtide.capture.paths import Node
from lowtide.core.describe import Summary, describe
from lowtide.device.find import require_device
from lowtide.ir.calls import UpdateCall
from lowtide.planning.planner import Planned
from lowtide.runtime.lowering import lower
from lowtide.runtime.source import compile_plan


class Program:
    def __init__(self, planned: Planned, links: Links, nodes: Sequence[Node]) -> None:
        self._planned, self.links, self.nodes = planned, links, {node.position: node for node in nodes}
        self.promise_bytes = planned.plan.promise_bytes
        self.device = require_device(planned.graph.device)
        self.arena = self.device.arena() if planned.plan.arena_peak_bytes is not None else None
        lowering = lower(planned, links, self.device.asynchronous)
        self.arena_bytes, self.carried_bytes = lowering.arena_bytes, lowering.carried_bytes
        self.function, self.source = compile_plan(lowering, self.arena)
        self.coefficients = {node.position: node.coefficients for node in nodes if node.coefficients}
        self.update_count = sum(len(node.call.members) for node in nodes if isinstance(node.call, UpdateCall))
        meanings = "".join(node.meaning for node in nodes)
        self.collectives = meanings and hashlib.sha256(meanings.encode()).hexdigest()[:16]
        """Equal on ranks whose calls communicate alike; empty if this one does not communicate."""

    @cached_property
    def summary(self) -> Summary:
        return describe(*self._planned)

    def passes_through(self, node: Node) -> bool:
        return self.nodes.get(node.position) is node

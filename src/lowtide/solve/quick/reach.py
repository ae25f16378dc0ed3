"""Says in milliseconds whether a graph is likely to fit, at its own sizes or at others. It makes no plan."""

import numpy as np

from lowtide.core.costs import Costs
from lowtide.core.graph import Graph
from lowtide.core.structure import NONE, Bytes, among, structure_of
from lowtide.solve.quick.greedy import LEAST_S, recomputing

_OPERATORS_BESIDE_SPILLS = 1.5


class Reach:
    def __init__(self, graph: Graph, costs: Costs) -> None:
        self._structure = structure_of(graph)
        self.sizes_bytes = np.array([storage.size_bytes for storage in graph.storages], np.int64)
        self.sizes_bytes[list(graph.homes.storages)] = 0
        self._workspaces_bytes = np.array([cost.workspace_bytes for cost in costs.operators], np.int64)
        self._times_s = np.array([max(cost.rerun_s, LEAST_S) for cost in costs.operators])

    def fits(self, limit_bytes: int, spill: bool, sizes_bytes: Bytes | None = None) -> bool:
        """By greedy recomputation; or with spills, if the largest operator has room beside the state."""
        sizes_bytes, structure = self.sizes_bytes if sizes_bytes is None else sizes_bytes, self._structure
        count = len(self._times_s)
        is_held = among(structure.storages[structure.producers == NONE], len(sizes_bytes))
        if (room_bytes := limit_bytes - int(sizes_bytes[is_held].sum())) < 0:
            return False
        own_bytes, needs_bytes = (sizes_bytes * ~is_held)[structure.storages], self._workspaces_bytes.copy()
        made = np.where(structure.sources[structure.results] == NONE, own_bytes[structure.results], 0)
        for starts, each in ((structure.read_starts, own_bytes[structure.reads]), (structure.result_starts, made)):
            np.add.at(needs_bytes, np.repeat(np.arange(count), np.diff(starts)), each)
        if spill and _OPERATORS_BESIDE_SPILLS * needs_bytes.max(initial=0) <= room_bytes:
            return True
        order = np.arange(count, dtype=np.int32)
        return (
            recomputing(structure, order, sizes_bytes, self._workspaces_bytes, self._times_s, limit_bytes) is not None
        )

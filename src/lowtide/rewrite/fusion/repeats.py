"""Chooses what backward's fused runs work out again, so that the forward neither writes nor keeps it.

A value is repeated if what that needs, beyond what backward keeps anyway, is smaller than the value itself. This is a
greedy form of the minimum cut in PyTorch's partitioner (He and Yu, 2023), in one pass over the forward.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from lowtide.core.graph import Graph, Phase
from lowtide.fusion.edges import edge_between
from lowtide.ir.calls import views
from lowtide.rewrite.tiles.emit import tile_of

_MOST_OPERATORS = 6
_BROADCAST = 8
"""A value that is this many times smaller than its reader's result is kept: it would be redone for each element."""
NEAR = 48
"""A tile's backward that comes within this many operators of its forward can be in the same run."""


class Repeats:
    def __init__(self, graph: Graph, fusible: Collection[int], readers: Mapping[int, Sequence[int]]) -> None:
        self._graph, self._fusible, self._readers = graph, fusible, readers
        self._destroyed = {old: at for at, operator in enumerate(graph.operators) for old, _ in operator.writes}
        self.chains: dict[int, frozenset[int]] = {}
        """For each value that is repeated, the operators that this takes."""
        forward = [value for op in graph.operators if op.phase is Phase.FORWARD for value in op.results]
        self.kept = {value for value in forward if self._late_readers(value)}
        """The forward's values that backward reads."""
        outputs = set(graph.outputs)
        for value in forward:
            if value in self.kept and value not in outputs:
                self._consider(value)

    def _late_readers(self, value: int) -> list[int]:
        operators, maker = self._graph.operators, self._graph.producers[value]
        tile = tile_of(operators[maker])
        late = (at for at in self._readers.get(value, ()) if operators[at].phase is Phase.BACKWARD)
        return [at for at in late if tile is None or at - maker > NEAR or tile_of(operators[at]) != tile]

    def _consider(self, value: int) -> None:
        late = self._late_readers(value)
        if not late or not all(at in self._fusible for at in self._readers[value]) or not self._is_cheap(value, late):
            return
        sizes_bytes, operators = self._graph.sizes_bytes, self._graph.operators
        if any(sizes_bytes[made] > _BROADCAST * sizes_bytes[value] for at in late for made in operators[at].results):
            return
        chain, roots = self._chain(value, 1)
        lasting = all(self._destroyed.get(root, math.inf) > max(late) for root in roots)
        if lasting and len(chain) <= _MOST_OPERATORS and self._added_bytes(roots) < sizes_bytes[value]:
            self.chains[value] = frozenset(chain)
            self.kept.remove(value)
            self.kept.update(roots)

    def _is_cheap(self, value: int, readers: Sequence[int]) -> bool:
        """Whether one fusible operator makes it and reduces nothing, and these readers can take it from there."""
        if (at := self._graph.producers.get(value)) not in self._fusible or value in self._destroyed:
            return False
        operator = self._graph.operators[at or 0]
        *operands, made = (view.layout for view in views(operator.call))
        if (
            operator.writes
            or len(operator.makes) > 1
            or any(math.prod(e.shape) > math.prod(made.shape) for e in operands)
        ):
            return False
        used = (view for reader in readers for view in views(self._graph.operators[reader].call) if view.value == value)
        return all(edge_between(made, view.layout) for view in used)

    def _chain(self, value: int, depth: int) -> tuple[set[int], set[int]]:
        """The operators that make it again, and the values that they start from."""
        at = self._graph.producers[value]
        chain, roots = {at}, set[int]()
        for operand in self._graph.operators[at].reads:
            if operand not in self.kept and depth < _MOST_OPERATORS and self._is_cheap(operand, [at]):
                earlier, theirs = self._chain(operand, depth + 1)
                if self._added_bytes(theirs) < self._added_bytes({operand}):
                    chain, roots = chain | earlier, roots | theirs
                    continue
            roots.add(operand)
        return chain, roots

    def _added_bytes(self, roots: set[int]) -> int:
        graph = self._graph
        return sum(graph.sizes_bytes[value] for value in roots - self.kept if value in graph.producers)

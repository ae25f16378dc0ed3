"""Gathers fusible operators into runs, in one pass in the graph's order.

Two groups are merged unless a third operator stands between them. Only recent groups are looked at, so each test for
that searches a bounded part of the graph.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from lowtide.core.graph import COLLECTIVE, Fusion, Graph, Phase, Role
from lowtide.fusion.edges import SAME, edge_between
from lowtide.fusion.members import can_fuse
from lowtide.ir import batch_norm
from lowtide.ir.calls import READ, UPDATE, Layout, views
from lowtide.rewrite.fusion.order import predecessors
from lowtide.rewrite.fusion.repeats import NEAR, Repeats
from lowtide.rewrite.tiles.emit import tile_of

_MOST_MEMBERS = 40
_REACH = 4 * NEAR
_LARGE = 0.25
"""A value is large beside an operator if it has this share of the bytes of that operator's largest."""


@dataclass(eq=False)
class _Group:
    members: list[int]
    later: set[int] = field(default_factory=set)
    """The operators that must come after one of the members."""


class Grouper:
    def __init__(self, graph: Graph, most_bytes: float, unfused: Collection[str]) -> None:
        self._graph, self._most_bytes, self._outputs = graph, most_bytes, set(graph.outputs)
        self._readers = defaultdict[int, list[int]](list)
        for at, operator in enumerate(graph.operators):
            for value in operator.reads:
                self._readers[value].append(at)
        left_out, named = _after_reductions(graph), enumerate(graph.operators)
        self._fusible = {at for at, op in named if op.name not in unfused and at not in left_out and can_fuse(op)}
        self._repeats = Repeats(graph, self._fusible, self._readers)
        self._groups: list[_Group] = []
        """By operator."""

    def fusions(self) -> Iterator[Fusion]:
        operators, first = self._graph.operators, 0
        for at, earlier in enumerate(predecessors(self._graph)):
            self._groups.append(_Group([at]))
            for each in earlier:
                self._groups[each].later.add(at)
            if operators[at].target in (READ, UPDATE):  # no run spans these, as the Python stands between its parts
                first = at
            for other in self._neighbours(at, max(first, at - _REACH)) if at in self._fusible else ():
                self._try_to_merge(self._groups[other], self._groups[at])
        for group in dict.fromkeys(self._groups):
            repeated = self._repeated(group.members) if group.members[0] in self._fusible else []
            if len(group.members) + len(repeated) > 1:
                yield Fusion(*(tuple(str(operators[at].name) for at in part) for part in (group.members, repeated)))

    def _neighbours(self, at: int, first: int) -> list[int]:
        """The makers of its operands, and in backward also those that read one of its large operands too."""
        graph, operator = self._graph, self._graph.operators[at]
        large_bytes = _LARGE * max(graph.sizes_bytes[value] for value in operator.reads + operator.makes)
        makers, siblings = [], list[int]()
        for value in operator.reads:
            is_large, maker = graph.sizes_bytes[value] >= large_bytes, graph.producers.get(value, -1)
            if maker >= first and not self._is_boundary(value, at, is_large):
                makers.append(maker)
            if is_large and operator.phase is Phase.BACKWARD:
                siblings += [e for e in self._readers[value] if e < at and graph.operators[e].phase is Phase.BACKWARD]
        near = (each for each in (*sorted(makers, reverse=True), *siblings) if each >= first and each in self._fusible)
        return [each for each in near if tile_of(graph.operators[each]) == tile_of(operator)]

    def _is_boundary(self, value: int, reader: int, is_large: bool) -> bool:
        """A run does not reach across what backward keeps: a recomputation must be able to start from there."""
        operators = self._graph.operators
        maker, last = self._graph.producers[value], self._readers[value][-1]
        if operators[maker].phase is not operators[reader].phase:
            return value in self._repeats.kept or value in self._repeats.chains
        is_shared = (
            not is_large and sum(operators[at].phase is operators[maker].phase for at in self._readers[value]) > 4
        )
        return (is_large and value in self._repeats.kept) or (is_shared and last - maker > NEAR)

    def _try_to_merge(self, one: _Group, other: _Group) -> None:
        members = sorted(one.members + other.members)
        if one is other or len(members) > _MOST_MEMBERS or self._bytes(members) > self._most_bytes:
            return
        if sum(self._graph.operators[at].target == batch_norm.TARGET for at in members) > 1:
            return
        pairs = (one, other), (other, one)
        if all(self._can_hand_over(*pair) and not self._leads_around(*pair) for pair in pairs):
            one.members, one.later = members, one.later | other.later
            for at in other.members:
                self._groups[at] = one

    def _leads_around(self, start: _Group, end: _Group) -> bool:
        seen = {self._groups[at] for at in start.later} - {start, end}
        waiting = list(seen)
        while waiting:
            later = {self._groups[at] for at in waiting.pop().later}
            if end in later:
                return True
            waiting += later - seen
            seen |= later
        return False

    def _can_hand_over(self, making: _Group, taking: _Group) -> bool:
        operators, made = self._graph.operators, dict[int, Layout]()
        for operator in (operators[at] for at in making.members):
            made |= {view.value: view.layout for view in views(operator.call) if view.value in operator.makes}
            made |= {new: next(views(operator.call)).layout for _, new in operator.writes}
        for operator in (operators[at] for at in taking.members if made.keys() & operators[at].reads):
            for view in (view for view in views(operator.call) if view.value in made):
                edge = edge_between(made[view.value], view.layout)
                if edge is None or (edge is not SAME and view.value in dict(operator.writes)):
                    return False
            # What is written in place must not be needed as it was.
            if any(old in made and len(self._readers[old]) > 1 for old, _ in operator.writes):
                return False
        return True

    def _repeated(self, members: list[int]) -> list[int]:
        operators, chains = self._graph.operators, self._repeats.chains
        read = {value for at in members if operators[at].phase is Phase.BACKWARD for value in operators[at].reads}
        return sorted({at for value in read & chains.keys() for at in chains[value]}.difference(members))

    def _bytes(self, members: list[int]) -> int:
        """Of the run's operands and results, as far as they are known while it may still grow."""
        graph, operators = self._graph, [self._graph.operators[at] for at in (*members, *self._repeated(members))]
        made = {value for operator in operators for value in operator.results}
        used = {value for operator in operators for value in operator.reads} - made
        used |= {v for v in made if v in self._repeats.kept or not self._fusible.issuperset(self._readers[v])}
        storages = {graph.values[value] for value in (*used, *operators[len(members) - 1].results)}
        return sum(graph.storages[at].size_bytes for at in storages - graph.held_storages)


def _after_reductions(graph: Graph) -> set[int]:
    """The operators that use gradients from all ranks. Ranks may fuse differently, and must round these alike."""
    values, found = set[int](), set[int]()
    for at, operator in enumerate(graph.operators):
        roles = (graph.storages[graph.values[value]].role for value in operator.reads)
        if (operator.target.startswith(COLLECTIVE) and Role.GRADIENT in roles) or not values.isdisjoint(operator.reads):
            values.update(operator.results)
            found.add(at)
    return found

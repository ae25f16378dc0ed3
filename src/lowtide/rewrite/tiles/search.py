"""Finds cuts: from each large tensor outward, for as long as the operators around it share one of its axes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from lowtide.core.graph import Cut, Graph, Operator
from lowtide.ir.calls import Layout, View, views
from lowtide.ir.dimensions import Kind
from lowtide.rewrite.tiles.axes import ROWS, Axis, can_cut, length_of, period_bytes
from lowtide.rewrite.tiles.columns import AGAIN
from lowtide.rewrite.tiles.exactness import Tester, keeps_bits
from lowtide.rewrite.tiles.members import Member, cuttable, linked, member_of, needed_whole

MAX_TILES = 256
_SPREAD = 4
"""A cut spreads to tensors that are less than this many times smaller than the one that it began with."""


class _Way(NamedTuple):
    """How a storage is cut."""

    period_bytes: int | None
    length: int | None
    """None for even tiles, which also suit a view that has merged inner dimensions into the axis."""


class _Found(NamedTuple):
    cut: Cut
    members: list[Member]
    saved_bytes: int


class Finder:
    def __init__(self, graph: Graph, tile_bytes: int, tester: Tester | None, taken: set[str]) -> None:
        """With no `tester`, cuts may round differently. `taken` names operators that must be left alone."""
        self._graph, self._tile_bytes, self._tester, self._taken = graph, tile_bytes, tester, set(taken)
        self._places = {operator.name: at for at, operator in enumerate(graph.operators)}
        self._readers: dict[int, list[Operator]] = defaultdict(list)
        for operator in graph.operators:
            for value in operator.reads:
                self._readers[value].append(operator)
        self._outputs = set(graph.outputs)

    def cuts(self, least_bytes: int) -> Iterator[Cut]:
        """Each begins with a tensor of this size or more, and spares a large one from ever being whole."""
        graph, seen = self._graph, set[int]()
        made = [view for op in graph.operators for view in getattr(op.call, "results", ()) if view]
        for seed in sorted(made, key=lambda view: -graph.sizes_bytes[view.value]):
            if graph.sizes_bytes[seed.value] < least_bytes:
                break
            if seed.value in seen or graph.operators[graph.producers[seed.value]].name in self._taken:
                continue
            by_columns = str(graph.operators[graph.producers[seed.value]].name).endswith(AGAIN)
            ways = [_by_columns(seed.layout)] if by_columns else [*_ways(seed.layout), *self._beside_sums(seed)]
            hopeful = [(self._settled(seed, way, _passes, 1), way) for way in dict.fromkeys(ways)]
            ranked = sorted(((found, way) for found, way in hopeful if found), key=partial(self._rank, seed))
            best = self._tried(seed, *ranked[0]) if ranked else None
            seen.update(value for found, _ in ranked[:1] for each in found.members for value in each.operator.makes)
            if best:
                self._taken.update(best.cut.operators)
                yield best.cut

    def _rank(self, seed: View, hopeful: tuple[_Found, _Way]) -> tuple[int, int]:
        """Of cuts that spare as much, one whose axis is long enough for tiles of the wanted size comes first."""
        return -hopeful[0].saved_bytes, -min(hopeful[0].cut.count, self._wanted_count(seed))

    def _wanted_count(self, seed: View) -> int:
        return 2 ** math.ceil(math.log2(self._graph.sizes_bytes[seed.value] / self._tile_bytes))

    def _beside_sums(self, seed: View) -> Iterator[_Way]:
        """Where it is summed over a middle dimension, along each outer one that stays."""
        for operator in self._readers.get(seed.value, ()):
            if (dimensions := cuttable(operator)) and dimensions.kind is Kind.REDUCTION:
                layout, kept = next(views(operator.call)).layout, dimensions.labels[-1]
                *outer, last = _outermost_first(layout) or (0,)
                for dim in outer if last in kept else ():
                    if dim in kept:
                        yield from (_Way(period_bytes(layout, (dim,)), each) for each in (layout.shape[dim], None))

    def _tried(self, seed: View, hopeful: _Found, way: _Way) -> _Found | None:
        """A library often keeps the bits for larger tiles only, and those still beat a whole tensor."""
        best = None
        for fewer in (1, 2, 4) if self._tester else (1,):
            found = self._settled(seed, way, self._tester or _passes, fewer)
            if found and (not best or found.saved_bytes > best.saved_bytes):
                best = found
            if best and best.saved_bytes >= hopeful.saved_bytes:
                break
        return best

    def _settled(self, seed: View, way: _Way, tester: Tester, fewer: int) -> _Found | None:
        """Grows a cut again without the operators that it cannot have, until there are none."""
        banned: set[str | int] = set()
        while members := self._grown(seed, way, banned):
            if (cut := self._cut(seed, members, way, fewer)) is None:
                return None
            own = linked([member for member, _ in members], cut.even)
            whole = needed_whole(own, self._readers, self._outputs)
            faulty = {each.operator.name for each in own if not _can_write(each, whole)}
            if not faulty and (saved_bytes := self._saved_bytes(own, whole)) <= 0:
                return None
            if not faulty and self._tester:
                faulty = {each.operator.name for each in own if not keeps_bits(each, cut, tester)}
            if not faulty:
                return _Found(cut, own, saved_bytes)
            banned |= faulty
        return None

    def _saved_bytes(self, members: Sequence[Member], whole: set[int]) -> int:
        """Tensors that are never whole, less those that now cost a copy."""
        graph, least_bytes = self._graph, 2 * self._tile_bytes
        made = {graph.values[value] for each in members if not each.summed for value in each.operator.makes}
        large = {at: size for at in made if (size := graph.storages[at].size_bytes) >= least_bytes}
        copied = sum(large.pop(at, 0) for at in {graph.values[value] for value in whole})
        return sum(large.values()) - copied // 2

    def _cut(self, seed: View, members: list[tuple[Member, Axis]], way: _Way, fewer: int) -> Cut | None:
        """Powers of two, so that a range of sizes shares one structure."""
        wanted = self._wanted_count(seed)
        lengths, even = [member.length for member, _ in members], way.length is None
        counts = range(2, MAX_TILES + 1) if even else [2**power for power in range(1, MAX_TILES.bit_length())]
        possible = [count for count in counts if can_cut(math.gcd(*lengths), count, even)]
        enough = next((count for count in possible if count >= wanted), max(possible, default=0))
        count = max((count for count in possible if count <= enough // fewer), default=0)
        names = tuple(str(member.operator.name) for member, _ in members)
        return Cut(names, tuple(labels for _, labels in members), count, even) if count else None

    def _grown(self, seed: View, way: _Way, banned: set[str | int]) -> list[tuple[Member, Axis]]:
        graph, found = self._graph, dict[str | int, tuple[Member, Axis]]()
        least_bytes = max(self._tile_bytes, graph.sizes_bytes[seed.value] // _SPREAD)
        waiting, seen = [(seed.value, way)], {seed.value}
        while waiting:
            value, way = waiting.pop()
            for operator in (graph.operators[graph.producers[value]], *self._readers.get(value, ())):
                if operator.name in found or operator.name in banned or operator.name in self._taken:
                    continue
                labels = _labels(operator, graph, value, way)
                if not labels or not (member := member_of(operator, labels)) or (member.summed and self._tester):
                    continue
                found[operator.name] = member, labels
                around = [(view.value, at) for at, view in enumerate(member.views)] + list(member.products())
                for other, at in around:
                    large = graph.sizes_bytes[other] > least_bytes and other in graph.producers
                    if large and member.axes[at] and other not in seen:
                        seen.add(other)
                        period = period_bytes(member.views[at].layout, member.axes[at])
                        waiting += [(other, way._replace(period_bytes=period))] * bool(period)
        return sorted(found.values(), key=lambda pair: self._places[pair[0].operator.name])


def _passes(_: object) -> bool:
    return True


def _can_write(member: Member, whole: set[int]) -> bool:
    """Nothing may need whole what it overwrites."""
    return member.can_write and not any(old in whole for old, _ in member.operator.writes)


def _ways(layout: Layout) -> list[_Way]:
    """By all rows, by the rows of each matrix, or by sample."""
    dims = _outermost_first(layout)
    axes = [axis for axis in dict.fromkeys([dims[:-1], dims[-2:-1]]) if axis and length_of(layout, axis) >= 2 * ROWS]
    ways = [_Way(period_bytes(layout, axis), length_of(layout, axis)) for axis in axes]
    return [*ways, _Way(layout.span_bytes, None)]


def _by_columns(layout: Layout) -> _Way:
    return _Way(layout.shape[-1] * layout.item_bytes, layout.shape[-1])


def _outermost_first(layout: Layout) -> Axis:
    return tuple(sorted((dim for dim, size in enumerate(layout.shape) if size > 1), key=lambda at: -layout.stride[at]))


def _labels(operator: Operator, graph: Graph, value: int, way: _Way) -> Axis | None:
    """Those that the operator gives to the axis along which this value is cut."""
    if (dimensions := cuttable(operator)) is None:
        return None
    for view, labels in zip(views(operator.call), dimensions.labels, strict=True):
        if graph.values[view.value] != graph.values[value]:
            continue
        layout, limit = view.layout, (way.period_bytes or 0) // view.layout.item_bytes
        inner = tuple(dim for dim in _outermost_first(layout) if 0 < layout.stride[dim] < limit)
        ends = takewhile(lambda end: way.length or end == 1, range(1, len(inner) + 1))
        for axis in (inner[:end] for end in ends):
            if way.length in (None, length_of(layout, axis)) and period_bytes(layout, axis) == way.period_bytes:
                found = tuple(label for dim in axis if (label := labels[dim]) is not None)
                return found if len(found) == len(axis) else None
    return None

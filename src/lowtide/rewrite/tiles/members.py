"""What a cut means for each of its operators, at the sizes that they have now."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from lowtide.core.graph import Cut, Operator
from lowtide.ir.calls import Derived, Extent, KernelCall, Layout, View, derived, shape_of, stride_of, views, with_views
from lowtide.ir.dimensions import SHAPE_ARGUMENTS, Dimensions, Kind, dimensions_of
from lowtide.rewrite.tiles.axes import Axis, Tile, can_cut, can_merge, is_dense, length_of, period_bytes


@dataclass(frozen=True)
class Member:
    operator: Operator
    call: KernelCall
    kind: Kind
    views: tuple[View, ...]
    axes: tuple[Axis, ...]
    """For each view; empty where every tile uses all of it."""
    length: int
    summed: bool
    in_tiles: tuple[bool, ...] = ()
    """For each view, whether its tiles have storages of their own. Otherwise they are slices of the whole."""

    @property
    def operand_count(self) -> int:
        return len(self.views) - sum(map(bool, self.call.results))

    @property
    def written_at(self) -> int:
        """The place of the view that it writes in place, if it does."""
        return self.operand_count - 1 if self.operator.target == "aten.mm.out" else 0

    @property
    def can_write(self) -> bool:
        """An operator that works in place does so on tiles. A product may also add to the rows of a whole total."""
        if not self.operator.writes or self.in_tiles[self.written_at]:
            return True
        return self.operator.target == "aten.addmm_.default" and self.views[0].value not in (
            v.value for v in self.views[1:]
        )

    def products(self) -> Iterator[tuple[int, int]]:
        """Each value that it makes or writes, and the place of the view that covers it."""
        yield from ((new, self.written_at) for _, new in self.operator.writes)
        yield from ((self.views[at].value, at) for at in range(self.operand_count, len(self.views)))

    def tile_views(self, cut: Cut, index: int) -> list[View]:
        """They still name the whole values."""
        return [
            derived(view, Tile(axis, index, cut.count, cut.even, own)) if axis else view
            for view, axis, own in zip(self.views, self.axes, self.in_tiles, strict=True)
        ]

    def call_on(self, given: Sequence[View]) -> KernelCall:
        each = iter(given)
        call = with_views(self.call, lambda _: next(each))
        return with_own_shape(self.operator.target, call)


def with_own_shape(target: str, call: KernelCall) -> KernelCall:
    """A kernel that is told its result's shape is told that of its present result."""
    if (at := SHAPE_ARGUMENTS.get(target)) is None or not (made := call.results[0]):
        return call
    rules = (shape_of, stride_of) if "strided" in target else (shape_of,)
    sizes = [Extent(rule(made.layout), Derived(made.slot, rule)) for rule in rules]
    return replace(call, args=(*call.args[:at], *sizes, *call.args[at + len(sizes) :]))


def cuttable(operator: Operator) -> Dimensions | None:
    if operator.once or operator.random or not isinstance(operator.call, KernelCall):
        return None
    return dimensions_of(operator.target, operator.call)


def member_of(operator: Operator, labels: Sequence[int]) -> Member | None:
    """None if it cannot be cut along these labels, taken as one axis."""
    if (dimensions := cuttable(operator)) is None:
        return None
    call = cast(KernelCall, operator.call)
    used, extents = tuple(views(call)), dict.fromkeys(labels, 1)
    axes = [tuple(own.index(label) for label in labels if label in own) for own in dimensions.labels]
    for view, own, axis in zip(used, dimensions.labels, axes, strict=True):
        extents |= {label: view.layout.shape[dim] for dim in axis if extents[label := own[dim] or 0] == 1}
    for at, (view, axis) in enumerate(zip(used, axes, strict=True)):
        if dimensions.broadcasts and length_of(view.layout, axis) == 1:
            axes[at] = ()
        elif axis and (
            [view.layout.shape[dim] for dim in axis] != [*extents.values()] or not can_merge(view.layout, axis)
        ):
            return None
    summed, length = dimensions.summed.issuperset(labels), max(map(length_of, [v.layout for v in used], axes))
    member = Member(operator, call, dimensions.kind, used, tuple(axes), length, summed)
    for _, at in member.products():
        takes_any_rows = bool(operator.writes) or operator.target == "aten.empty_strided.default"
        if not (is_dense(used[at].layout) or (takes_any_rows and _has_rows_apart(used[at].layout))):
            return None
        if bool(axes[at]) == summed or (summed and not used[at].layout.is_floating):
            return None
    return member if operator.results and length > 1 else None


def _has_rows_apart(layout: Layout) -> bool:
    return len(layout.shape) == 2 and layout.stride[1] == 1 and layout.stride[0] >= layout.shape[1]


def linked(members: Sequence[Member], even: bool) -> list[Member]:
    """With `in_tiles`: an operand comes from tiles if an earlier member has made it, cut in the same way."""
    ways: dict[int, object] = {}
    found = []
    for member in members:
        own = [
            axis and (period_bytes(v.layout, axis), even or member.length)
            for v, axis in zip(member.views, member.axes, strict=True)
        ]
        in_tiles = [
            bool(way) and (at >= member.operand_count or ways.get(view.value) == way)
            for at, (view, way) in enumerate(zip(member.views, own, strict=True))
        ]
        ways |= {value: own[at] for value, at in member.products() if in_tiles[at]}
        found.append(replace(member, in_tiles=tuple(in_tiles)))
    return found


def members_of(cut: Cut, operators: Sequence[Operator]) -> list[Member] | None:
    """`operators` are the cut's, or its first few. None if their sizes do not allow it."""
    members = [member_of(operator, labels) for operator, labels in zip(operators, cut.labels, strict=False)]
    found = [member for member in members if member and can_cut(member.length, cut.count, cut.even)]
    return linked(found, cut.even) if len(found) == len(operators) else None


def needed_whole(members: Sequence[Member], readers: dict[int, list[Operator]], outputs: set[int]) -> set[int]:
    """The values of the members that something uses whole, and that their tiles must therefore be copied into."""
    names = {member.operator.name for member in members}
    sliced = {
        view.value for member in members for view, own in zip(member.views, member.in_tiles, strict=True) if not own
    }
    return {
        value
        for member in members
        for value in member.operator.results
        if not member.operator.writes or member.in_tiles[member.written_at]
        if value in outputs or value in sliced or any(each.name not in names for each in readers.get(value, ()))
    }

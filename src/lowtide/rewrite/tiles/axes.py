"""The arithmetic of cutting one tensor along an axis: some of its dimensions, outermost first, taken as one."""

import math
from dataclasses import dataclass
from itertools import pairwise

from lowtide.ir.calls import Layout

Axis = tuple[int, ...]
ROWS = 8
"""Tiles start at multiples of this, so that each row keeps its alignment."""


def length_of(layout: Layout, axis: Axis) -> int:
    return math.prod([layout.shape[dim] for dim in axis])


def can_merge(layout: Layout, axis: Axis) -> bool:
    return all(layout.stride[outer] == layout.stride[inner] * layout.shape[inner] for outer, inner in pairwise(axis))


def period_bytes(layout: Layout, axis: Axis) -> int | None:
    """The bytes of its storage that the axis goes through once. Two views with one period cut a storage alike.

    None if another dimension reaches across a cut.
    """
    step = layout.stride[axis[-1]]
    if not (period := step * length_of(layout, axis)):
        return None
    others = [pair for dim, pair in enumerate(zip(layout.shape, layout.stride, strict=True)) if dim not in axis]
    reach = layout.offset % period + sum((size - 1) * stride for size, stride in others if stride % period)
    return period * layout.item_bytes if reach < step else None


def is_dense(layout: Layout) -> bool:
    return not layout.offset and layout.addressing() == layout.dense_as(layout.shape).addressing()


def can_cut(length: int, count: int, even: bool) -> bool:
    return length >= count and length % count == 0 if even else length >= ROWS * count


def bounds(length: int, index: int, count: int, even: bool) -> tuple[int, int]:
    """Where a tile starts and stops. The longer ones come first, so a longer axis seldom makes one shorter."""
    unit = 1 if even else ROWS
    each, longer = divmod(length // unit, count)
    start, stop = (unit * (at * each + min(at, longer)) for at in (index, index + 1))
    return start, length if index == count - 1 else stop


@dataclass(frozen=True, slots=True)
class Tile:
    """From a tensor's layout to that of one tile. It keeps its rank, so a kernel's `dim` keeps its meaning."""

    axis: Axis
    index: int
    count: int
    even: bool
    own_storage: bool

    def __call__(self, layout: Layout) -> Layout:
        length, step, shape = length_of(layout, self.axis), layout.stride[self.axis[-1]], list(layout.shape)
        start, stop = bounds(length, self.index, self.count, self.even)
        for dim in self.axis:
            shape[dim] = stop - start if dim == self.axis[-1] else 1
        if not self.own_storage:
            return layout._replace(shape=tuple(shape), offset=layout.offset + start * step)
        old, new = step * length, step * (stop - start)
        stride = [
            new if dim in self.axis[:-1] else each if each % old else each // old * new
            for dim, each in enumerate(layout.stride)
        ]
        offset = layout.offset // old * new + layout.offset % old
        return layout._replace(shape=tuple(shape), stride=tuple(stride), offset=offset)

"""How a kernel's operand follows from the tensor that an earlier kernel of the same run made, with no sizes in it."""

import math
from functools import lru_cache
from typing import NamedTuple

from lowtide.ir.calls import Layout


class Edge(NamedTuple):
    """A chain of views. A dimension is *long* if it has more than one element in memory."""

    order: tuple[int, ...] = ()
    """The long dimensions of the tensor that was made, outermost first."""
    margins: tuple[tuple[int, int], ...] = ()
    """How many elements are left out before and after, in each of those."""
    groups: tuple[tuple[int, int], ...] = ()
    """How many of those, in turn, make up how many long dimensions of the operand."""
    places: tuple[int, ...] = ()
    """The operand's long dimensions, outermost first."""
    rank: int = -1
    told: tuple[int, ...] = ()
    """The operand's dimensions whose sizes each call must give: they are broadcast, or split off."""

    @property
    def only_permutes(self) -> bool:
        return not self.told and set(self.margins) <= {(0, 0)} and set(self.groups) <= {(1, 1)}


SAME = Edge()


def long_dimensions(layout: Layout) -> tuple[int, ...]:
    """Outermost first."""
    long = [dim for dim, size in enumerate(layout.shape) if size > 1 and layout.stride[dim]]
    return tuple(sorted(long, key=lambda dim: -layout.stride[dim]))


@lru_cache(maxsize=4096)
def edge_between(made: Layout, wanted: Layout) -> Edge | None:
    """Both are in one storage. None unless permuting, slicing, reshaping and broadcasting lead there."""
    if made.addressing() == wanted.addressing():
        return SAME
    order, places = long_dimensions(made), long_dimensions(wanted)
    if made[3:] != wanted[3:] or not _is_packed(made, order):
        return None
    broadcast = [dim for dim, size in enumerate(wanted.shape) if size > 1 and dim not in places]
    if [made.stride[dim] for dim in order] == [wanted.stride[dim] for dim in places]:
        margins = _margins(made, wanted, order, places)
        groups, split = ((1, 1),) * len(order), list[int]()
    elif made.offset == wanted.offset and made.span_bytes == wanted.span_bytes and _is_packed(wanted, places):
        margins = ((0, 0),) * len(order)
        groups, split = _groups([made.shape[dim] for dim in order], wanted, places)
    else:
        return None
    return None if margins is None else Edge(order, margins, groups, places, len(wanted.shape), (*split, *broadcast))


def _is_packed(layout: Layout, order: tuple[int, ...]) -> bool:
    sizes = [layout.shape[dim] for dim in order]
    return all(layout.stride[dim] == math.prod(sizes[at + 1 :]) for at, dim in enumerate(order))


def _margins(
    made: Layout, wanted: Layout, order: tuple[int, ...], places: tuple[int, ...]
) -> tuple[tuple[int, int], ...] | None:
    margins, rest = [], wanted.offset - made.offset
    for old, new in zip(order, places, strict=True):
        before, rest = divmod(rest, made.stride[old])
        margins.append((before, made.shape[old] - before - wanted.shape[new]))
    return None if rest or any(min(margin) < 0 for margin in margins) else tuple(margins)


def _groups(sizes: list[int], wanted: Layout, places: tuple[int, ...]) -> tuple[tuple[tuple[int, int], ...], list[int]]:
    """The groups, and each of the operand's dimensions that is not the first of its group."""
    groups, split, old, new = [], [], iter(sizes), iter(places)
    for size in old:
        other, counts = wanted.shape[next(new)], [1, 1]
        while size != other:
            counts[size > other] += 1
            if size > other:
                split.append(next(new))
                other *= wanted.shape[split[-1]]
            else:
                size *= next(old)
        groups.append((counts[0], counts[1]))
    return tuple(groups), split

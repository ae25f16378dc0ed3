"""Closes the gaps that packing leaves, by giving the pages of the largest ones back to the system for a while.

State that comes and goes can make every layout leave a gap under a tensor that lives long. A gap that is released is a
*hole*. It costs no memory until a tensor lands in it again, and then the time to fault its pages in.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

Range = tuple[int, int]
PAGE_BYTES = 4096
_LEAST_SHARE = 0.001
"""Of the limit. A smaller hole is not worth a call to the system."""


class Placed(NamedTuple):
    first: int
    last: int
    start_bytes: int
    stop_bytes: int


class Holes(NamedTuple):
    released: dict[int, tuple[Range, ...]]
    """By the instruction that they come before."""
    peak_bytes: int
    refault_bytes: int


def find_holes(blocks: Iterable[Placed], heights: Sequence[int], outside: Sequence[int], limit_bytes: int) -> Holes:
    """Holes, as late and as few as will keep the resident arena and all that is outside it within the limit.

    `heights` is the resident arena at each instruction without them. O(instructions × live blocks) at worst.
    """
    born, dying = defaultdict[int, list[Range]](list), defaultdict[int, list[Range]](list)
    for block in blocks:
        born[block.first].append((block.start_bytes, block.stop_bytes))
        dying[block.last].append((block.start_bytes, block.stop_bytes))
    least_bytes = max(PAGE_BYTES, int(_LEAST_SHARE * limit_bytes))
    live, holes, released = list[Range](), list[Range](), dict[int, tuple[Range, ...]]()
    peak_bytes, refault_bytes = heights[-1] + outside[-1], 0  # no hole counts there, nor between calls
    for now, (height, outside_bytes) in enumerate(zip(heights[:-1], outside, strict=False)):
        for span in born[now]:
            insort(live, span)
            holes = _without(holes, span)
        holes = [(start, min(stop, height)) for start, stop in holes if start < height]
        total_bytes, new = outside_bytes + height - sum(stop - start for start, stop in holes), []
        for start, stop in _gaps([*live, *holes]) if total_bytes > limit_bytes else ():
            if total_bytes > limit_bytes and stop - start >= least_bytes:
                wanted_bytes = -(-max(total_bytes - limit_bytes, 8 * least_bytes) // PAGE_BYTES) * PAGE_BYTES
                new.append((max(start, stop - wanted_bytes), stop))
                total_bytes -= stop - new[-1][0]
        if new:
            released[now], holes = tuple(sorted(new)), holes + new
            refault_bytes += sum(stop - start for start, stop in new)
        peak_bytes = max(peak_bytes, total_bytes)
        for span in dying[now]:
            del live[bisect_left(live, span)]
    return Holes(released, peak_bytes, refault_bytes)


def _without(holes: list[Range], span: Range) -> list[Range]:
    parts = (part for start, stop in holes for part in ((start, min(stop, span[0])), (max(start, span[1]), stop)))
    return [(start, stop) for start, stop in parts if start < stop]


def _gaps(taken: list[Range]) -> list[Range]:
    """The whole pages between these ranges, the largest run first."""
    between = ((below[1], above[0]) for below, above in pairwise([(0, 0), *sorted(taken)]))
    pages = [(-(-start // PAGE_BYTES) * PAGE_BYTES, stop // PAGE_BYTES * PAGE_BYTES) for start, stop in between]
    return sorted(pages, key=lambda gap: gap[0] - gap[1])

"""The kernels of the exact search: depth-first branching that fills the valleys of a skyline from below.

It looks only for a layout with the least sum of size times offset, in which every buffer rests on another or on the
floor. A node picks a section at the bottom of a valley and a buffer that could lie there, and either places the
buffer or bars it from that level. A valley in which nothing can lie is lifted to its lower wall.

The pruning by sections and by holes is from MiniMalloc (Moffitt, ASPLOS 2023). Branching on the most constrained
section, weighted by its past failures, is dom/wdeg (Boussemart et al., ECAI 2004). Each failure is blamed on a range
of sections, and backtracking skips the choices made elsewhere (Prosser's conflict-directed backjumping), so
independent parts are never searched as a product. A node takes O(buffers + sections).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowtide.compiled import kernel, subkernel
from lowtide.solve.pack.problem import Ints

NEVER = 1 << 62
"""The height of a wall that no buffer crosses, and the `earliest` of a placed buffer."""
PAUSED, FOUND, EXHAUSTED, OUT_OF_ROOM = range(4)
FEWEST_CHOICES, LOWEST, LEAST_SLACK = range(3)
"""Rules for the section to branch on."""
MARK, BUFFER, LOW, HIGH, REASON_LOW, REASON_HIGH = range(6)
"""Columns of `stack`: the trail's length before a move, the buffer placed (-1 if the move was forced), the sections
that it changed, and the sections that it was deduced from."""


class Buffers(NamedTuple):
    """Sorted by `first`."""

    first: Ints
    end: Ints
    size: Ints
    alignment: Ints
    fixed: NDArray[np.bool_]
    kin: Ints
    """Equal for buffers that can swap places in a stack: free, unaligned, and with the same life."""
    begins: Ints
    """For each section and one more, the number of buffers that begin before it."""


class PartialPacking(NamedTuple):
    """All that a move changes. The other fields are views of `cells`, so that one trail can undo them."""

    cells: Ints
    level: Ints
    """For each section: nothing more goes below this."""
    left: Ints
    """For each section: the sizes still to place."""
    top: Ints
    """For each section: the buffer just under `level`, or -1."""
    crossing: Ints
    """For each section and one more: the unplaced buffers that it shares with the one before."""
    ground: Ints
    """For each buffer: the offset at which it would rest on what is placed."""
    earliest: Ints
    """For each buffer: its lowest possible offset. Above `ground`, it waits for something else to rest on.
    One more entry is always `NEVER`."""
    starts: Ints
    """Where each view begins in `cells`."""


LEVEL, LEFT, TOP, CROSSING, GROUND, EARLIEST = range(6)


class Guide(NamedTuple):
    """What steers the search. None of it affects which layouts can be found."""

    priority: NDArray[np.float64]
    failures: NDArray[np.float64]
    """For each section, from one."""
    witness: Ints
    """For each section, the buffer that last showed it could still be filled."""
    choices: Ints
    """Scratch, one longer than the sections."""
    rule: int
    snugness: float
    """Added to a buffer's priority for each valley wall that it touches, and again if it ends level with the wall."""


@kernel
def explore(
    buffers: Buffers,
    state: PartialPacking,
    guide: Guide,
    trail: Ints,
    stack: Ints,
    offsets: Ints,
    capacity: int,
    used: int,
    depth: int,
    nodes: int,
) -> tuple[int, int, int, int]:
    """Go on for at most `nodes` nodes. Returns the verdict, the lengths of trail and stack, and the nodes taken."""
    first, end, size, earliest, crossing = buffers.first, buffers.end, buffers.size, state.earliest, state.crossing
    changed_low, changed_high = 0, len(state.level)
    for node in range(nodes):
        blame_low, blame_high = _overfull(buffers, state, guide, capacity, changed_low, changed_high)
        if blame_low < 0:
            low, high, section, rise = _valley(buffers, state, guide, capacity)
            if low < 0:
                return FOUND, used, depth, node
            if depth == len(stack) or used + 4 * (high - low) + 3 * len(size) >= len(trail):
                return OUT_OF_ROOM, used, depth, node
            blame_low, blame_high = low - (crossing[low] > 0), high + (crossing[high] > 0)
            if rise >= 0:
                buffer = -1
                if section >= 0:
                    buffer = _candidate(buffers, state, guide, low, high, section)
                    offsets[buffer] = state.level[low]
                    low, high, rise = first[buffer], end[buffer], state.level[low] + size[buffer]
                stack[depth, MARK], stack[depth, BUFFER], stack[depth, LOW], stack[depth, HIGH] = (
                    used,
                    buffer,
                    low,
                    high,
                )
                stack[depth, REASON_LOW], stack[depth, REASON_HIGH] = blame_low, blame_high
                depth += 1
                used, changed_low, changed_high, crushed = _raise(buffers, state, trail, used, buffer, low, high, rise)
                if not crushed:
                    continue
                blame_low, blame_high = low, high

        while True:  # back to the latest choice that shares the blame
            if depth == 0:
                return EXHAUSTED, used, depth, node
            depth -= 1
            buffer = stack[depth, BUFFER]
            if stack[depth, LOW] < blame_high and blame_low < stack[depth, HIGH]:
                blame_low = min(blame_low, stack[depth, REASON_LOW])
                blame_high = max(blame_high, stack[depth, REASON_HIGH])
                if buffer >= 0 and not buffers.fixed[buffer]:
                    break
        while used > stack[depth, MARK]:
            used -= 1
            state.cells[trail[used, 0]] = trail[used, 1]
        stack[depth, BUFFER], stack[depth, REASON_LOW], stack[depth, REASON_HIGH] = -1, blame_low, blame_high
        depth += 1
        changed_low, changed_high, barred = first[buffer], end[buffer], earliest[buffer]
        for other in range(buffers.begins[changed_low], buffers.begins[changed_low + 1]):
            if earliest[other] == barred and buffers.kin[other] == buffers.kin[buffer] and size[other] == size[buffer]:
                used = _set(state.cells, trail, used, state.starts[EARLIEST] + other, barred + 1)
    return PAUSED, used, depth, nodes


@subkernel
def _set(cells: Ints, trail: Ints, used: int, cell: int, value: int) -> int:
    trail[used, 0], trail[used, 1] = cell, cells[cell]
    cells[cell] = value
    return used + 1


@subkernel
def _overfull(
    buffers: Buffers, state: PartialPacking, guide: Guide, capacity: int, low: int, high: int
) -> tuple[int, int]:
    """The range to blame if a section's buffers all start too high to fit, and otherwise (-1, -1)."""
    first, end, level, earliest, witness = buffers.first, buffers.end, state.level, state.earliest, guide.witness
    for section in range(low, high):
        limit = capacity - state.left[section]
        if limit == capacity or earliest[witness[section]] <= limit:
            continue
        lowest = NEVER
        for buffer in range(buffers.begins[section + 1]):
            if end[buffer] > section and earliest[buffer] < lowest:
                lowest, witness[section] = earliest[buffer], buffer
        if lowest <= limit:
            continue
        guide.failures[section] += 1
        blame_low, blame_high = section, section + 1
        before = after = section  # the nearest sections that are high enough to hold a buffer up
        while before >= 0 and level[before] <= limit:
            before -= 1
        while after < len(level) and level[after] <= limit:
            after += 1
        for buffer in range(buffers.begins[section + 1]):
            if end[buffer] > section and earliest[buffer] < NEVER:
                nearer = blame_low <= before or (blame_high <= after and section - before < after - section)
                if first[buffer] <= before and (end[buffer] <= after or nearer):
                    blame_low = min(blame_low, before)
                elif end[buffer] > after:
                    blame_high = max(blame_high, after + 1)
                else:
                    blame_low, blame_high = min(blame_low, first[buffer]), max(blame_high, end[buffer])
        return blame_low, blame_high
    return -1, -1


@subkernel
def _valley(buffers: Buffers, state: PartialPacking, guide: Guide, capacity: int) -> tuple[int, int, int, int]:
    """The next move, as (low, high, section, rise), in the valley [low, high); low is -1 when all is placed.

    With a section, branch there. Without (-1), lift the valley to `rise`; or fail if that is -1, since the lift would
    leave a hole that a buffer could drop into.
    """
    first, end, size, kin = buffers.first, buffers.end, buffers.size, buffers.kin
    level, left, crossing, ground, earliest = state.level, state.left, state.crossing, state.ground, state.earliest
    choices, best_score = guide.choices, np.inf
    best_low = best_high = best_section = -1
    high = 0
    while high < len(level):
        low, bottom = high, level[high]
        high += 1
        while crossing[high] and level[high] == bottom:
            high += 1
        rise = min(level[low - 1] if crossing[low] else NEVER, level[high] if crossing[high] else NEVER)
        if rise < bottom or not left[low]:
            continue
        for section in range(low, high + 1):
            choices[section] = 0
        count, lowest_top = 0, NEVER
        for buffer in range(buffers.begins[low], buffers.begins[high]):
            if end[buffer] <= high and earliest[buffer] < NEVER:
                lowest_top = min(lowest_top, ground[buffer] + size[buffer])
                under = state.top[first[buffer]]
                if earliest[buffer] > ground[buffer]:
                    continue
                if ground[buffer] > bottom:
                    rise = min(rise, ground[buffer])
                elif under < 0 or kin[under] != kin[buffer] or size[under] >= size[buffer]:  # kin stack largest first
                    count += 1
                    choices[first[buffer]] += 1
                    choices[end[buffer]] -= 1
        if not count:
            return low, high, -1, rise if rise < lowest_top else -1
        count = 0
        for section in range(low, high):
            count += choices[section]
            if count:
                slack = capacity - bottom - left[section]
                score = (count + (slack > 0)) / guide.failures[section]
                if guide.rule == LOWEST:
                    score = bottom + score / (score + 1)
                elif guide.rule == LEAST_SLACK:
                    score *= 1 + 50.0 * slack / capacity
                if score < best_score:
                    best_score, best_low, best_high, best_section = score, low, high, section
    return best_low, best_high, best_section, 0


@subkernel
def _candidate(buffers: Buffers, state: PartialPacking, guide: Guide, low: int, high: int, section: int) -> int:
    """The most promising of the buffers that `_valley` counted for this section."""
    first, end, size, kin, level = buffers.first, buffers.end, buffers.size, buffers.kin, state.level
    best, best_priority, bottom = -1, -np.inf, level[low]
    for buffer in range(buffers.begins[low], buffers.begins[section + 1]):
        if section < end[buffer] <= high and state.earliest[buffer] == bottom and state.ground[buffer] == bottom:
            under = state.top[first[buffer]]
            if under < 0 or kin[under] != kin[buffer] or size[under] >= size[buffer]:
                touches = 0
                if first[buffer] == low:
                    touches += 1 + (state.crossing[low] > 0 and level[low - 1] == bottom + size[buffer])
                if end[buffer] == high:
                    touches += 1 + (state.crossing[high] > 0 and level[high] == bottom + size[buffer])
                priority = guide.priority[buffer] + guide.snugness * touches
                if priority > best_priority:
                    best, best_priority = buffer, priority
    return best


@subkernel
def _raise(
    buffers: Buffers, state: PartialPacking, trail: Ints, used: int, buffer: int, low: int, high: int, rise: int
) -> tuple[int, int, int, bool]:
    """Fill sections [low, high) up to `rise`, with a buffer or with nothing (-1).

    Returns the trail's length, the range of sections to check again, and whether a fixed buffer was in the way.
    """
    cells, starts, end, earliest = state.cells, state.starts, buffers.end, state.earliest
    for section in range(low, high):
        used = _set(cells, trail, used, starts[LEVEL] + section, rise)
        used = _set(cells, trail, used, starts[TOP] + section, buffer)
        if buffer >= 0:
            used = _set(cells, trail, used, starts[LEFT] + section, state.left[section] - buffers.size[buffer])
            if section > low:
                used = _set(cells, trail, used, starts[CROSSING] + section, state.crossing[section] - 1)
    if buffer >= 0:
        used = _set(cells, trail, used, starts[EARLIEST] + buffer, earliest[-1])
    changed_low, changed_high, crushed = low, high, False
    for other in range(buffers.begins[high]):
        if end[other] > low and earliest[other] < NEVER and state.ground[other] < rise:
            crushed |= buffers.fixed[other]
            offset = rise if buffers.alignment[other] == 1 else rise + -rise % buffers.alignment[other]
            if buffer >= 0:
                used = _set(cells, trail, used, starts[GROUND] + other, offset)
            if earliest[other] < offset:
                used = _set(cells, trail, used, starts[EARLIEST] + other, offset)
                changed_low, changed_high = min(changed_low, buffers.first[other]), max(changed_high, end[other])
    return used, changed_low, changed_high, crushed

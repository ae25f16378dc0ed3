"""First fit: each buffer in turn takes the lowest offset that is free for its whole life.

A segment tree over sections keeps two sets of occupied addresses at each node: of the buffers that cover the whole
node, and of those that touch it. A set is a sorted list of runs, and runs that meet are merged, so a stack of any
number of buffers is one run. A buffer consults and updates O(log n) sets; the time is O(n log n) times the number of
holes that a buffer passes over, not the number of pairs that are alive together.
"""

import numpy as np

from lowtide.compiled import kernel, subkernel
from lowtide.solve.pack.problem import FREE, Ints, Problem

START, COUNT, ROOM = range(3)
"""Columns of `sets`: where a set's runs begin in `runs`, how many there are, and how many fit there."""
LOW, HIGH = range(2)
COVERING, TOUCHING = range(2)


def first_fit(problem: Problem, order: Ints) -> Ints:
    """Offsets for the buffers taken in this order, the fixed ones first.

    In the order of a valid layout's offsets, no buffer ends up higher than it was.
    """
    order = order[np.argsort(problem.fixed[order] == FREE, kind="stable")]
    offsets = problem.lowest.copy()
    leaves = 1 << len(problem.floor).bit_length()
    sets = np.zeros((4 * leaves, 3), np.int64)
    runs = np.empty((16 * len(problem) + 1024, 2), np.int64)
    scratch = np.empty((3, 512), np.int64)
    done = used = 0
    while True:
        done, used = _place(
            order, problem.first, problem.end, problem.size, problem.alignment, offsets, sets, runs, scratch, done, used
        )
        if done == len(order):
            return offsets
        runs = np.concatenate([runs, np.empty_like(runs)])


@kernel
def _place(
    order: Ints,
    first: Ints,
    end: Ints,
    size: Ints,
    alignment: Ints,
    offsets: Ints,
    sets: Ints,
    runs: Ints,
    scratch: Ints,
    done: int,
    used: int,
) -> tuple[int, int]:
    """Place `order[done:]` until `runs` may be too small. Returns how many are placed, and the rows of `runs` used."""
    leaves = len(sets) // 4
    reads, writes, cursors = scratch[0], scratch[1], scratch[2]
    for turn in range(done, len(order)):
        buffer = order[turn]
        read_count = write_count = needed = 0
        left, right, width = first[buffer], end[buffer], 1
        while width <= leaves:  # at each level, only the two outermost nodes on each side matter
            low_node, high_node = left // width, (right - 1) // width
            node = low_node
            while node <= high_node:
                parent = node // 2 * 2 * width
                if parent < left or parent + 2 * width > right:
                    at = 2 * (leaves // width + node)
                    inside = left <= node * width and (node + 1) * width <= right
                    reads[read_count] = at + (TOUCHING if inside else COVERING)
                    read_count += sets[reads[read_count], COUNT] > 0
                    writes[write_count], writes[write_count + 1] = at + TOUCHING, at + COVERING
                    write_count += 2 if inside and width > 1 else 1
                node = max(node + 1, high_node - 1) if node > low_node else node + 1
            width *= 2
        for at in range(write_count):
            needed += 2 * sets[writes[at], ROOM] + 2
        if used + needed > len(runs):
            return turn, used

        offset, agreed, at = offsets[buffer], 0, 0
        for index in range(read_count):
            cursors[index] = sets[reads[index], START]
        while agreed < read_count:  # go round the sets until all of them leave the offset alone
            cursor, stop = cursors[at], sets[reads[at], START] + sets[reads[at], COUNT]
            while cursor < stop and runs[cursor, LOW] < offset + size[buffer]:
                if runs[cursor, HIGH] > offset:
                    offset, agreed = runs[cursor, HIGH], 0
                    if alignment[buffer] > 1:
                        offset += -offset % alignment[buffer]
                cursor += 1
            cursors[at] = cursor
            agreed += 1
            at = at + 1 if at + 1 < read_count else 0
        offsets[buffer] = offset
        for at in range(write_count):
            used = _occupy(sets, runs, used, writes[at], offset, offset + size[buffer])
    return len(order), used


@subkernel
def _occupy(sets: Ints, runs: Ints, used: int, which: int, low: int, high: int) -> int:
    """Add [low, high) to a set, which moves to the end of `runs` when it is full. Returns the rows used."""
    start, count = sets[which, START], sets[which, COUNT]
    if count == sets[which, ROOM]:
        for at in range(count):
            runs[used + at, LOW], runs[used + at, HIGH] = runs[start + at, LOW], runs[start + at, HIGH]
        start = sets[which, START] = used
        sets[which, ROOM] = 2 * count + 2
        used += 2 * count + 2
    stop = start + count
    met, past = start, stop
    while met < past:
        middle = (met + past) >> 1
        if runs[middle, HIGH] < low:
            met = middle + 1
        else:
            past = middle
    while past < stop and runs[past, LOW] <= high:  # runs[met:past] merge with the new one
        low, high = min(low, runs[past, LOW]), max(high, runs[past, HIGH])
        past += 1
    shift = met + 1 - past
    if shift > 0:
        for at in range(stop, past, -1):
            runs[at, LOW], runs[at, HIGH] = runs[at - 1, LOW], runs[at - 1, HIGH]
    elif shift < 0:
        for at in range(past, stop):
            runs[at + shift, LOW], runs[at + shift, HIGH] = runs[at, LOW], runs[at, HIGH]
    runs[met, LOW], runs[met, HIGH] = low, high
    sets[which, COUNT] = count + shift
    return used

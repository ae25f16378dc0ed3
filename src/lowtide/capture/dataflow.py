"""What depends on what along one path, and which work may run before the path is certain.

The Python may leave a path at any node, and the right plan then starts from the beginning. That is sound while every
tensor from outside still has the content that the path's nodes read. A write to one is *harmless* if nothing has read
the content that it destroys: the new plan only has to skip it. Any other such write *commits*, and waits for the end.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lowtide.capture.trail import (
    END,
    FLAGS,
    HAS_EFFECTS,
    HEADER,
    MAKE_COUNT,
    ROLES,
    STATISTICS,
    WRITTEN,
    Numbers,
    Trail,
)
from lowtide.compiled import kernel

COMMITS, DESTROYS, VERSIONED_STATISTICS, WRITES_OUTSIDE = 1, 2, 4, 8
"""Of a node. It destroys content that was read; or is a batch norm whose running statistics count as written, since
something else has used them."""
Flags = NDArray[np.bool_]


class Dataflow:
    """Of the nodes so far, which are named by position. Each question is one compiled pass over them."""

    def __init__(self, trail: Trail, storage_count: int) -> None:
        self._codes, self._rows = trail.codes, trail.rows
        self.facts = np.zeros(len(trail.rows), np.int32)
        self.makers, self.written_at = np.zeros((2, storage_count), np.int32)
        """By the storage's number: the node that makes it, and the latest that writes to it in place; or zero."""
        _follow(trail.codes, trail.rows, self.facts, self.makers, self.written_at)

    def is_made(self, number: int) -> bool:
        return 0 <= number < len(self.makers) and bool(self.makers[number])

    def written(self) -> set[int]:
        return set(np.flatnonzero(self.written_at).tolist())

    def having(self, fact: int) -> Numbers:
        return np.flatnonzero(self.facts & fact).astype(np.int32)

    def needed_for(self, numbers: Iterable[int], known: Flags | None = None) -> Numbers:
        """The nodes behind these storages' present content, in order.

        The present content of `known` storages needs no node. Those that the nodes would make or write all the same
        are struck from it.
        """
        known = np.zeros(len(self.makers), np.bool_) if known is None else known
        wanted, chosen = np.zeros(len(known), np.bool_), np.zeros(len(self._rows), np.bool_)
        wanted[[number for number in numbers if 0 <= number < len(known)]] = True
        while not _trace(self._codes, self._rows, np.maximum(self.makers, self.written_at), known, wanted, chosen):
            chosen[:] = False
        return np.flatnonzero(chosen).astype(np.int32)

    def with_what_they_need(self, positions: Numbers) -> Flags:
        """By position."""
        none, chosen = np.zeros(len(self.makers), np.bool_), np.zeros(len(self._rows), np.bool_)
        chosen[positions] = True
        _trace(self._codes, self._rows, self.makers, none, none, chosen)
        return chosen

    def can_run_early(self, positions: Numbers) -> bool:
        """Whether these nodes, which need no others, can all run before the first that commits."""
        first = np.append(self.facts & COMMITS, COMMITS).argmax()
        return not (self.facts[positions[positions >= first]] & (COMMITS | DESTROYS)).any()


@kernel
def _follow(codes: Numbers, rows: Numbers, facts: Numbers, makers: Numbers, written_at: Numbers) -> None:
    is_read = np.zeros(len(makers), np.bool_)  # its present content; for one from outside, any content
    has_other_use = np.zeros(len(makers), np.bool_)  # than as running statistics
    writers, updaters = np.zeros(len(makers), np.int32), np.zeros(len(makers), np.int32)
    for at in range(1, len(rows)):
        start, stop = rows[at - 1, END] + HEADER, rows[at, END]
        writing = WRITTEN
        for code in codes[start:stop]:
            if code & STATISTICS and (makers[code // ROLES] or has_other_use[code // ROLES]):
                writing, facts[at] = WRITTEN | STATISTICS, VERSIONED_STATISTICS
        is_mixed = rows[at, MAKE_COUNT] > 0  # to skip its write would lose something else
        for code in codes[start:stop]:
            number = code // ROLES
            if code & writing:
                writers[number] = at
                facts[at] |= DESTROYS * is_read[number] + WRITES_OUTSIDE * (makers[number] == 0)
                is_mixed = is_mixed or is_read[number] or makers[number] > 0
            elif code & STATISTICS:
                updaters[number] = at
        if rows[at, FLAGS] & HAS_EFFECTS or (facts[at] & WRITES_OUTSIDE and is_mixed):
            facts[at] |= COMMITS
        for code in codes[start:stop]:
            number = code // ROLES
            is_read[number] = writers[number] != at or (is_read[number] and not makers[number])
            has_other_use[number] |= updaters[number] != at
            if code & (WRITTEN | STATISTICS):
                written_at[number] = at
        makers[codes[start - 1] : codes[start - 1] + rows[at, MAKE_COUNT]] = at


@kernel
def _trace(codes: Numbers, rows: Numbers, versions: Numbers, known: Flags, wanted: Flags, chosen: Flags) -> bool:
    """Backward from the end. False if it has struck something from `known`, and must begin again."""
    needed, is_sound = wanted & ~known, True
    for at in range(len(rows) - 1, 0, -1):
        start, stop = rows[at - 1, END] + HEADER, rows[at, END]
        made = range(codes[start - 1], codes[start - 1] + rows[at, MAKE_COUNT])
        for number in made:
            chosen[at] |= needed[number]
        for code in codes[start:stop]:
            chosen[at] |= code & (WRITTEN | STATISTICS) != 0 and needed[code // ROLES]
        if not chosen[at]:
            continue
        for number in made:
            is_sound, known[number] = is_sound and not known[number], False
        for code in codes[start:stop]:
            number = code // ROLES
            if known[number] and versions[number] >= at:
                is_sound, known[number] = False, False
            needed[number] |= not known[number]
    return is_sound

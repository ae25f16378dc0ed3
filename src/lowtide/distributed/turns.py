"""One order of collectives for ranks whose plans gather different weights at different times.

Reductions happen once, and in the same order everywhere. Between two of them, the ranks' gathers are merged into one
list that has each rank's own as a subsequence. A rank takes part in those that it does not need, a piece at a time.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from enum import IntEnum
from functools import reduce
from itertools import accumulate, starmap
from typing import Any, NamedTuple, TypeVar

import torch

from lowtide.distributed import links
from lowtide.distributed.agreement import Agreement

T = TypeVar("T")
REDUCTION = ""
"""In a list of the names of gathered weights, it stands for any other collective."""
PIECE_BYTES = 2**20
"""Of all ranks together, in a gather that not all of them need."""


class Stage(IntEnum):
    """What a rank is about to do. The lowest go first, while the others only lend their shards."""

    GATHERS = 0
    REDUCES = 1
    MEETS = 2
    """It ends its call, or comes to a collective of the step's own."""


class Source(NamedTuple):
    shard: Callable[[], torch.Tensor]
    dtype: torch.dtype
    group: Any


class Planned(NamedTuple):
    """One of a rank's own collectives."""

    name: str
    start: int
    """The place of the one after which it begins, or else its own."""


class Turn(NamedTuple):
    name: str
    start: int | None
    """As this rank has planned it. None if only other ranks need it."""
    is_for_all: bool


def merged(one: Sequence[str], other: Sequence[str]) -> list[str]:
    """A short list that has both as subsequences. They have equally many reductions."""
    found = list[str]()
    for left, right in zip(_phases(one), _phases(other), strict=True):
        for kind, a, b, c, d in SequenceMatcher(None, left, right, autojunk=False).get_opcodes():
            found += left[a:b] + ([] if kind == "equal" else right[c:d])
        found.append(REDUCTION)
    return found[:-1]


def _phases(names: Sequence[str]) -> list[list[str]]:
    found: list[list[str]] = [[]]
    for name in names:
        found.append([]) if name == REDUCTION else found[-1].append(name)
    return found


def _taken(own: Sequence[Planned], common: Sequence[str]) -> list[Planned | None]:
    """For each of the common list, the one of a rank's own that it serves."""
    waiting = deque(own)
    return [waiting.popleft() if waiting and waiting[0].name == name else None for name in common]


def common_turns(lists: Sequence[Sequence[Planned]], own: Sequence[Planned]) -> list[Turn]:
    """In the order in which they begin. A gather goes before a reduction only if every rank has planned that."""
    common = reduce(merged, [[name for name, _ in each] for each in lists if each] or [[]])
    served = [_taken(each, common) for each in lists]
    counts = [list(accumulate(name == REDUCTION for name, _ in each)) for each in lists]
    turns, count, phase = list[tuple[int, bool, Turn]](), 0, 0
    for name, mine, *theirs in zip(common, _taken(own, common), *served, strict=True):
        turn = Turn(name, mine.start if mine else None, all(theirs))
        if name == REDUCTION:
            turns.append((count, True, turn))
            count += 1
        else:
            phase = max(phase, *(own[each.start] if each else count for own, each in zip(counts, theirs, strict=True)))
            turns.append((phase, False, turn))
    return [turn for *_, turn in sorted(turns, key=lambda each: each[:2])]


def _started(rows: torch.Tensor, own: torch.Tensor, group: Any) -> links.Running:
    rows[group.rank()].copy_(own)
    return links.gather(rows, group)


class Turns:
    """For one call of a step."""

    def __init__(self, sources: Mapping[str, Source], ranks: Agreement) -> None:
        self._sources, self._ranks, self._waiting = sources, ranks, deque[Turn]()
        self._ahead, self._done = deque[tuple[str, torch.Tensor, links.Running]](), 0

    def agree(self, stage: Stage, own: Sequence[Planned] = (), reductions: str = "") -> None:
        """Returns once this rank may run these. `reductions` is equal on ranks whose reductions are."""
        assert not self._ahead
        while True:
            notes = self._ranks.notes_of({"stage": stage, "turns": list(own), "collectives": reductions})
            first = min(note["stage"] for note in notes)
            if first > Stage.GATHERS and len({(note["stage"], note["collectives"]) for note in notes}) > 1:
                raise self._ranks.disagreement()
            lists = [list(starmap(Planned, note["turns"])) if note["stage"] == first else [] for note in notes]
            self._waiting, self._done = deque(common_turns(lists, own if stage == first else ())), 0
            if stage == first:
                return
            self.lend()

    def lend(self) -> None:
        """Take part in the other ranks' gathers, up to this rank's own next collective."""
        while self._waiting and self._waiting[0].start is None:
            self._in_pieces(self._sources[self._waiting.popleft().name], None)

    def reduce(self, start: Callable[[], T]) -> T:
        self.lend()
        while (turn := self._waiting.popleft()).name != REDUCTION:
            self._begin(turn.name)
            self.lend()
        running = start()
        self._go_on()
        return running

    def fill(self, name: str, whole: torch.Tensor) -> None:
        source = self._sources[name]
        if self._ahead:
            begun, rows, running = self._ahead.popleft()
            running.wait()
            whole.copy_(rows)
            del rows
        else:
            self.lend()
            begun, _, is_for_all = self._waiting.popleft()
            _started(whole, source.shard(), source.group).wait() if is_for_all else self._in_pieces(source, whole)
        assert begun == name
        self._go_on()

    def _go_on(self) -> None:
        """After one of this rank's own. A gather that not all ranks need holds up those behind it."""
        while self._waiting and (turn := self._waiting[0]).is_for_all and turn.name != REDUCTION:
            if turn.start is None or turn.start > self._done:
                break
            self._begin(self._waiting.popleft().name)
        self._done += 1

    def _begin(self, name: str) -> None:
        """No shard changes before its last gather, so this reads what it would read later."""
        source = self._sources[name]
        shard = source.shard()
        rows = shard.new_empty((source.group.size(), len(shard)), dtype=source.dtype)
        self._ahead.append((name, rows, _started(rows, shard, source.group)))

    def _in_pieces(self, source: Source, whole: torch.Tensor | None) -> None:
        shard, ranks = source.shard(), source.group.size()
        count = max(1, PIECE_BYTES // (ranks * source.dtype.itemsize))
        for start in range(0, len(shard), count):
            own = shard[start : start + count]
            piece = own.new_empty((ranks, len(own)), dtype=source.dtype)
            _started(piece, own, source.group).wait()
            if whole is not None:
                whole[:, start : start + count] = piece

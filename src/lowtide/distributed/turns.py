"""One order of collectives for ranks whose plans gather different weights at different times.

Reductions happen once, and in the same order everywhere. Between two of them, the ranks' gathers are merged into one
list that has each rank's own as a subsequence. A rank takes part in those that it does not need, a piece at a time.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from enum import IntEnum
from functools import reduce
from typing import Any, NamedTuple

import torch

from lowtide.distributed import links
from lowtide.distributed.agreement import Agreement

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


class _Turn(NamedTuple):
    name: str
    is_own: bool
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


def taken(own: Sequence[str], common: Sequence[str]) -> list[bool]:
    """For each of the common list, whether it serves the next of one's own."""
    waiting = deque(own)
    return [bool(waiting) and waiting[0] == name and waiting.popleft() is not None for name in common]


def _started(rows: torch.Tensor, own: torch.Tensor, group: Any) -> links.Running:
    rows[group.rank()].copy_(own)
    return links.gather(rows, group)


class Turns:
    """For one call of a step."""

    def __init__(self, sources: Mapping[str, Source], ranks: Agreement, room_bytes: int) -> None:
        """Gathers that all ranks need begin ahead of their use, as far as `room_bytes` hold them."""
        self._sources, self._ranks, self._waiting = sources, ranks, deque[_Turn]()
        self._room_bytes, self._ahead = room_bytes, deque[tuple[str, torch.Tensor, links.Running]]()

    def agree(self, stage: Stage, own: Sequence[str] = (), reductions: str = "") -> None:
        """Returns once this rank may run these. `reductions` is equal on ranks whose reductions are."""
        assert not self._ahead
        while True:
            notes = self._ranks.notes_of({"stage": stage, "names": list(own), "collectives": reductions})
            first = min(note["stage"] for note in notes)
            if first > Stage.GATHERS and len({(note["stage"], note["collectives"]) for note in notes}) > 1:
                raise self._ranks.disagreement()
            lists: list[list[str]] = [note["names"] if note["stage"] == first else [] for note in notes]
            common = reduce(merged, [each for each in lists if each], lists[0] if first > Stage.GATHERS else [])
            for_all = map(all, zip(*(taken(each, common) for each in lists), strict=True))
            self._waiting = deque(map(_Turn, common, taken(own if stage == first else (), common), for_all))
            if stage == first:
                return
            self.lend()

    def lend(self) -> None:
        """Take part in the other ranks' gathers, up to this rank's own next collective."""
        while not self._ahead and self._waiting and not self._waiting[0].is_own:
            self._in_pieces(self._sources[self._waiting.popleft().name], None)

    def before_reduction(self) -> None:
        self.lend()
        turn = self._waiting.popleft()
        assert turn.name == REDUCTION and not self._ahead

    def fill(self, name: str, whole: torch.Tensor) -> None:
        self.lend()
        source = self._sources[name]
        if self._ahead:
            begun, rows, running = self._ahead.popleft()
            running.wait()
            whole.copy_(rows)
            del rows
        else:
            begun, _, is_for_all = self._waiting.popleft()
            _started(whole, source.shard(), source.group).wait() if is_for_all else self._in_pieces(source, whole)
        assert begun == name
        self.begin_ahead()

    def begin_ahead(self) -> None:
        """No shard changes before its last gather, so these read what they would read later."""
        free_bytes = self._room_bytes - sum(rows.nbytes for _, rows, _ in self._ahead)
        while self._waiting and (turn := self._waiting[0]).is_for_all and turn.name != REDUCTION:
            source = self._sources[turn.name]
            shard, ranks = source.shard(), source.group.size()
            if (free_bytes := free_bytes - ranks * len(shard) * source.dtype.itemsize) < 0:
                return
            rows = shard.new_empty((ranks, len(shard)), dtype=source.dtype)
            self._ahead.append((self._waiting.popleft().name, rows, _started(rows, shard, source.group)))

    def _in_pieces(self, source: Source, whole: torch.Tensor | None) -> None:
        shard, ranks = source.shard(), source.group.size()
        count = max(1, PIECE_BYTES // (ranks * source.dtype.itemsize))
        for start in range(0, len(shard), count):
            own = shard[start : start + count]
            piece = own.new_empty((ranks, len(own)), dtype=source.dtype)
            _started(piece, own, source.group).wait()
            if whole is not None:
                whole[:, start : start + count] = piece

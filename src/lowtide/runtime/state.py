"""Moves weights and optimizer state out of memory and back within a step. The user's tensor objects never change.

Invariant: a storage is emptied only while the store holds its current bytes, so `bring_home` can always restore it.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from lowtide import private
from lowtide.capture.builder import Links, StateSlot
from lowtide.capture.interrupts import interrupts_deferred
from lowtide.capture.optimizers import state_of
from lowtide.capture.segment import Segment
from lowtide.capture.tracker import is_movable
from lowtide.device.arena import SYSTEM, Arena, Script
from lowtide.device.interface import Device, SpillStore
from lowtide.ir.tensors import bytes_of


class StateMover:
    """Storages are those of the plan's graph."""

    def __init__(self, segment: Segment, links: Links, store: SpillStore, arena: Arena | None) -> None:
        self._segment, self._links, self._store, self._arena = segment, links, store, arena
        self._stored: dict[int, torch.Tensor] = {}
        self._away: set[int] = set()
        self._in_arena: set[int] = set()

    def _tensor(self, storage: int) -> torch.Tensor | None:
        home, segment = self._links.homes[storage], self._segment
        if isinstance(home, StateSlot):
            tensor = state_of(home.optimizer).get(home.parameter, {}).get(home.key)
            if tensor is None or segment.tracker.status(tensor)[4]:  # the first update has yet to make it
                return None
            if not is_movable(tensor):  # as when it comes from a file
                tensor.data = tensor.clone()
            return tensor
        return segment.tracker.whole(self._links.numbers[storage])[0]

    def spill(self, storage: int) -> None:
        if (tensor := self._tensor(storage)) is not None and is_movable(tensor):
            self._store.write(("state", storage), private.storage_of(tensor))
            self._stored[storage] = bytes_of(private.storage_of(tensor))

    def settle(self, storage: int) -> None:
        self._store.settle(("state", storage))

    def evict(self, storage: int) -> None:
        if storage in self._stored:
            self.settle(storage)
            self._away.add(storage)
            self._segment.tracker.hollow_out(self._stored[storage])

    def fetch(self, storage: int, offset: int, size_bytes: int) -> None:
        arena = self._arena if offset != SYSTEM else None
        if storage not in self._away:
            if arena:  # new state will take these bytes from the system instead
                arena.release(offset, offset + size_bytes)
            return
        tensor, script = self._stored[storage], Script([(size_bytes, offset)])
        if arena:
            self._in_arena.add(storage)
            arena.arm(script.address)
        else:
            self._in_arena.discard(storage)
        try:
            self._segment.tracker.fill(tensor, torch.empty_like(tensor))
        finally:
            if arena:
                arena.arm(None)
        self._store.read(("state", storage), private.storage_of(tensor))
        self._away.remove(storage)

    def bring_home(self) -> None:
        """Make every tensor whole, outside the arena. Ctrl-C must not strand weights on disk."""
        if not self._in_arena and not self._away:
            return
        with interrupts_deferred():
            for storage in sorted(self._in_arena - self._away):
                self._segment.tracker.fill(self._stored[storage], self._stored[storage].clone())
            self._in_arena.clear()
            if self._arena:
                self._arena.release()
            for storage in sorted(self._away):
                self.fetch(storage, SYSTEM, 0)


@contextmanager
def spilled(segment: Segment, links: Links, sizes_bytes: dict[int, int], device: Device) -> Iterator[None]:
    """Keep these storages of the state out of memory for a while."""
    with closing(device.spill_store(sum(sizes_bytes.values()))) as store:
        mover = StateMover(segment, links, store, None)
        try:
            for storage in sizes_bytes:
                mover.spill(storage)
                mover.evict(storage)
            yield
        finally:
            mover.bring_home()

"""Moves weights and optimizer state out of memory and back within a step. The user's tensor objects never change.

Invariant: a storage is emptied only while the store holds its current bytes, so `bring_back` can always restore it.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from lowtide import private
from lowtide.capture.builder import Links, StateSlot
from lowtide.capture.residence import is_at_home
from lowtide.capture.segment import Segment
from lowtide.capture.state import state_of
from lowtide.capture.tracker import can_move
from lowtide.device.arena import SYSTEM, Arena, Script
from lowtide.device.interface import Device
from lowtide.device.spill import SpillStore


class StateMover:
    """Storages are those of the plan's graph."""

    def __init__(self, segment: Segment, links: Links, store: SpillStore, arena: Arena | None) -> None:
        self._segment, self._links, self._store, self._arena = segment, links, store, arena
        self._stored: dict[int, torch.Tensor] = {}
        self._away: set[int] = set()
        self._arriving: set[int] = set()
        """They count as away until their fetch has ended well."""
        self._in_arena: set[int] = set()

    def _find(self, storage: int) -> torch.Tensor | None:
        """All bytes of the user's storage. None if it cannot be moved, as before the first update has made it."""
        home, tracker = self._links.owners[storage], self._segment.tracker
        if not isinstance(home, StateSlot):
            tensors = tracker.whole(self._links.numbers[storage])
        else:
            tensors = [state_of(home.optimizer).get(home.parameter, {}).get(home.key)]  # type: ignore[list-item]
        for tensor in tensors:
            is_there = isinstance(tensor, torch.Tensor) and not tracker.status(tensor).hollow
            if is_there and can_move(tracker, tensor) and not is_at_home(tracker, tensor):
                return tracker.tensor_on(private.storage_of(tensor))
        return None

    def _bytes(self, storage: int) -> torch.Tensor:
        """A guard may have moved them since the last use."""
        return self._segment.tracker.in_holder(self._stored[storage])

    def spill(self, storage: int) -> None:
        if (tensor := self._stored[storage] if storage in self._stored else self._find(storage)) is not None:
            self._segment.paths.visibility.moving.add(private.storage_address(tensor))
            self._store.write(("state", storage), private.storage_of(self._segment.tracker.in_holder(tensor)))
            self._stored[storage] = tensor

    def settle(self, storage: int) -> None:
        self._store.settle(("state", storage))
        self._away.difference_update(self._arriving & {storage})
        self._arriving.discard(storage)

    def evict(self, storage: int) -> None:
        if storage in self._stored:
            self.settle(storage)
            self._away.add(storage)
            self._segment.tracker.hollow_out(self._bytes(storage))

    def fetch(self, storage: int, offset: int, size_bytes: int) -> None:
        arena = self._arena if offset != SYSTEM else None
        if storage not in self._away:
            if arena:  # new state will take these bytes from the system instead
                arena.release(offset, offset + size_bytes)
            return
        tensor, script = self._bytes(storage), Script([(size_bytes, offset)])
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
        self._arriving.add(storage)

    def bring_back(self) -> None:
        """Make every tensor whole, outside the arena. No transfer may be running."""
        if not self._in_arena and not self._away:
            return
        for tensor in map(self._bytes, sorted(self._arriving)):
            self._segment.tracker.hollow_out(tensor)
        self._arriving.clear()
        for tensor in map(self._bytes, sorted(self._in_arena - self._away)):
            self._segment.tracker.fill(tensor, tensor.clone())
        self._in_arena.clear()
        if self._arena:
            self._arena.release()
        for storage in sorted(self._away):
            self.fetch(storage, SYSTEM, 0)
            self.settle(storage)


@contextmanager
def spilled(segment: Segment, links: Links, sizes_bytes: dict[int, int], device: Device) -> Iterator[None]:
    """Keep these storages of the state out of memory for a while."""
    with closing(SpillStore(device, sum(sizes_bytes.values()))) as store:
        mover = StateMover(segment, links, store, None)
        try:
            for storage in sizes_bytes:
                mover.spill(storage)
                mover.evict(storage)
            yield
        finally:
            mover.bring_back()

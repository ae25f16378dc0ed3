"""Moves weights and optimizer state out of memory and back within a step. The user's tensor objects never change.

Invariant: a storage is emptied only while the store holds its current bytes, so `bring_home` can always restore it.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import torch

from lowtide.capture import private
from lowtide.capture.builder import is_movable
from lowtide.capture.optimizers import StateSlot
from lowtide.device.arena import SYSTEM, Arena, Script
from lowtide.device.interface import Device, SpillStore


class StateMover:
    def __init__(self, homes: Mapping[int, torch.Tensor | StateSlot], store: SpillStore, arena: Arena | None) -> None:
        self._homes, self._store, self._arena = homes, store, arena
        self._stored: dict[int, torch.UntypedStorage] = {}
        self._away: set[int] = set()
        self._in_arena: set[int] = set()

    def spill(self, storage: int) -> None:
        home = self._homes[storage]
        if isinstance(home, StateSlot):
            tensor = home.optimizer.state.get(home.parameter, {}).get(home.key)
            if tensor is None:  # the first update has yet to make it
                return
            if not is_movable(tensor):  # as when it comes from a file
                tensor.data = tensor.clone()
        else:
            tensor = home
        self._store.write(("state", storage), tensor.untyped_storage())
        self._stored[storage] = tensor.untyped_storage()

    def settle(self, storage: int) -> None:
        self._store.settle(("state", storage))

    def evict(self, storage: int) -> None:
        if storage in self._stored:
            self.settle(storage)
            self._away.add(storage)
            self._stored[storage].resize_(0)

    def fetch(self, storage: int, offset: int, size_bytes: int) -> None:
        if storage not in self._away:
            if self._arena and offset != SYSTEM:  # new state will take these bytes from the system instead
                self._arena.release(offset, offset + size_bytes)
            return
        data, stored_bytes = self._stored[storage], self._store.size_bytes(("state", storage))
        if self._arena and offset != SYSTEM:
            self._in_arena.add(storage)
            self._arena.adopt(private.identity(data))
            script = Script([(size_bytes, offset)])
            try:
                self._arena.arm(script.address)
                data.resize_(stored_bytes)
            finally:
                self._arena.arm(None)
        else:
            data.resize_(stored_bytes)
            self._in_arena.discard(storage)
        self._store.read(("state", storage), data)
        self._away.remove(storage)

    def bring_home(self) -> None:
        """Make every tensor whole, outside the arena. Ctrl-C must not strand weights on disk, so it is ignored here."""
        while self._in_arena or self._away:
            with suppress(KeyboardInterrupt):
                for storage in sorted(self._in_arena - self._away):
                    self._stored[storage].resize_(self._stored[storage].nbytes())  # allocates anew, and copies
                    self._in_arena.remove(storage)
                if self._arena:
                    self._arena.release()
                for storage in sorted(self._away):
                    self.fetch(storage, SYSTEM, 0)


@contextmanager
def spilled(homes: Mapping[int, torch.Tensor | StateSlot], device: Device) -> Iterator[None]:
    """Keep this state out of memory for a while."""
    with closing(device.spill_store()) as store:
        mover = StateMover(homes, store, None)
        try:
            for storage in homes:
                mover.spill(storage)
                mover.evict(storage)
            yield
        finally:
            mover.bring_home()

"""Where a run's spilled bytes go: one home of its own, or the homes of the state."""

from collections.abc import Hashable
from contextlib import ExitStack

import torch

from lowtide.device.interface import Device, Home, Wait


class SpillStore:
    """A transfer may still be running when `write` or `read` returns.

    Until `settle` is called with its key, a storage that is being spilled may only be read, and one that is being
    fetched may not be touched. The store keeps both alive that long.
    """

    def __init__(self, device: Device, size_bytes: int = 0, kept: list[Home] | None = None) -> None:
        """For keys of this many bytes in all. A new home is slow, so it is left in `kept` for the next store."""
        self._device, self._size_bytes, self._kept = device, size_bytes, [] if kept is None else kept
        self._home: Home | None = None
        self._places: dict[Hashable, tuple[Home, int, int]] = {}
        self._running: dict[Hashable, tuple[Wait, torch.UntypedStorage]] = {}
        self._end = 0

    def bind(self, key: Hashable, home: Home) -> None:
        """This key's bytes are there, and go there."""
        self._places[key] = home, 0, home.size_bytes

    def write(self, key: Hashable, storage: torch.UntypedStorage) -> None:
        if key not in self._places or self.size_bytes(key) != storage.nbytes():
            self._places[key] = *self._room_for(storage.nbytes()), storage.nbytes()
        self._transfer(key, storage, outward=True)

    def _room_for(self, size_bytes: int) -> tuple[Home, int]:
        if self._end + size_bytes > self._size_bytes:  # such as for a view of a larger storage than the plan knows of
            return self._device.new_home(size_bytes), 0
        if self._home is None:
            self._kept[:] = [each for each in self._kept if each.size_bytes >= self._size_bytes]
            self._home = self._kept.pop() if self._kept else self._device.new_home(self._size_bytes)
        self._end += size_bytes
        return self._home, self._end - size_bytes

    def read(self, key: Hashable, storage: torch.UntypedStorage) -> None:
        self._transfer(key, storage, outward=False)

    def _transfer(self, key: Hashable, storage: torch.UntypedStorage, outward: bool) -> None:
        self.settle(key)
        home, start, _ = self._places[key]
        self._running[key] = home.transfer(start, storage, outward), storage

    def settle(self, key: Hashable) -> None:
        """Make later kernels wait for this key's transfer, if one is running. It raises here if it has failed."""
        if running := self._running.pop(key, None):
            running[0]()

    def settle_all(self) -> None:
        """Even after one has failed."""
        with ExitStack() as waits:
            for key in self._running:
                waits.callback(self.settle, key)

    def size_bytes(self, key: Hashable) -> int:
        return self._places[key][2]

    def close(self) -> None:
        """Settle every transfer, and drop every copy."""
        self.settle_all()
        self._places.clear()
        self._kept += [self._home] if self._home else []
        self._home, self._end = None, 0

"""What the arena's allocator is told before each kernel of a program, as one table."""

import ctypes

import numpy as np

from lowtide.device.arena import LAST_ROW, Arena
from lowtide.runtime.instructions import Requests


class Scripts:
    def __init__(self, arena: Arena | None) -> None:
        self.arena = arena
        self._rows: list[tuple[int, int, int]] = []
        self._starts: list[int] = []
        self._sized: list[tuple[int, int]] = []

    def add(self, requests: Requests) -> int:
        self._starts.append(len(self._rows))
        for size_bytes, offset, number, may_shrink in requests:
            if number is not None:
                self._sized.append((number, len(self._rows)))
            self._rows.append((size_bytes, offset, size_bytes * may_shrink))
        self._rows.append(LAST_ROW)
        return len(self._starts) - 1

    def finish(self) -> list[ctypes.c_void_p]:
        """The address of each script."""
        self._table = np.array(self._rows, np.int64).reshape(-1, len(LAST_ROW))
        self._numbers, self._places = np.array(sorted(self._sized), np.int64).reshape(-1, 2).T
        addresses = [ctypes.c_void_p(self._table.ctypes.data + at * self._table.strides[0]) for at in self._starts]
        self._rows, self._starts, self._sized = [], [], []
        return addresses

    def resize(self, sizes_bytes: np.ndarray) -> None:
        """For the storages that a call has so far."""
        known = np.searchsorted(self._numbers, len(sizes_bytes))
        self._table[self._places[:known], 0] = sizes_bytes[self._numbers[:known]]

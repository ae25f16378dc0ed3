"""Spilled bytes, in a file that has no name: it is gone once it is closed, however the process ends."""

import ctypes
import os
import tempfile
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch


def spill_folder() -> str:
    """`LOWTIDE_SPILL_DIR`, or else the usual temporary folder, unless that is itself in memory."""
    if chosen := os.environ.get("LOWTIDE_SPILL_DIR"):
        return chosen
    with suppress(OSError):
        if f" {tempfile.gettempdir()} tmpfs " in Path("/proc/mounts").read_text() and os.access("/var/tmp", os.W_OK):
            return "/var/tmp"
    return tempfile.gettempdir()


class FileStore:
    """The CPU's spill store. A transfer has ended when its call returns."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._end = 0

    def write(self, key: Hashable, storage: torch.UntypedStorage) -> None:
        data = _bytes_of(storage)
        start, size_bytes = self._places.pop(key, (0, -1))
        if size_bytes != len(data):
            start, self._end = self._end, self._end + len(data)
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="lowtide-", dir=spill_folder())  # noqa: SIM115
            done = 0
            while done < len(data):
                done += os.pwrite(self._file.fileno(), data[done:], start + done)
        except OSError as error:
            way_out = "Free some space there, or name another folder in LOWTIDE_SPILL_DIR"
            raise OSError(error.errno, f"cannot spill to {spill_folder()}: {error.strerror}. {way_out}") from None
        self._places[key] = start, len(data)

    def read(self, key: Hashable, storage: torch.UntypedStorage) -> None:
        assert self._file is not None
        data, (start, _), done = _bytes_of(storage), self._places[key], 0
        while done < len(data):
            count = os.preadv(self._file.fileno(), [data[done:]], start + done)
            if not count:
                raise OSError("the spill file was cut short")
            done += count

    def settle(self, key: Hashable) -> None:
        pass

    def size_bytes(self, key: Hashable) -> int:
        return self._places[key][1]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._places, self._end = None, {}, 0


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    # Through ctypes, since a NumPy view would make the storage unresizable for good.
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")

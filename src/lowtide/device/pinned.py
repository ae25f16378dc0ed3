"""Host memory that a GPU can reach, of the very size that is asked for.

PyTorch's own pinned allocator rounds each block up to a power of two, and keeps it for the life of the process.
"""

import mmap
import weakref
from collections.abc import Hashable
from contextlib import suppress

import torch

from lowtide import private
from lowtide.device.resident import ranks_on_host

_PORTABLE_AND_MAPPED = 0x01 | 0x02
"""`cudaHostRegisterPortable | cudaHostRegisterMapped`."""
_HOST_SHARE = 0.25


def pinnable_bytes(host_bytes: int) -> float:
    """This process's part of what may be pinned for a while, on a host with this much memory."""
    return _HOST_SHARE * host_bytes / ranks_on_host()


class PinnedBuffer:
    """Its pages go back to the system with `close`, or with its last reference."""

    def __init__(self, size_bytes: int, place: torch.device) -> None:
        self._place = place
        self.host = torch.frombuffer(mmap.mmap(-1, max(1, size_bytes), flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        with torch.cuda.device(place):
            status = torch.cuda.cudart().cudaHostRegister(self.host.data_ptr(), len(self.host), _PORTABLE_AND_MAPPED)
        if int(status):
            with suppress(RuntimeError):  # CUDA would report this error once more, at the next launch
                torch.ones(1, device=place)
            raise MemoryError(
                f"the system refused to pin {size_bytes:,} bytes of host memory (CUDA error {int(status)})"
            )
        self.close = weakref.finalize(self, _unpin, self.host, place)
        self.close.atexit = False

    def on_device(self) -> torch.UntypedStorage:
        """The same bytes for kernels to use, across the bus. It must not outlive this buffer."""
        return private.storage_at(self.host.data_ptr(), self._place, len(self.host))


def _unpin(host: torch.Tensor, place: torch.device) -> None:
    torch.cuda.synchronize(place)
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


class PinnedStore:
    """Spilled bytes in one pinned buffer. One stream does all transfers, so a fetch comes after its spill."""

    def __init__(self, stream: torch.cuda.Stream, size_bytes: int, kept: list[PinnedBuffer]) -> None:
        """Pinning is slow, so the buffer is taken from `kept` if that has one which is large enough."""
        self._stream, self._size_bytes, self._kept = stream, size_bytes, kept
        self._buffer: PinnedBuffer | None = None
        self._copies: dict[Hashable, torch.Tensor] = {}
        self._running: dict[Hashable, tuple[torch.cuda.Event, torch.UntypedStorage]] = {}
        self._end = 0

    def write(self, key: Hashable, storage: torch.UntypedStorage) -> None:
        copy = self._copies.pop(key, None)
        if copy is None or len(copy) != storage.nbytes():
            copy = self._room_for(storage.nbytes())
        self._transfer(key, storage, copy, _as_bytes(storage))
        self._copies[key] = copy

    def _room_for(self, size_bytes: int) -> torch.Tensor:
        if self._buffer is None:
            self._kept[:] = [each for each in self._kept if len(each.host) >= self._size_bytes]
            self._buffer = self._kept.pop() if self._kept else PinnedBuffer(self._size_bytes, self._stream.device)
        start, self._end = self._end, self._end + size_bytes
        if self._end > len(self._buffer.host):  # a tensor is a view of a larger storage than the plan knows of
            return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self._buffer.host[start : self._end]

    def read(self, key: Hashable, storage: torch.UntypedStorage) -> None:
        self._transfer(key, storage, _as_bytes(storage), self._copies[key])

    def _transfer(self, key: Hashable, storage: torch.UntypedStorage, to: torch.Tensor, source: torch.Tensor) -> None:
        self.settle(key)
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        try:
            with torch.cuda.stream(self._stream):
                to.copy_(source, non_blocking=True)
        finally:  # after Ctrl-C too, the storage must not be freed under the copy
            self._running[key] = self._stream.record_event(), storage

    def settle(self, key: Hashable) -> None:
        if key in self._running:
            torch.cuda.current_stream(self._stream.device).wait_event(self._running[key][0])
            del self._running[key]

    def size_bytes(self, key: Hashable) -> int:
        return len(self._copies[key])

    def close(self) -> None:
        for key in list(self._running):
            self.settle(key)
        self._copies.clear()
        self._kept += [self._buffer] if self._buffer else []
        self._buffer, self._end = None, 0


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

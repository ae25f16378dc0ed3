"""Host memory that a GPU can reach, of the very size that is asked for.

PyTorch's own pinned allocator rounds each block up to a power of two, and keeps it for the life of the process.
"""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch

from lowtide import private
from lowtide.device.interface import Home, Wait
from lowtide.device.resident import ranks_on_host
from lowtide.ir.tensors import bytes_of

_PORTABLE_AND_MAPPED = 0x01 | 0x02
"""`cudaHostRegisterPortable | cudaHostRegisterMapped`."""
_HOST_SHARE = 0.25
_streams: dict[tuple[torch.device, bool], torch.cuda.Stream] = {}


def pinnable_bytes(host_bytes: int) -> float:
    """This process's part of what may be pinned for a while, on a host with this much memory."""
    return _HOST_SHARE * host_bytes / ranks_on_host()


class PinnedHome(Home):
    """Its pages go back to the system with `close`, or with its last reference."""

    def __init__(self, size_bytes: int, place: torch.device) -> None:
        self._place = place
        self.host = torch.frombuffer(mmap.mmap(-1, max(1, size_bytes), flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        self.address, self.size_bytes = self.host.data_ptr(), size_bytes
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

    def lend(self, on_return: Callable[[], None]) -> torch.Tensor:
        """Registered memory has one address on the host and on the device."""
        loan = _Loan(self.address, self.size_bytes)
        weakref.finalize(loan, on_return).atexit = False
        with torch.cuda.device(self._place):
            return torch.as_tensor(loan, device=self._place)

    def transfer(self, start: int, storage: torch.UntypedStorage, outward: bool) -> Wait:
        own, theirs = self.host[start : start + storage.nbytes()], bytes_of(storage)
        stream, current = _copy_stream(self._place, outward), torch.cuda.current_stream(self._place)
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            (own if outward else theirs).copy_(theirs if outward else own, non_blocking=True)
        event = stream.record_event()
        return lambda: torch.cuda.current_stream(self._place).wait_event(event)


def _unpin(host: torch.Tensor, place: torch.device) -> None:
    torch.cuda.synchronize(place)
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def _copy_stream(place: torch.device, outward: bool) -> torch.cuda.Stream:
    return _streams.get((place, outward)) or _streams.setdefault((place, outward), torch.cuda.Stream(place))


class _Loan:
    """PyTorch keeps it for as long as a storage has its bytes."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }

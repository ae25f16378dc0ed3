"""Host memory that a GPU can reach, of the very size that is asked for.

PyTorch's own pinned allocator rounds each block up to a power of two, and keeps it for the life of the process.
"""

import mmap
import weakref

import torch

from lowtide import private

_PORTABLE_AND_MAPPED = 0x01 | 0x02
"""`cudaHostRegisterPortable | cudaHostRegisterMapped`."""


class PinnedBuffer:
    """Its pages go back to the system with `close`, or with its last reference."""

    def __init__(self, size_bytes: int, place: torch.device) -> None:
        self._place = place
        self.host = torch.frombuffer(mmap.mmap(-1, max(1, size_bytes), flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        with torch.cuda.device(place):
            status = torch.cuda.cudart().cudaHostRegister(self.host.data_ptr(), len(self.host), _PORTABLE_AND_MAPPED)
        if int(status):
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

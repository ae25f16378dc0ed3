"""One NVIDIA GPU, on PyTorch's caching allocator.

All kernels, allocations and frees are on the caller's stream. Only transfers run on another, and it waits for the
caller's before each, since the allocator hands out a block while its last kernel may still be queued.
"""

import gc
import os
import re
from collections.abc import Callable, Hashable
from functools import cached_property

import torch

from lowtide.device.interface import Device, Meter, SpillStore

_BLAS_WORKSPACE_BYTES, _BLAS_LT_WORKSPACE_BYTES = 32 * 2**20, 2**20
"""The largest defaults, for a PyTorch that cannot be asked."""


class Cuda(Device):
    asynchronous = True

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.place)

    def arena(self) -> None:
        return None

    def spill_store(self) -> SpillStore:
        return PinnedStore(self._copy_stream)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)

    def time_s(self, run: Callable[[], object]) -> float:
        stream = torch.cuda.current_stream(self.place)
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.synchronize()
        start.record(stream)
        run()
        stop.record(stream)
        stop.synchronize()
        return start.elapsed_time(stop) / 1000

    def peak_meter(self) -> Meter:
        return _AllocatedMeter(self.place)

    def trim(self) -> None:
        torch.cuda.empty_cache()

    def generators(self) -> list[torch.Generator]:
        torch.cuda.init()  # there are none before
        return [torch.default_generator, torch.cuda.default_generators[self.place.index]]

    def hardware(self) -> str:
        libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        return f"{torch.cuda.get_device_name(self.place)}, {libraries}, torch {torch.__version__}"

    def memory_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.place).total_memory

    def library_bytes(self) -> int:
        """cuBLAS and cuBLASLt keep a workspace for each thread and stream, and a plan uses one of each."""
        switches = torch.backends.cuda
        if hasattr(switches, "cublas_workspace_size"):
            with torch.cuda.device(self.place):
                return switches.cublas_workspace_size() + switches.cublaslt_workspace_size()
        chunks = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        chosen_bytes = sum(int(kibibytes) * 1024 * int(count) for kibibytes, count in chunks)
        return (chosen_bytes if chunks else _BLAS_WORKSPACE_BYTES) + _BLAS_LT_WORKSPACE_BYTES


class _AllocatedMeter:
    """Bytes that the allocator has handed out, which are what a plan promises."""

    def __init__(self, place: torch.device) -> None:
        gc.collect()
        self._place, self._start_bytes = place, torch.cuda.memory_allocated(place)
        self.forget_peak()

    def forget_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._place)

    @property
    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._place) - self._start_bytes


class PinnedStore:
    """Spilled bytes in pinned host memory. One stream does all transfers, so a fetch comes after its spill."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._copies: dict[Hashable, torch.Tensor] = {}
        self._running: dict[Hashable, tuple[torch.cuda.Event, torch.UntypedStorage]] = {}

    def write(self, key: Hashable, storage: torch.UntypedStorage) -> None:
        self._copies.pop(key, None)  # PyTorch reuses a pinned block only once its transfers have ended
        copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=True)
        self._transfer(key, storage, copy, _as_bytes(storage))
        self._copies[key] = copy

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


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

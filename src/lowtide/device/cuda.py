"""One NVIDIA GPU.

All kernels, allocations and frees are on the caller's stream. Only transfers run on others, and they wait for the
caller's before each, since the allocator hands out a block while its last kernel may still be queued.
"""

import gc
import os
import re
from collections.abc import Callable

import torch

from lowtide import private
from lowtide.device.arena import Arena
from lowtide.device.cuda_arena import block_arena, chosen_allocator
from lowtide.device.interface import Device, Home, Meter
from lowtide.device.pinned import PinnedHome
from lowtide.device.resident import host_bytes, ranks_on_host

_BLAS_WORKSPACE_BYTES, _BLAS_LT_WORKSPACE_BYTES = 32 * 2**20, 2**20
"""The largest defaults, for a PyTorch that cannot be asked."""
_PAGES_BYTES = 2 * (20 + 2) * 2**20
"""The allocator maps 20 MiB at a time, and 2 MiB for small tensors. The state and the plan each end in both kinds."""
_MARGIN_BYTES, _MARGIN_SHARE = 512 * 2**20, 0.02
"""For kernels that load on first use, NCCL's buffers, and batches that wait."""
_HOST_SHARE = 0.9
"""Of the host's available memory, for homes. Pinned pages cannot be swapped."""
_SPIN_CYCLES = 2_000_000
"""About a millisecond, in which the host queues the work that is to be timed."""


class Cuda(Device):
    asynchronous = True
    _arena: Arena | None = None

    def arena(self) -> Arena | None:
        return self._arena

    def prepare_allocator(self, static: bool) -> Arena | None:
        """A static step needs the arena, since a CUDA graph needs the same addresses at every call."""
        if (choice := chosen_allocator()) != "arena" and not (static and choice == "expandable"):
            return None
        self._arena = self._arena or block_arena(self.place)
        return self._arena

    def new_home(self, size_bytes: int) -> Home:
        return PinnedHome(size_bytes, self.place)

    def room_for_homes(self) -> tuple[int, str, str]:
        free_bytes = int(_HOST_SHARE * host_bytes()[1]) // ranks_on_host()
        return free_bytes, "of host memory", "Give the job more, train adapters, or use an optimizer with less state"

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)

    def time_s(self, run: Callable[[], object]) -> float:
        stream = torch.cuda.current_stream(self.place)
        first, start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        with torch.cuda.device(self.place):
            private.spin(_SPIN_CYCLES)
        first.record(stream)
        start.record(stream)
        run()
        stop.record(stream)
        stop.synchronize()
        whole_ms, event_ms = start.elapsed_time(stop), first.elapsed_time(start)
        return max(whole_ms - event_ms, whole_ms / 4) / 1000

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

    def room_bytes(self, held_bytes: int) -> int:
        self.trim()
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.place)
        cap_bytes = torch.cuda.get_per_process_memory_fraction(self.place) * total_bytes
        free_bytes -= min(free_bytes // 2, _MARGIN_BYTES + int(_MARGIN_SHARE * total_bytes))
        below_cap_bytes = (1 - _MARGIN_SHARE) * cap_bytes - torch.cuda.memory_reserved(self.place)
        return held_bytes + int(min(free_bytes, below_cap_bytes))

    def usage_bytes(self) -> tuple[int, int]:
        return torch.cuda.memory_reserved(self.place), torch.cuda.max_memory_reserved(self.place)

    def overhead_bytes(self) -> int:
        return self._library_bytes() + _PAGES_BYTES

    def _library_bytes(self) -> int:
        """cuBLAS and cuBLASLt keep a workspace for each thread and stream, and a plan uses one of each."""
        switches = torch.backends.cuda
        if hasattr(switches, "cublas_workspace_size"):
            with torch.cuda.device(self.place):
                return switches.cublas_workspace_size() + switches.cublaslt_workspace_size()
        chunks = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        chosen_bytes = sum(int(kibibytes) * 1024 * int(count) for kibibytes, count in chunks)
        return (chosen_bytes if chunks else _BLAS_WORKSPACE_BYTES) + _BLAS_LT_WORKSPACE_BYTES


class _AllocatedMeter:
    """Bytes that the allocator has handed out. The arena counts as a whole."""

    def __init__(self, place: torch.device) -> None:
        gc.collect()
        self._place, self._start_bytes = place, torch.cuda.memory_allocated(place)
        self.forget_peak()

    def forget_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._place)

    @property
    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._place) - self._start_bytes

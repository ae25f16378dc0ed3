"""How PyTorch's own allocator fares over one step: the figures of MODeL's CUDA columns."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lowtide.device.cpu import Cpu
from lowtide.device.find import require_device
from lowtide.measure.allocations import profiled
from lowtide.private import AllocationEvent

_REPLAYS = 3


@dataclass(frozen=True)
class AllocatorFigures:
    """All measured. They cover the whole process, so it should hold nothing but the step's own tensors."""

    peak_reserved_bytes: int
    allocated_at_peak_bytes: int
    """The most that was allocated while the reserve was at its peak."""
    fragmentation: float
    """(reserved - allocated) / reserved, at that moment."""
    allocation_count: int
    allocation_s: float
    """The mean time of one allocation and its free."""


def allocator_figures(step: Callable[[], object], device: str = "cuda", warm_up: int = 1) -> AllocatorFigures:
    """Calls `step` `warm_up` times, empties the allocator's cache, and follows one more call.

    The CPU's allocator reserves nothing, and only counts what this call allocates outside the arena.
    """
    found = require_device(device)
    for _ in range(warm_up):
        step()
    gc.collect()
    found.trim()
    events = profiled(step, found)[1]
    found.synchronize()
    reserved_bytes, allocated_bytes = max(
        ((max(event.reserved_bytes, event.allocated_bytes), event.allocated_bytes) for event in events), default=(0, 0)
    )
    count = sum(event.size_bytes > 0 for event in events)
    # The allocator works on the host. The same loop over empty storages takes Python's own share off.
    clock = Cpu(torch.device("cpu")).time_s
    whole_s, idle_s = (
        min(clock(lambda scale=scale: _replay(events, found.place, scale)) for _ in range(_REPLAYS))  # type: ignore[misc]
        for scale in (1, 0)
    )
    fragmentation = 1 - allocated_bytes / reserved_bytes if reserved_bytes else 0.0
    return AllocatorFigures(
        reserved_bytes, allocated_bytes, fragmentation, count, max(0, whole_s - idle_s) / max(1, count)
    )


def _replay(events: Sequence[AllocationEvent], place: torch.device, scale: int) -> None:
    alive = {}
    for event in events:
        if event.size_bytes:
            alive[event.address] = torch.UntypedStorage(scale * event.size_bytes, device=place)
        else:
            alive.pop(event.address, None)

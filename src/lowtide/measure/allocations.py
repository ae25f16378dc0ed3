"""What a kernel allocates, and where each allocation fits: in a result's bytes, or in the workspace."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import torch

from lowtide import private
from lowtide.core.costs import Request
from lowtide.core.graph import ALIGNMENTS_BYTES
from lowtide.device.find import require_device
from lowtide.device.interface import Device

T = TypeVar("T")
FOREVER = 2**62


@dataclass
class Allocation:
    size_bytes: int
    born: int
    address: int
    freed: int = FOREVER


def profiled(run: Callable[[], T], device: Device) -> tuple[T, list[private.AllocationEvent]]:
    """Run it under PyTorch's profiler, which sees the allocations of autograd's threads too."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        result = run()
    return result, private.allocation_events(profiler, device.place)


def traced(run: Callable[[], T], device: Device | None = None) -> tuple[T, list[Allocation]]:
    """Run it, and list its allocations in order. Without an arena, the profiler gives the same events."""
    device, events = device or require_device("cpu"), list[Any]()
    if (native := device.arena()) is not None:
        with native.tracing() as events:
            result = run()
    else:
        result, events = profiled(run, device)
    allocations, alive = [], {}
    for moment, (address, size_bytes, *_) in enumerate(events):
        if size_bytes:
            alive[address] = Allocation(size_bytes, moment, address)
            allocations.append(alive[address])
        elif address in alive:
            alive.pop(address).freed = moment
    return result, allocations


def with_workspace_bytes(run: Callable[[], T], device: Device) -> tuple[T, int]:
    """Run it, and give the most that it held beside what it leaves."""
    if device.arena() is None and private.is_profiling():  # the user's profiler is the only one that can run
        return run(), 0
    result, found = traced(run, device)
    changes = sorted(
        [(each.born, each.size_bytes) for each in found] + [(each.freed, -each.size_bytes) for each in found]
    )
    peak_bytes = max(accumulate(change for _, change in changes), default=0)
    return result, peak_bytes - sum(each.size_bytes for each in found if each.freed == FOREVER)


def aligned(size_bytes: int, device: str) -> int:
    """A library may choose its kernel by an address's alignment, so each block has what PyTorch would give it."""
    unit_bytes = ALIGNMENTS_BYTES[device.partition(":")[0]]
    return -(-size_bytes // unit_bytes) * unit_bytes


def arrange(
    allocations: Sequence[Allocation], results: Mapping[int, int], borrow: bool, device: str = "cpu"
) -> tuple[tuple[Request, ...], int]:
    """The requests, and the size of the workspace.

    `results` gives the position in `makes` for each result's address. With `borrow`, a temporary that is gone before
    a result is allocated may use that result's bytes. First fit, largest first: O(n²) for a kernel's few allocations.
    """
    places: dict[int, Request] = {}
    rooms: dict[int | None, int] = {}
    for at, block in enumerate(allocations):
        if block.freed == FOREVER:
            slot = results.get(block.address)
            places[at] = Request(block.size_bytes, slot, None if slot is None else 0)
            if borrow and slot is not None:
                rooms[slot] = block.size_bytes
    rooms[None] = FOREVER
    for at in sorted(set(range(len(allocations))) - places.keys(), key=lambda at: -allocations[at].size_bytes):
        block = allocations[at]
        rivals = [
            r
            for other, r in places.items()
            if allocations[other].born < block.freed and block.born < allocations[other].freed
        ]
        for room, room_bytes in rooms.items():
            offset = 0
            for start, size in sorted(
                (r.offset_bytes, r.size_bytes) for r in rivals if r.result == room and r.offset_bytes is not None
            ):
                if start >= offset + block.size_bytes:
                    break
                offset = max(offset, aligned(start + size, device))
            if offset + block.size_bytes <= room_bytes:
                places[at] = Request(block.size_bytes, room, offset)
                break
    requests = tuple(places[at] for at in range(len(allocations)))
    ends = [r.offset_bytes + r.size_bytes for r in requests if r.result is None and r.offset_bytes is not None]
    return requests, aligned(max(ends, default=0), device)

"""This process's memory as the kernel sees it. Linux only."""

import gc
import math
import os
import resource
from pathlib import Path

import psutil
from torch import distributed

from lowtide.device.arena import trim_heap

_PROCESS = Path("/proc/self")
_MOST_RANKS_A_HOST = 8


def is_supported() -> bool:
    return (_PROCESS / "clear_refs").exists()


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int((_PROCESS / "status").read_text().split(f"{field}:")[1].split()[0])


def host_bytes() -> tuple[int, int]:
    """All the memory that the machine or the container has, and what of that is available."""
    import proclimits

    machine, container = psutil.virtual_memory(), proclimits.get_memory_budget()
    if container is None:
        return machine.total, machine.available
    return min(machine.total, container.limit), min(machine.available, container.available)


def below_ulimits_bytes() -> float:
    """How much more `ulimit -d` and `-v` allow. An arena's addresses stay taken while others are used in their place,
    so it gets half of those."""
    limits = (resource.RLIMIT_DATA, "VmData", 1), (resource.RLIMIT_AS, "VmSize", 2)
    found = ((resource.getrlimit(kind)[0], field, parts) for kind, field, parts in limits)
    rooms = ((most - resident_bytes(field)) / parts for most, field, parts in found if most != resource.RLIM_INFINITY)
    return min(rooms, default=math.inf)


def ranks_on_host() -> int:
    """Launchers other than torchrun may not say."""
    ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE") or min(ranks, _MOST_RANKS_A_HOST)))


class PeakMeter:
    """How far the resident size has risen since the meter was made, at its highest.

    Library code that is paged in on first use is left out. For exact figures, start the process with
    `MALLOC_MMAP_THRESHOLD_=65536`, so that freed tensors go straight back to the system.
    """

    def __init__(self) -> None:
        gc.collect()
        trim_heap()
        self.forget_peak()
        self._start_bytes, self._code_bytes = resident_bytes(), resident_bytes("RssFile")

    def forget_peak(self) -> None:
        """Keep the baseline, and watch for the peak from now on."""
        (_PROCESS / "clear_refs").write_text("5")

    @property
    def peak_bytes(self) -> int:
        return resident_bytes("VmHWM") - self._start_bytes - max(0, resident_bytes("RssFile") - self._code_bytes)

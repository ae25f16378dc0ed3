"""The CPU: an arena behind PyTorch's allocator, spills to a file, and memory as the operating system sees it."""

import os
import platform
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from lowtide import private
from lowtide.device import arena, files
from lowtide.device.interface import Device, Home, Meter
from lowtide.device.resident import PeakMeter, below_ulimits_bytes, host_bytes, ranks_on_host, resident_bytes

_LEAST_WAIT_S = 2e-4
_MARGIN_BYTES, _MARGIN_SHARE = 192 * 2**20, 0.1
"""For Python's objects, the libraries' buffers, loaders and checkpoints."""


class Cpu(Device):
    asynchronous = False

    def arena(self) -> arena.Arena | None:
        return arena.arena()

    def new_home(self, size_bytes: int) -> Home:
        return files.FileHome(size_bytes)

    def room_for_homes(self) -> tuple[int, str, str]:
        with files.naming_the_folder():
            free_bytes = shutil.disk_usage(files.spill_folder()).free // ranks_on_host()
        return free_bytes, f"of disk in {files.spill_folder()}", files.WAY_OUT

    def shares_cores_with_transfers(self) -> bool:
        return torch.get_num_threads() * ranks_on_host() >= len(os.sched_getaffinity(0))

    def synchronize(self) -> None:
        """A kernel has ended when its call returns."""

    def time_s(self, run: Callable[[], object]) -> float:
        """On one thread, a wait for a core is left out."""
        start_s, start_cpu_s = time.perf_counter(), time.thread_time()
        run()
        cpu_s, wall_s = time.thread_time() - start_cpu_s, time.perf_counter() - start_s
        return cpu_s if torch.get_num_threads() == 1 and 0 < cpu_s < wall_s - _LEAST_WAIT_S else wall_s

    def peak_meter(self) -> Meter:
        return PeakMeter()

    def trim(self) -> None:
        private.free_blas_buffers()
        arena.trim_heap()

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator]

    def hardware(self) -> str:
        name = platform.processor() or platform.machine()
        with suppress(OSError, IndexError):
            name = Path("/proc/cpuinfo").read_text().split("model name")[1].split(":")[1].splitlines()[0].strip()
        kernels = torch.backends.cpu.get_cpu_capability()
        return f"{name} ({kernels}), {torch.get_num_threads()} of {os.cpu_count()} threads, torch {torch.__version__}"

    def memory_bytes(self) -> int:
        return host_bytes()[0]

    def room_bytes(self, held_bytes: int) -> int:
        """Weights that are mapped from a file count as available already."""
        self.trim()
        own_bytes = min(held_bytes, resident_bytes("RssAnon"))
        free_bytes = min(host_bytes()[1] / ranks_on_host() + own_bytes - held_bytes, below_ulimits_bytes())
        return held_bytes + int(free_bytes - min(abs(free_bytes) / 2, _MARGIN_BYTES + _MARGIN_SHARE * free_bytes))

    def usage_bytes(self) -> tuple[int, int]:
        return resident_bytes(), resident_bytes("VmHWM")

    def overhead_bytes(self) -> int:
        return 0

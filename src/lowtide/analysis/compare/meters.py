"""Peaks and snapshots, taken from outside a method so that the figure means the same for each.

On the CPU a peak is the model and its inputs plus the rise in the process's resident size. On CUDA it is what
PyTorch's allocator has handed out, since every method runs on that allocator.
"""

import ctypes
import gc
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lowtide.analysis.compare import private
from lowtide.analysis.compare.equality import final_state, tensors_in
from lowtide.device import resident
from lowtide.device.interface import Device
from lowtide.formats import files
from lowtide.formats.sheets import csv_text
from lowtide.measure.allocations import FOREVER, traced
from lowtide.zoo.build import Workload

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_EXACT_BYTES, _USUAL_BYTES = 2**16, 2**25


class CpuMeter:
    """Until `stop`, freed blocks go straight back to the system. That slows eager: time it afterwards."""

    reserved_peak_bytes: int | None = None

    def __init__(self, device: Device) -> None:
        self.device = device
        self._resident: resident.PeakMeter | None = None
        self._held_bytes = 0
        _keep_freed_blocks_below(_EXACT_BYTES)

    def start(self, work: Workload) -> None:
        self._held_bytes = _held_bytes(work)
        self._resident = resident.PeakMeter() if resident.is_supported() else None

    def forget_peak(self) -> None:
        gc.collect()
        self.device.trim()
        if self._resident:
            self._resident.forget_peak()

    @property
    def peak_bytes(self) -> int | None:
        return self._held_bytes + max(0, self._resident.peak_bytes) if self._resident else None

    def stop(self) -> None:
        _keep_freed_blocks_below(_USUAL_BYTES)  # the most that glibc's own threshold rises to

    def snapshot(self, step: Callable[[], Any], work: Workload, stem: str) -> str:
        """Each allocation of one step, in the format of `lowtide pack`. Time counts allocations and frees."""
        held_bytes, (_, allocations) = _held_bytes(work), traced(step)
        end = 2 + max((block.born if block.freed == FOREVER else block.freed for block in allocations), default=0)
        rows = [(at, b.born, min(b.freed, end), b.size_bytes) for at, b in enumerate(allocations)]
        text = csv_text(("id", "lower", "upper", "size"), [("state", 0, end, held_bytes), *rows])
        files.write_text(Path(f"{stem}.csv"), text)
        return f"{stem}.csv"


class CudaMeter:
    def __init__(self, device: Device) -> None:
        self.device = device

    def start(self, _: Workload) -> None:
        self.forget_peak()

    def forget_peak(self) -> None:
        gc.collect()
        self.device.synchronize()
        self.device.trim()
        torch.cuda.reset_peak_memory_stats(self.device.place)

    @property
    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.device.place)

    @property
    def reserved_peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self.device.place)

    def stop(self) -> None:
        pass

    def snapshot(self, step: Callable[[], Any], _: Workload, stem: str) -> str:
        """PyTorch's own, for its viewer."""
        partial = Path(f"{stem}.partial")
        private.cuda_snapshot(step, partial)
        return str(partial.replace(f"{stem}.pickle"))


Meter = CpuMeter | CudaMeter


def meter_for(device: Device) -> Meter:
    return CudaMeter(device) if device.place.type == "cuda" else CpuMeter(device)


def _keep_freed_blocks_below(size_bytes: int) -> None:
    with suppress(AttributeError):  # not glibc
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, size_bytes)
        library.mallopt(_M_TRIM_THRESHOLD, 2 * size_bytes)


def _held_bytes(work: Workload) -> int:
    """The storages of the state and the inputs, each once."""
    attributes = [list(vars(module).values()) for module in work.state[0].modules()]  # type: ignore[union-attr]
    tensors = [*final_state(work).values(), *tensors_in([work.args, work.kwargs]).values()]
    tensors += [item for items in attributes for item in items if torch.is_tensor(item)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

"""Notices other work on the CPU's cores, and times kernels in a way that survives it.

PyTorch's threads wait for each other at the end of every kernel. If one has to wait for a core, a kernel takes up to a
hundred times too long. One thread's own CPU time does not depend on the load.
"""

import time
from collections.abc import Callable

import torch

from lowtide import private
from lowtide.device.interface import Device

_PROBE_ELEMENTS, _PROBE_S, _PROBES = 2**17, 0.012, 2
_SERIAL_S = 5e-5
"""A kernel this quick gains nothing from threads."""


def is_busy(device: Device) -> bool:
    """Whether a small kernel, run again and again, is slower on all of PyTorch's threads than on one."""
    if device.asynchronous or torch.get_num_threads() == 1:
        return False
    data = torch.ones(_PROBE_ELEMENTS, dtype=torch.float32, device="cpu")
    with private.on_one_thread():
        alone_s = min(device.time_s(data.sin_) for _ in range(5))

    def is_slow() -> bool:
        started_s, count = time.perf_counter(), 0
        while (elapsed_s := time.perf_counter() - started_s) < _PROBE_S:
            data.sin_()
            count += 1
        return elapsed_s / max(1, count) > 1.2 * alone_s

    return all(is_slow() for _ in range(_PROBES))


def time_under_load_s(device: Device, run: Callable[[], object]) -> float:
    """An estimate: its time on one thread, shared out among all of them."""
    threads = torch.get_num_threads()
    with private.on_one_thread():
        alone_s = device.time_s(run)
    return min(alone_s, _SERIAL_S + alone_s / threads)

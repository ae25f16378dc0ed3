"""How fast bytes move to the spill store and back, and how fast released arena pages return."""

import ctypes
import statistics
import time
from collections.abc import Callable
from contextlib import closing

import torch

from lowtide.core.costs import Transfers
from lowtide.device.arena import arena
from lowtide.device.spill import SpillStore

SAMPLE_BYTES = 8 * 2**20


def measure_transfers(repeats: int = 5) -> Transfers:
    large, small = (torch.zeros(size, dtype=torch.uint8).untyped_storage() for size in (SAMPLE_BYTES, 64))

    def median_s(action: Callable[[int], object]) -> float:
        times_s = []
        for turn in range(1 + repeats):
            start_s = time.perf_counter()
            action(turn)
            times_s.append(time.perf_counter() - start_s)
        return statistics.median(times_s[1:])

    with closing(SpillStore()) as store:
        spill_s = median_s(lambda turn: store.write(turn, large))
        fetch_s = median_s(lambda turn: store.read(turn, large))
        latency_s = median_s(lambda turn: store.write(-1 - turn, small))
    refault_bytes_per_s = Transfers().refault_bytes_per_s
    if native := arena():
        address = native.reserve(SAMPLE_BYTES)

        def refault(_: int) -> None:
            ctypes.memset(address, 0, SAMPLE_BYTES)
            native.release()

        refault_bytes_per_s = SAMPLE_BYTES / median_s(refault)
    return Transfers(SAMPLE_BYTES / spill_s, SAMPLE_BYTES / fetch_s, latency_s, False, refault_bytes_per_s, True)

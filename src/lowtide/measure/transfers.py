"""How fast bytes move to the spill store and back, and how fast released arena pages return."""

import ctypes
import statistics
from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

from lowtide import private
from lowtide.core.costs import Transfers
from lowtide.device.arena import Script
from lowtide.device.interface import Device

SAMPLE_BYTES = 8 * 2**20


def measure_transfers(device: Device, repeats: int = 5) -> Transfers:
    large, small = (
        torch.zeros(size, dtype=torch.uint8, device=device.place).untyped_storage() for size in (SAMPLE_BYTES, 64)
    )

    def median_s(action: Callable[[int], object]) -> float:
        return statistics.median([device.time_s(partial(action, turn)) for turn in range(1 + repeats)][1:])

    def transfer(move: Callable[..., None], storage: torch.UntypedStorage, turn: int) -> None:
        move((storage.nbytes(), turn), storage)
        store.settle((storage.nbytes(), turn))

    with closing(device.spill_store((1 + repeats) * (large.nbytes() + small.nbytes()))) as store:
        spill_s = median_s(partial(transfer, store.write, large))
        fetch_s = median_s(partial(transfer, store.read, large))
        latency_s = median_s(partial(transfer, store.write, small))
    refault_bytes_per_s = Transfers().refault_bytes_per_s
    if (native := device.arena()) and native.has_pages:
        native.reserve(SAMPLE_BYTES)
        script = Script([(SAMPLE_BYTES, 0)])

        def refault(_: int) -> None:
            native.arm(script.address)
            pages = torch.UntypedStorage(SAMPLE_BYTES, device=device.place)
            native.arm(None)
            ctypes.memset(private.data_address(pages), 0, SAMPLE_BYTES)
            del pages
            native.release()

        refault_bytes_per_s = SAMPLE_BYTES / median_s(refault)
    return Transfers(
        SAMPLE_BYTES / spill_s, SAMPLE_BYTES / fetch_s, latency_s, device.asynchronous, refault_bytes_per_s, True
    )

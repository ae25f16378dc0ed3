"""How fast bytes move to the spill store and back, and how fast released arena pages return."""

import ctypes
import statistics
from collections.abc import Callable
from functools import partial

import torch

from lowtide import private
from lowtide.core.costs import Transfers
from lowtide.device.arena import Script
from lowtide.device.interface import Device

SAMPLE_BYTES = 8 * 2**20
_PLACES = 6


def measure_transfers(device: Device, repeats: int = 5) -> Transfers:
    large, small = (
        torch.zeros(size, dtype=torch.uint8, device=device.place).untyped_storage() for size in (SAMPLE_BYTES, 64)
    )

    def median_s(action: Callable[[int], object]) -> float:
        return statistics.median([device.time_s(partial(action, turn)) for turn in range(1 + repeats)][1:])

    def transfer(storage: torch.UntypedStorage, outward: bool, turn: int) -> None:
        home.transfer(turn % _PLACES * SAMPLE_BYTES, storage, outward)()

    home = device.new_home(_PLACES * SAMPLE_BYTES)
    for turn in range(_PLACES):  # a plan's homes are written again and again
        transfer(large, True, turn)
    spill_s, fetch_s = (median_s(partial(transfer, large, outward)) for outward in (True, False))
    latency_s = median_s(partial(transfer, small, True))
    device.synchronize()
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
    rates = SAMPLE_BYTES / spill_s, SAMPLE_BYTES / fetch_s
    return Transfers(*rates, latency_s, True, refault_bytes_per_s, True, device.shares_cores_with_transfers())

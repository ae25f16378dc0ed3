"""This process's memory as the kernel sees it. Linux only."""

import gc
from pathlib import Path

from lowtide.device.arena import trim_heap

_PROCESS = Path("/proc/self")


def is_supported() -> bool:
    return (_PROCESS / "clear_refs").exists()


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int((_PROCESS / "status").read_text().split(f"{field}:")[1].split()[0])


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

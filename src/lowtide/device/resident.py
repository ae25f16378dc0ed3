"""This process's memory as the kernel sees it. Linux only."""

import gc
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lowtide.device.arena import trim_heap

_PROCESS, _CONTROL_GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller: version 2 names none."""


def is_supported() -> bool:
    return (_PROCESS / "clear_refs").exists()


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int((_PROCESS / "status").read_text().split(f"{field}:")[1].split()[0])


def container_limits_bytes() -> Iterator[int]:
    """Those of this process's control group, and of each group above it."""
    with suppress(OSError):
        for _, controller, group in (line.split(":", 2) for line in (_PROCESS / "cgroup").read_text().splitlines()):
            for folder in (Path(group), *Path(group).parents) if controller in _LIMIT_FILES else ():
                with suppress(OSError, ValueError):  # a container shows only its own group, and "max" is no limit
                    yield int(
                        (_CONTROL_GROUPS / controller / folder.relative_to("/") / _LIMIT_FILES[controller]).read_text()
                    )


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

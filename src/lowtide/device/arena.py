"""An arena gives a plan's tensors their planned addresses. The CPU's is here. Its C++ is compiled on first use."""

import ctypes
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from lowtide.core.extras import compiler_command
from lowtide.device.compiler import compiled

SYSTEM = -1
"""As an offset in a script: serve this request outside the arena."""
SCALAR_BYTES = 64
"""An allocation this small, such as a wrapped number, only ever gets a request of its very size."""
LAST_ROW = -1, 0, 0
"""Ends a script. Each other row has a size, an offset, and the most bytes of another size that it may serve."""
_SOURCE = Path(__file__).with_name("cpu_arena.cpp")
EVERYTHING = 2**62


class Script:
    """The (size, offset) of each allocation that one kernel will make."""

    def __init__(self, requests: Iterable[tuple[int, int]]) -> None:
        self._rows = np.array([*((size_bytes, offset, 0) for size_bytes, offset in requests), LAST_ROW], np.int64)
        self.address = ctypes.c_void_p(self._rows.ctypes.data)


class Arena(ABC):
    has_pages: bool
    """It takes and gives back memory page by page, and keeps what it has between runs. Otherwise it is one block."""

    def __init__(self, library: ctypes.PyDLL) -> None:
        self._library = library
        library.lowtide_missed_bytes.restype = library.lowtide_trace_length.restype = ctypes.c_int64
        library.lowtide_arm.restype = None
        self.arm = library.lowtide_arm
        """Takes a `Script.address` for this thread's next allocations, or None to disarm."""

    @abstractmethod
    def reserve(self, size_bytes: int) -> int:
        """The arena's address, once it has room for this much."""

    @abstractmethod
    def release(self, start_bytes: int = 0, stop_bytes: int = EVERYTHING) -> None:
        """Give this range back, except what a tensor holds."""

    @property
    def missed_bytes(self) -> int:
        """Bytes that were asked for while armed and had no planned place, since the process began."""
        return self._library.lowtide_missed_bytes()

    @contextmanager
    def tracing(self) -> Iterator[list[tuple[int, int]]]:
        """Afterwards the list holds this thread's (address, size) for each allocation, and (address, 0) for a free."""
        events: list[tuple[int, int]] = []
        self._library.lowtide_start_trace()
        try:
            yield events
        finally:
            count = self._library.lowtide_trace_length()
            numbers = (ctypes.c_int64 * (2 * count))()
            self._library.lowtide_stop_trace(numbers, ctypes.c_int64(count))
            events += zip(numbers[::2], numbers[1::2], strict=True)


class PagedArena(Arena):
    """Pages become resident only when they are used."""

    has_pages = True

    def reserve(self, size_bytes: int) -> int:
        self._library.lowtide_reserve.restype = ctypes.c_size_t
        address = self._library.lowtide_reserve(ctypes.c_size_t(max(1, size_bytes)))
        if not address:
            raise MemoryError(f"the system refused an arena of {size_bytes:,} bytes")
        return address

    def release(self, start_bytes: int = 0, stop_bytes: int = EVERYTHING) -> None:
        self._library.lowtide_release(ctypes.c_size_t(start_bytes), ctypes.c_size_t(stop_bytes))


@cache
def arena() -> Arena | None:
    """The CPU's, of which a process has one."""
    return PagedArena(library) if (library := loaded(_SOURCE)) else None


def loaded(source: Path, *settings: int) -> ctypes.PyDLL | None:
    """An arena's library, installed. None, after a warning, where it cannot be built."""
    try:
        library = ctypes.PyDLL(str(compiled(source, "allocator", "c10")))
        library.lowtide_install.restype = ctypes.c_bool
        if not library.lowtide_install(*settings):
            raise OSError("another library has replaced PyTorch's allocator")
    except OSError as cause:
        warnings.warn(
            f"lowtide has no arena ({cause}), so it uses PyTorch's allocator and a budget covers live bytes only. "
            f"The arena needs a C++ compiler: run `{compiler_command()}`, or set CXX.",
            stacklevel=2,
        )
        return None
    return library


def trim_heap() -> None:
    """Ask the C library to return its free memory to the system, where it can be asked."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

"""What lowtide changes in the process's CUDA allocator: expandable segments and, on request, an arena.

The arena gives a running plan fixed addresses. It is one block from PyTorch's caching allocator, and goes back to that
allocator's cache after each run.
"""

import ctypes
import os
import threading
from functools import cache
from pathlib import Path

import torch

from lowtide import private
from lowtide.core.errors import unknown
from lowtide.core.graph import ALIGNMENTS_BYTES
from lowtide.device.arena import EVERYTHING, Arena, loaded

_SOURCE = Path(__file__).with_name("cuda_arena.cpp")
_CUDA = 1
"""`c10::DeviceType::CUDA`."""
_CHOICE, _CHOICES = "LOWTIDE_CUDA_ALLOCATOR", ("expandable", "arena", "pytorch")


class _OwnBlock(threading.local):
    def __init__(self) -> None:
        self.block: torch.Tensor | None = None
        self.streams: set[torch.cuda.Stream] = set()
        """Those on which this thread has run a plan."""


class BlockArena(Arena):
    has_pages = False

    def __init__(self, library: ctypes.PyDLL, place: torch.device) -> None:
        super().__init__(library)
        library.lowtide_holds_any.restype = ctypes.c_bool
        self._place, self._own, self._largest_bytes = place, _OwnBlock(), 0
        # The allocator caches by stream, so no other tensor can settle in the block between two steps.
        self._owner = torch.cuda.Stream(place)
        self._in_use: list[torch.Tensor] = []

    def reserve(self, size_bytes: int) -> int:
        own, stream = self._own, torch.cuda.current_stream(self._place)
        if stream not in own.streams:
            own.streams.add(stream)
            start_libraries(self._place)
        if own.block is None or len(own.block) < size_bytes:
            self.release()
            if size_bytes > self._largest_bytes:  # or the smaller block, and what profiling has left, would stay too
                self._largest_bytes = size_bytes
                torch.cuda.empty_cache()
            with torch.cuda.stream(self._owner):
                own.block = torch.empty(max(1, size_bytes), dtype=torch.uint8, device=self._place)
            stream.wait_stream(self._owner)
            self._library.lowtide_use(*_range(own.block), own.block.get_device())
        return own.block.data_ptr()

    def release(self, start_bytes: int = 0, stop_bytes: int = EVERYTHING) -> None:
        """All of it or nothing. A block in which a tensor still lies is kept until a later release."""
        if (start_bytes, stop_bytes) == (0, EVERYTHING) and self._own.block is not None:
            self._library.lowtide_use(ctypes.c_size_t(0), ctypes.c_size_t(0), 0)
            self._owner.wait_stream(torch.cuda.current_stream(self._place))
            blocks, self._own.block = [*self._in_use, self._own.block], None
            self._in_use = [block for block in blocks if self._library.lowtide_holds_any(*_range(block))]


def _range(block: torch.Tensor) -> tuple[ctypes.c_size_t, ctypes.c_size_t]:
    return ctypes.c_size_t(block.data_ptr()), ctypes.c_size_t(len(block))


def start_libraries(place: torch.device) -> None:
    """cuBLAS and cuBLASLt take a lasting workspace for each thread and stream, which must not land in the arena."""
    square = torch.ones(16, 16, device=place, dtype=torch.float32)
    torch.addmm(square[0], square @ square, square)


@cache
def chosen_allocator() -> str:
    """One of `_CHOICES`. Unless it is `pytorch`, or the user has set them, this turns expandable segments on."""
    if (choice := os.environ.get(_CHOICE) or _CHOICES[0]) not in _CHOICES:
        raise unknown(_CHOICE, choice, _CHOICES)
    torch.cuda.init()
    if choice == "pytorch" or torch.cuda.get_allocator_backend() != "native":
        return "pytorch"
    first = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    latest = private.allocator_settings() or first
    if "expandable_segments" not in first + latest:  # PyTorch resets what a new string leaves out
        private.set_allocator_settings(",".join(filter(None, (latest, "expandable_segments:True"))))
    return choice


@cache
def _library() -> ctypes.PyDLL | None:
    return loaded(_SOURCE, _CUDA, ALIGNMENTS_BYTES["cuda"])


def block_arena(place: torch.device) -> BlockArena | None:
    """None without a compiler."""
    return BlockArena(library, place) if (library := _library()) else None

"""Captures queued kernels as CUDA graphs, which the GPU then repeats with no work on the host."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch

from lowtide import private
from lowtide.device.cuda_arena import start_libraries

_SYNCHRONIZED = "called a synchronizing CUDA operation"
_FIRST_PRIMERS: dict[torch.device, torch.cuda.CUDAGraph] = {}
"""Each keeps its pool alive."""


class Capture:
    """A series of graphs that share their memory, and so must be replayed in order. Nothing runs meanwhile."""

    def __init__(self, place: torch.device) -> None:
        self._place, self._pool = place, torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._primer: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """The last graph must be ended inside."""
        collects = gc.isenabled()
        gc.disable()  # a finalizer may wait for the device
        try:
            with torch.cuda.stream(_stream(self._place)), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                try:
                    self._primer = _primed(self._place)
                    self.begin()
                    yield
                except BaseException:
                    self._abandon()
                    raise
        finally:
            self._primer = None
            if collects:
                gc.enable()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def end(self) -> torch.cuda.CUDAGraph:
        graph, self._graph = self._graph, None
        assert graph is not None
        graph.capture_end()
        return graph

    def _abandon(self) -> None:
        """After a capture that CUDA has refused, PyTorch's allocator and generator would think that it goes on."""
        with suppress(RuntimeError, AssertionError):
            self.end()
        with suppress(RuntimeError):
            private.end_allocating_to_pool(self._place.index, self._pool)
        self._pool = torch.cuda.graph_pool_handle()
        self.begin()
        self.end()


def _primed(place: torch.device) -> torch.cuda.CUDAGraph:
    """A graph that has given the capture stream cuBLAS's workspace, in a pool that is never released.

    To drop any graph frees that workspace, though other graphs go on using its address. In a pool of its own, nothing
    else can be given those bytes. The result must be kept until the capture has ended.
    """
    if place not in _FIRST_PRIMERS:
        _captured(None, lambda: None)  # dropped at once, and with it the workspace from outside any pool
        _FIRST_PRIMERS[place] = _captured(None, partial(start_libraries, place))
    return _captured(_FIRST_PRIMERS[place].pool(), partial(start_libraries, place))


def _captured(pool: Any, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    (graph := torch.cuda.CUDAGraph()).capture_begin(pool, capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()
    return graph


@cache
def _stream(place: torch.device) -> torch.cuda.Stream:
    """cuBLAS cannot start during a capture."""
    stream = torch.cuda.Stream(place)
    with torch.cuda.stream(stream):
        start_libraries(place)
    return stream


@contextmanager
def noting_waits() -> Iterator[list[str]]:
    """Afterwards the list has an entry for each time that the host waited for the device, which no graph can do."""
    waits, mode = list[str](), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode(max(1, mode))
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            waits += [text for each in seen if _SYNCHRONIZED in (text := str(each.message))]

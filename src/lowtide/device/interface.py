"""All that differs between devices. Nothing above this package calls `torch.cuda` to run or measure a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch

from lowtide.device.arena import Arena

_NO_MEMORY = "can't allocate memory", "Cannot allocate memory", "out of memory", "bad_alloc"


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has no class for it on the CPU."""
    is_said = isinstance(error, RuntimeError | OSError) and any(words in str(error) for words in _NO_MEMORY)
    return is_said or isinstance(error, MemoryError | torch.OutOfMemoryError)


class SpillStore(Protocol):
    """Where spilled bytes go. A transfer may still be running when `write` or `read` returns.

    Until `settle` is called with its key, a storage that is being spilled may only be read, and one that is being
    fetched may not be touched. The store keeps both alive that long.
    """

    def write(self, key: Hashable, storage: torch.UntypedStorage) -> None:
        """Store a copy. If this fails, the key has no copy at all."""

    def read(self, key: Hashable, storage: torch.UntypedStorage) -> None: ...

    def settle(self, key: Hashable) -> None:
        """Make later kernels wait for this key's transfer, if one is running."""

    def size_bytes(self, key: Hashable) -> int: ...

    def close(self) -> None:
        """Settle every transfer, and drop every copy."""


class Meter(Protocol):
    """How far the device's memory has risen since the meter was made, at its highest."""

    @property
    def peak_bytes(self) -> int: ...

    def forget_peak(self) -> None:
        """Keep the baseline, and watch for the peak from now on."""


class Device(ABC):
    asynchronous: bool
    """Kernels and transfers are queued. They overlap, and a kernel's failed assertion ends all later work."""

    def __init__(self, place: torch.device) -> None:
        self.place = place

    @abstractmethod
    def arena(self) -> Arena | None:
        """None where plans run on PyTorch's own allocator."""

    def prepare_allocator(self, static: bool) -> Arena | None:
        """Before a step is planned. It returns the arena that this step's plans may use."""
        return self.arena()

    @abstractmethod
    def spill_store(self, size_bytes: int, kept: list[Any] | None = None) -> SpillStore:
        """For keys of this many bytes in all. A store may leave its memory in `kept` for the next one."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    @abstractmethod
    def time_s(self, run: Callable[[], object]) -> float:
        """How long the device takes over the work that this queues, if it need not wait for the host."""

    @abstractmethod
    def peak_meter(self) -> Meter: ...

    @abstractmethod
    def trim(self) -> None:
        """Give the allocator's free memory back to the system."""

    @abstractmethod
    def generators(self) -> list[torch.Generator]:
        """The default generators that a step on this device draws from."""

    @abstractmethod
    def hardware(self) -> str:
        """All that decides what a kernel costs here."""

    @abstractmethod
    def memory_bytes(self) -> int: ...

    @abstractmethod
    def room_bytes(self, held_bytes: int) -> int:
        """The most that this process's tensors may take, less a margin. Those that exist take `held_bytes`."""

    @abstractmethod
    def usage_bytes(self) -> tuple[int, int]:
        """What the whole process holds now, and the most that it has held. No counter is reset."""

    @abstractmethod
    def overhead_bytes(self) -> int:
        """What the allocator holds beside any step: the libraries' lasting workspaces, and its unfilled pages."""

"""All that differs between devices. Nothing above this package calls `torch.cuda` to run or measure a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import torch

from lowtide.device.arena import Arena

_NO_MEMORY = "can't allocate memory", "Cannot allocate memory", "out of memory", "bad_alloc"


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has no class for it on the CPU."""
    is_said = isinstance(error, RuntimeError | OSError) and any(words in str(error) for words in _NO_MEMORY)
    return is_said or isinstance(error, MemoryError | torch.OutOfMemoryError)


Wait = Callable[[], object]
"""Makes later kernels wait for a transfer. Until then, its storage must stay alive."""


class Home(ABC):
    """Bytes off the device, which its kernels can still reach. They go back to the system with the last reference."""

    address: int
    size_bytes: int

    @abstractmethod
    def lend(self, on_return: Callable[[], None]) -> torch.Tensor:
        """The bytes, as a tensor on the device. `on_return` is called once its storage has let go of them."""

    @abstractmethod
    def transfer(self, start: int, storage: torch.UntypedStorage, outward: bool) -> Wait:
        """Begin to copy a storage to these bytes, or from them, after all kernels so far. Each way has one queue."""

    def drop_pages(self) -> None:  # noqa: B027
        """What kernels have touched here no longer counts as the device's memory."""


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
    def new_home(self, size_bytes: int) -> Home: ...

    @abstractmethod
    def room_for_homes(self) -> tuple[int, str, str]:
        """The bytes that are free for them; and in words, where that is and how to get more."""

    def shares_cores_with_transfers(self) -> bool:
        return False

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

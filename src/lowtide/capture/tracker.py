"""Sends a step's operators to a handler, and numbers the storages that they use.

A pending tensor is a plain tensor whose storage has a size and no data. Any access to that data raises `NO_DATA`.
The compiled tracker (tracker.cpp) answers by itself on paths that it has seen. The class here is its interface, and
stands in for it where there is no compiler: it then sends every operator to the handler.
"""

import warnings
import weakref
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowtide import private
from lowtide.core.extras import compiler_command
from lowtide.device.compiler import compiled
from lowtide.ir.calls import Layout
from lowtide.ir.tensors import bytes_of, layout_of, start_bytes_of, tensor_in

NO_DATA = (
    "lowtide: this tensor has no data. Its planned step has not computed it yet, or failed before it did. "
    "Inside a step, only PyTorch's operators and a tensor's Python methods can reach its data"
)
UNKNOWN = -1
NEVER = 2**62
TWISTER_WORDS = 624
_SOURCE = Path(__file__).with_name("tracker.cpp")

_MESSAGES = torch.library.Library("lowtide", "DEF")
_MESSAGES.define("handling(str name, str overload, bool cuda) -> int")
_MESSAGES.define("launch() -> ()")
_MESSAGES.define("issue(Tensor[] tensors, str signature) -> ()")


class Handling(IntEnum):
    """What the compiled tracker does with an operator."""

    KERNEL = 0
    """Repeat the handler's answer, if it has one."""
    NATIVE = 1
    """Run it: it needs no data."""
    COMPOSITE = 2
    """Run it, and follow the operators that it calls."""
    PYTHON = 3
    """Always ask the handler."""


def is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    return dense and (tensor.is_cpu or tensor.is_cuda) and not has_own_dispatch(tensor)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@dataclass
class _Entry:
    storage: weakref.ref[torch.UntypedStorage]
    pending: bool
    held: bool = False
    retired: bool = False
    origin_bytes: int = 0
    size_bytes: int = 0
    base: Layout | None = None


class Tracker:
    def __init__(self) -> None:
        self.clear()

    def enter(self) -> None:
        """Follow this thread. The handler is the dispatch mode on top of its stack."""

    def leave(self) -> None:
        private.pop_mode(None)

    def clear(self) -> None:
        """Forget all storages, and number the next one zero."""
        self._entries: list[_Entry] = []
        self._numbers: dict[int, int] = {}
        self._deaths: list[int] = []
        self._held: tuple[list[int], list[torch.Tensor]] = [], []
        self._trail: list[int] = []
        self._node = self._position = 0

    def find(self, tensor: torch.Tensor) -> int:
        return self._numbers.get(private.storage_address(tensor), UNKNOWN) if is_plain(tensor) else UNKNOWN

    def _find_or_add(self, tensor: torch.Tensor, pending: bool = False) -> int:
        address, number = private.storage_address(tensor), len(self._entries)
        if address not in self._numbers:
            self._numbers[address] = number
            storage = weakref.ref(private.storage_of(tensor), lambda _: self._died(address, number))
            self._entries.append(_Entry(storage, pending))
        return self._numbers[address]

    def _died(self, address: int, number: int) -> None:
        self._numbers.pop(address, None)
        self._deaths += number, self._position

    def watch(self, tensors: list[torch.Tensor]) -> list[int]:
        """Three numbers a tensor: its storage's, the bytes that it spans, and whether it can leave memory."""
        facts: list[int] = []
        for tensor in tensors:
            if not is_plain(tensor):
                facts += UNKNOWN, 0, 0
                continue
            entry, span_bytes = self._entries[number := self._find_or_add(tensor)], layout_of(tensor).span_bytes
            entry.size_bytes = max(entry.size_bytes, span_bytes)
            facts += number, span_bytes, is_movable(tensor)
        return facts

    def use(self, tensor: torch.Tensor) -> tuple[int, int, bool]:
        """Its storage's number, the byte that views count from, and whether it has the storage's first layout.

        A storage from outside is then held until `clear`.
        """
        entry, layout = self._entries[number := self._find_or_add(tensor)], layout_of(tensor)
        if not entry.pending and not entry.held:
            entry.held, entry.origin_bytes, entry.base = True, start_bytes_of(tensor), layout
            self._held[0].append(number)
            self._held[1].append(_tensor_on(private.storage_of(tensor), layout))
        entry.size_bytes = max(entry.size_bytes, layout.span_bytes)
        return number, entry.origin_bytes, layout == entry.base

    def sizes_bytes(self) -> torch.Tensor:
        """By number. For a storage from outside, the most that one tensor in it has spanned."""
        return torch.tensor([entry.size_bytes for entry in self._entries], dtype=torch.int64, device="cpu")

    def take_held(self) -> tuple[list[int], list[torch.Tensor]]:
        """The storages that were first used since the last call, and an alias of the tensor that was used in each."""
        held, self._held = self._held, ([], [])
        return held

    def make(self, shape: Any, stride: Any, offset: int, size_bytes: int, dtype: Any, device: Any) -> torch.Tensor:
        """A pending tensor in a new storage."""
        storage = torch.UntypedStorage(0, device=device)
        private.hollow_out(storage, size_bytes)
        tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, stride)
        private.forbid_access(storage, NO_DATA)
        entry = self._entries[self._find_or_add(tensor, pending=True)]
        entry.size_bytes, entry.base = size_bytes, layout_of(tensor)
        return tensor

    def status(self, tensor: torch.Tensor) -> tuple[int, bool, bool, bool, bool]:
        """Its storage's number, and whether that is pending, held, resizable and without data."""
        number, storage = self.find(tensor), private.storage_of(tensor)
        entry = None if number == UNKNOWN else self._entries[number]
        pending, held = (entry.pending, entry.held) if entry else (False, False)
        return number, pending, held, storage.resizable(), _is_hollow(storage)

    def alive(self) -> list[int]:
        """The storages that are neither dead, held nor retired."""
        entries = enumerate(self._entries)
        return [at for at, each in entries if not each.held and not each.retired and each.storage() is not None]

    def deaths(self) -> list[int]:
        """Pairs of a storage's number and the position at which it died."""
        return list(self._deaths)

    def whole(self, number: int) -> list[torch.Tensor]:
        """All bytes of a storage as one tensor; nothing if it has died."""
        if (storage := self._entries[number].storage()) is None:
            return []
        return [_tensor_on(storage, Layout((storage.nbytes(),), (1,), 0, "uint8", str(storage.device)))]

    def retire(self, tensor: torch.Tensor) -> None:
        """If this storage is met again, it is a new one from outside."""
        self._entries[self._numbers.pop(private.storage_address(tensor))].retired = True

    def cursor(self) -> tuple[int, int]:
        """The present node's id, and how many storages have numbers."""
        return self._node, len(self._entries)

    def start_at(self, root: int) -> None:
        self._node = root

    def move_to(self, node: int, sizes: int, form: int) -> None:
        """One node on. Unless `form` is `UNKNOWN`, the same operator may get the same answer without asking."""
        self._node, self._position = node, self._position + 1
        self._trail.append(sizes)

    def take_trail(self) -> list[int]:
        """The id of the sizes of each node since the last call."""
        trail, self._trail = self._trail, []
        return trail

    def wake_at(self, position: int) -> None:
        """Have the handler launch kernels once this many nodes are issued."""

    def follow_streams_of(self, gpu: int) -> None:
        """Ask the handler whenever this GPU's current stream is another."""

    def forget_sizes(self) -> None:
        """Drop what it remembers of kernels' results."""

    def forget_paths(self) -> None:
        """Drop what it remembers of nodes."""

    def lend(self, tensor: torch.Tensor) -> None:
        """Mark its storage as one that another library shares, as `numpy()` does."""
        if tensor.is_cpu:
            private.TensorBase.numpy(bytes_of(private.storage_of(tensor)))

    def fill(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """Move the bytes of `source` into the storage of `tensor`, which has none."""
        private.swap_data(private.storage_of(tensor), private.storage_of(source))

    def hollow_out(self, tensor: torch.Tensor) -> None:
        """Free its storage's data, and keep the size."""
        storage = private.storage_of(tensor)
        private.hollow_out(storage, storage.nbytes())
        private.forbid_access(storage, NO_DATA)

    def twist(self, words: torch.Tensor, rounds: int) -> None:
        """Advance a Mersenne Twister's state by whole rounds."""
        engine, state = np.random.MT19937(), np.from_dlpack(words)
        engine.state = {"bit_generator": "MT19937", "state": {"key": state.astype(np.uint32), "pos": TWISTER_WORDS}}
        engine.random_raw(rounds * TWISTER_WORDS, output=False)
        words.copy_(torch.from_numpy(engine.state["state"]["key"].astype(np.int64)))


def _is_hollow(storage: torch.UntypedStorage) -> bool:
    try:
        storage.data_ptr()
    except RuntimeError:
        return True
    return False


def _tensor_on(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    """PyTorch asks for the pointer of a storage that it makes a tensor of, so the ban is lifted meanwhile."""
    if not _is_hollow(storage):
        return tensor_in(storage, layout)
    private.hollow_out(storage, storage.nbytes())
    try:
        return tensor_in(storage, layout)
    finally:
        private.forbid_access(storage, NO_DATA)


def is_movable(tensor: torch.Tensor) -> bool:
    """Whether it has a storage to itself, which can be emptied and filled again."""
    storage = private.storage_of(tensor)
    own = _is_hollow(storage) or (storage.resizable() and (tensor.is_cuda or not storage.is_shared()))
    return own and storage.nbytes() == layout_of(tensor).span_bytes


def new_tracker() -> Tracker:
    if not _has_compiled_tracker():
        return Tracker()
    compiled_tracker = torch.classes.lowtide_native.Tracker(NO_DATA)
    methods = {name: getattr(compiled_tracker, name) for name in vars(Tracker) if not name.startswith("_")}
    tracker = Tracker()
    vars(tracker).update(methods)
    return tracker


@cache
def _has_compiled_tracker() -> bool:
    try:
        torch.classes.load_library(str(compiled(_SOURCE, "tracker", "c10", "torch_cpu")))
    except OSError as cause:
        warnings.warn(
            f"lowtide follows steps in Python ({cause}), which costs more time for each operator. "
            f"For the fast way it needs a C++ compiler: run `{compiler_command()}`, or set CXX.",
            stacklevel=2,
        )
        return False
    return True

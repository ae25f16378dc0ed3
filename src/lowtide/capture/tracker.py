"""Sends a step's operators to a handler, and numbers the storages that they use.

A pending tensor is a plain tensor whose storage has a size and no data. Any access to that data raises `NO_DATA`.
A storage from outside is *guarded* while a write to it is pending: its bytes are then in a *holder* that only plans
know, and any access raises `UNWRITTEN`.

The compiled tracker (tracker.cpp) answers by itself for kernels that it has seen. The class here is its interface, and
stands in for it where there is no compiler: it then sends every operator to the handler.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from lowtide import private
from lowtide.capture import trail
from lowtide.ir.calls import Layout
from lowtide.ir.tensors import layout_of, start_bytes_of, tensor_in

NO_DATA = (
    "lowtide: this tensor has no data. Its planned step has not computed it yet, or failed before it did. "
    "Inside a step, only that thread's operators and tensor methods can reach its data. "
    "Give it to another thread after the step, or with a pool's submit() or a queue's put()"
)
UNWRITTEN = (
    "lowtide: a planned step has put off a write to this tensor, such as an optimizer's update, so another thread or "
    "a C++ extension would see stale data. Wake that thread after the step, or hand it the work inside the step with "
    "a pool's submit(), which lowtide sees"
)
UNKNOWN = -1
NEVER = 2**62
TWISTER_WORDS = 624

_MESSAGES = torch.library.Library("lowtide", "DEF")
_MESSAGES.define("handling(str name, str overload, bool cuda) -> int")
_MESSAGES.define("launch() -> ()")
_MESSAGES.define("locate(int coefficients) -> ()")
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
    AUTOCAST_KERNEL = 4
    """As `KERNEL`, but the answer depends on autocast too."""
    LITERAL = 5
    """As `NATIVE`, for a tensor that the step has just made from Python's numbers."""
    DESCRIBED = 6
    """As `KERNEL`, but the answer depends on which operands are pending too."""
    LOOK = 7
    """Run it if its operands are single numbers that are at hand. Otherwise as `KERNEL`."""


class Guarding(IntEnum):
    """What happens to the storages from outside that a node writes."""

    NONE = 0
    GUARD = 1
    GUARD_AND_COMPARE = 2
    """The node has not changed their versions yet, so any change is another thread's."""


class Work(NamedTuple):
    """A node apart from its storages. The first five are numbers in the tables of `capture.paths`."""

    form: int
    sizes: int
    coefficients: int
    shape: int
    target: int
    make_count: int
    has_effects: int
    guarding: Guarding


class Origin(IntEnum):
    """Of a storage's memory."""

    ALLOCATOR = 0
    FOREIGN = 1
    """It lies in an object of another library's."""
    OTHER = 2
    """Such as a mapping of a file, or shared memory."""


class Status(NamedTuple):
    """Of a tensor's storage."""

    number: int
    pending: bool
    held: bool
    """It is from outside, and a node uses it."""
    visible: bool
    hollow: bool
    """It has no data: it is pending or spilled, or a failed call has left it."""
    written_at: int
    """The position of the latest node that writes to it in place, or zero."""

    @property
    def in_use(self) -> bool:
        return self.pending or self.held


def is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    on_device = tensor.is_cpu or tensor.is_cuda
    return dense and on_device and not has_own_dispatch(tensor) and private.has_storage(tensor)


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
    written_at: int = 0
    use_count: int = 0
    base: Layout | None = None
    alias: Any = None
    witness: tuple[weakref.ref[torch.Tensor], int] | None = None
    """A tensor in it, and that tensor's version when a node first used it."""
    guarded: torch.UntypedStorage | None = None

    def is_dead(self) -> bool:
        """No tensor is left in it, though a checkpoint may hold it."""
        return (storage := self.storage()) is None or not (self.pending or private.tensor_count(storage))

    def has_changed(self) -> bool:
        if self.witness is None or (tensor := self.witness[0]()) is None:
            return False
        return private.version(tensor) != self.witness[1] and private.storage_of(tensor) is self.storage()


class Tracker:
    def __init__(self) -> None:
        self.is_compiled = False
        self._entries: list[_Entry] = []
        self._places: dict[Hashable, int] = {}
        self.note_data([])
        self.forget_verdicts(False)
        self.clear()

    def enter(self, hears_of_views: bool, has_subclasses: bool) -> None:
        """Follow this thread. The handler is the dispatch mode on top of its stack."""

    def leave(self) -> None:
        private.pop_mode(None)

    def clear(self) -> None:
        """Forget all storages, and number the next one zero."""
        self.lift_guards()
        self._entries, self._watched, self._changed = [], list[int](), UNKNOWN
        self._numbers: dict[int, int] = {}
        self._deaths: list[int] = []
        self._held: tuple[list[int], list[torch.Tensor]] = [], []
        self._position = 0
        self.start_at(0, 0, 0)

    def find(self, tensor: torch.Tensor) -> int:
        return self._numbers.get(private.storage_address(tensor), UNKNOWN) if is_plain(tensor) else UNKNOWN

    def find_all(self, tensors: list[torch.Tensor]) -> list[int]:
        return list(map(self.find, tensors))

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

    def _note_deaths(self) -> None:
        dead = {number for number in self._watched if self._entries[number].is_dead()}
        self._deaths += (each for number in sorted(dead) for each in (number, self._position))
        self._watched = [number for number in self._watched if number not in dead and not self._entries[number].held]

    def forget_verdicts(self, trusts_all: bool) -> None:
        """Before a call. A storage with no verdict is visible, unless `trusts_all` or it is surely private."""
        self._verdicts, self._trusts_all = weakref.WeakKeyDictionary[torch.UntypedStorage, bool](), trusts_all

    def judge(self, tensors: list[torch.Tensor], visible: bool) -> None:
        self._verdicts.update((private.storage_of(tensor), visible) for tensor in filter(is_plain, tensors))

    def vouch(self, tensors: list[torch.Tensor], holders: int) -> list[int]:
        """Trust those that are surely private, if each has this many holders beside Python. The places of the rest."""
        return [at for at, tensor in enumerate(tensors) if is_plain(tensor)]

    def are_plain(self, tensors: list[torch.Tensor]) -> bool:
        return all(map(is_plain, tensors))

    def note_data(self, tensors: list[torch.Tensor]) -> None:
        """Keep each one's `.data`, in place of those noted before. `clear` leaves them."""
        self._noted_data = [tensor.data for tensor in tensors]

    def noted_data(self) -> list[torch.Tensor]:
        return self._noted_data

    def layouts_key(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """Equal for plain tensors that have equal layouts, share their storages alike, and learn alike."""
        firsts: dict[int, tuple[int, int]] = {}
        facts = []
        for at, tensor in enumerate(tensors):
            first, origin_bytes = firsts.setdefault(private.storage_address(tensor), (at, start_bytes_of(tensor)))
            facts.append((first, layout_of(tensor, origin_bytes), tensor.requires_grad))
        return torch.tensor(list(repr(facts).encode()), dtype=torch.uint8, device="cpu")

    def origins(self, tensors: list[torch.Tensor]) -> list[int]:
        """Python cannot see what has made a storage that cannot be resized. Only a parameter's may lie in a file."""
        found: list[int] = []
        for tensor, storage in zip(tensors, map(private.storage_of, tensors), strict=True):
            if storage.resizable() and (tensor.is_cuda or not (has_data(storage) and storage.is_shared())):
                found.append(Origin.ALLOCATOR)
            else:
                found.append(Origin.OTHER if isinstance(tensor, torch.nn.Parameter) else Origin.FOREIGN)
        return found

    def _is_visible(self, storage: torch.UntypedStorage) -> bool:
        return self._verdicts.get(storage, not self._trusts_all)

    def _guard(self, number: int, compare: bool) -> None:
        if (entry := self._entries[number]).held and not entry.retired and entry.guarded is None:
            self._changed = number if compare and entry.has_changed() else self._changed
            own = private.storage_of(entry.alias)
            holder, size_bytes = torch.UntypedStorage(0, device=own.device), own.nbytes()
            private.swap_data(holder, own)
            private.hollow_out(own, size_bytes)
            private.forbid_access(own, UNWRITTEN)
            entry.witness, entry.guarded, entry.alias.data = None, own, _tensor_on(holder, layout_of(entry.alias))

    def lift_guards(self) -> None:
        for entry in self._entries:
            if (own := entry.guarded) is not None:
                private.swap_data(own, private.storage_of(entry.alias))
                entry.guarded, entry.alias.data = None, _tensor_on(own, layout_of(entry.alias))

    def in_holder(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same tensor in the storage that has its bytes."""
        if (number := self.find(tensor)) == UNKNOWN or self._entries[number].guarded is None:
            return tensor
        return _tensor_on(private.storage_of(self._entries[number].alias), layout_of(tensor))

    def in_owner(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same tensor in the user's storage."""
        storage = private.storage_of(tensor)
        owners = (e.guarded for e in self._entries if e.guarded is not None and private.storage_of(e.alias) is storage)
        return _tensor_on(next(owners, storage), layout_of(tensor))

    def first_changed(self) -> int:
        """A storage that a node has used, and that something unfollowed has written to since; or `UNKNOWN`."""
        return next((at for at, entry in enumerate(self._entries) if entry.has_changed()), self._changed)

    def written_at(self, number: int) -> int:
        return self._entries[number].written_at

    def forget_version(self, number: int) -> None:
        self._entries[number].witness = None

    def autocast_bits(self) -> int:
        """Inside the handler: one bit if autocast was on for the CPU, and the next for CUDA. Or `UNKNOWN`."""
        return UNKNOWN

    def watch(self, tensors: list[torch.Tensor]) -> list[int]:
        """Three numbers a tensor: its storage's, the bytes that it spans, and whether it can leave memory."""
        facts: list[int] = []
        for tensor in tensors:
            if not is_plain(tensor):
                facts += UNKNOWN, 0, 0
                continue
            entry, span_bytes = self._entries[number := self._find_or_add(tensor)], layout_of(tensor).span_bytes
            entry.size_bytes = max(entry.size_bytes, span_bytes)
            storage = private.storage_of(tensor)
            own = bool(_ban(storage)) or (storage.resizable() and not self._is_visible(storage))
            facts += number, span_bytes, own and storage.nbytes() == span_bytes
            self._watched.append(number)
        return facts

    def unusual(self, tensors: list[torch.Tensor]) -> list[int]:
        """The places of those that are visible, or have no data though no node uses them."""
        statuses = enumerate(map(self.status, tensors))
        return [at for at, each in statuses if each.visible or (each.hollow and not each.in_use)]

    def use(self, tensors: list[torch.Tensor]) -> list[int]:
        """Four numbers a tensor: its storage's, the byte that views count from, whether it has the storage's first
        layout, and whether it is pending. A storage from outside is then held until `clear`."""
        return [fact for tensor in tensors for fact in self._use(tensor)]

    def _use(self, tensor: torch.Tensor) -> tuple[int, int, bool, bool]:
        entry, layout = self._entries[number := self._find_or_add(tensor)], layout_of(tensor)
        if not entry.pending and not entry.held:
            entry.held, entry.origin_bytes, entry.base = True, start_bytes_of(tensor), layout
            entry.alias = _tensor_on(private.storage_of(tensor), layout)
            entry.witness = weakref.ref(private.base_of(tensor)), private.version(tensor)
            self._held[0].append(number)
            self._held[1].append(entry.alias)
        entry.size_bytes = max(entry.size_bytes, layout.span_bytes)
        return number, entry.origin_bytes, layout == entry.base, entry.pending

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

    def status(self, tensor: torch.Tensor) -> Status:
        number, storage = self.find(tensor), private.storage_of(tensor)
        entry = _Entry(weakref.ref(storage), False) if number == UNKNOWN else self._entries[number]
        holder = storage if entry.guarded is None else private.storage_of(entry.alias)
        visible = not entry.pending and self._is_visible(storage)
        return Status(number, entry.pending, entry.held, visible, bool(_ban(holder)), entry.written_at)

    def alive(self) -> list[int]:
        """The storages that are neither dead, held nor retired."""
        entries = enumerate(self._entries)
        return [at for at, each in entries if not (each.held or each.retired or each.is_dead())]

    def deaths(self) -> list[int]:
        """Pairs of a storage's number and the position at which it died."""
        self._note_deaths()
        return list(self._deaths)

    def whole(self, number: int) -> list[torch.Tensor]:
        """All bytes of a storage as one tensor; nothing if it has died."""
        if (storage := self._entries[number].storage()) is None:
            return []
        return [self.tensor_on(storage)]

    def tensor_on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """All its bytes, even if it has no data."""
        return _tensor_on(storage, Layout((storage.nbytes(),), (1,), 0, "uint8", str(storage.device)))

    def retire(self, tensor: torch.Tensor) -> None:
        """If this storage is met again, it is a new one from outside."""
        entry = self._entries[self._numbers.pop(private.storage_address(tensor))]
        entry.retired, entry.witness, entry.alias = True, None, None

    def cursor(self) -> tuple[int, int]:
        """How many nodes are issued, and how many storages have numbers."""
        return self._position, len(self._entries)

    def start_at(self, root: int, declared_count: int, setting: int) -> None:
        """Answers are repeated only in segments with the same `setting`."""
        self._codes, self._rows, self._code_count, self._flags = list[int](), list[int](), 1, 0
        self._declared_count, self._anchor = declared_count, (UNKNOWN, root, 0)

    def append(self, work: Sequence[int], operands: list[int], remember: bool) -> bool:
        """One node, with the codes of its operands. Returns False if its place is new, and has got the next number.

        With `remember`, the same kernel may get the same answer without asking.
        """
        if self._watched and ((last := self._entries[self._watched[-1]]).held or last.is_dead()):
            self._note_deaths()
        own, codes = Work(*work), [code for code in operands if not code & trail.UNUSED]  # type: ignore[arg-type]
        self._position += 1
        self._anchor = *self._anchor[:2], self._anchor[2] + 1
        flags = own.has_effects * trail.HAS_EFFECTS + private.in_backward() * trail.BACKWARD
        for code in codes:
            entry = self._entries[number := code // trail.ROLES]
            if number < self._declared_count:
                entry.use_count += 1
                self._anchor = number, entry.use_count, 0
            if code & (trail.WRITTEN | trail.STATISTICS):
                entry.written_at, flags = self._position, flags | (not entry.pending) * trail.WRITES_OUTSIDE
                if own.guarding != Guarding.NONE:
                    self._guard(number, own.guarding == Guarding.GUARD_AND_COMPARE)
        self._codes += own.form, len(self._entries), *codes
        self._code_count, self._flags = self._code_count + 2 + len(codes), self._flags | flags
        count = len(self._places)
        place = self._places.setdefault((self._anchor, own.target, flags & trail.BACKWARD), count)
        self._rows += self._code_count, *own[:4], own.make_count, flags
        self._rows += private.autograd_node_number() & trail.AUTOGRAD_MASK, place
        return place < count

    def flags_so_far(self) -> int:
        """Those that any node has had."""
        return self._flags

    def take_trail(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes and rows of the nodes since the last call."""
        codes, rows = (torch.tensor(each, dtype=torch.int32, device="cpu") for each in (self._codes, self._rows))
        self._codes, self._rows = [], []
        return codes, rows

    def signal(self) -> None:
        """From any thread: have the handler launch kernels before the next operator."""

    def wake_at(self, position: int) -> None:
        """Have the handler launch kernels once this many nodes are issued."""

    def follow_streams_of(self, gpu: int) -> None:
        """Ask the handler whenever this GPU's current stream is another."""

    def forget_sizes(self) -> None:
        """Drop what it remembers of kernels' results."""

    def forget_paths(self) -> None:
        """Drop what it remembers of places."""
        self._places = {}

    def fill(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """Move the bytes of `source` into the storage of `tensor`, which has none. It is then private."""
        private.swap_data(private.storage_of(tensor), private.storage_of(source))
        self.judge([tensor], False)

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


def has_data(storage: torch.UntypedStorage) -> bool:
    return not _ban(storage)


def _ban(storage: torch.UntypedStorage) -> str:
    """What an access to its data raises, if anything."""
    try:
        private.data_address(storage)
    except RuntimeError as error:
        return UNWRITTEN if UNWRITTEN in str(error) else NO_DATA
    return ""


def _tensor_on(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    """PyTorch asks for the pointer of a storage that it makes a tensor of, so the ban is lifted meanwhile."""
    if not (message := _ban(storage)):
        return tensor_in(storage, layout)
    private.hollow_out(storage, storage.nbytes())
    try:
        return tensor_in(storage, layout)
    finally:
        private.forbid_access(storage, message)


def can_move(tracker: Tracker, tensor: torch.Tensor) -> bool:
    """Whether it has a private storage to itself, which can be emptied and filled again."""
    status = tracker.status(tensor)
    return (status.hollow or not status.visible) and private.storage_of(tensor).nbytes() == layout_of(tensor).span_bytes

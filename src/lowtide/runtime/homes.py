"""Fetches state from its home within a run, and puts it back. The user's storages are only read and written in place.

Invariant: a home is stale only while `_changed` names it, so `close` can always make every tensor whole.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import torch

from lowtide import private
from lowtide.capture.optimizers import State, Update
from lowtide.capture.residence import Resident
from lowtide.capture.segment import Segment
from lowtide.capture.state import state_of
from lowtide.device import homes
from lowtide.device.arena import SYSTEM, Script
from lowtide.device.spill import SpillStore
from lowtide.ir.tensors import bytes_of, layout_of, start_bytes_of, tensor_in, view_of
from lowtide.runtime.program import Program

Assign = Callable[[list[int], list[torch.Tensor], bool], None]


class HomeMover:
    """Storages are those of the plan's graph. Each has one copy on the device at a time."""

    def __init__(self, program: Program, segment: Segment, store: SpillStore, assign: Assign) -> None:
        self._program, self._segment, self._store, self._assign = program, segment, store, assign
        self._residents: Mapping[int, Resident] = program.origin.residents
        self._slots = {
            (id(state_of(each.optimizer)), id(each.owner), each.key): at
            for at, each in self._residents.items()
            if each.optimizer
        }
        self._copies: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}
        self._late: dict[int, tuple[int, int, int]] = {}
        self._changed: set[int] = set()
        self.has_ended = False
        """Whether the step's Python has."""
        self.made: dict[int, torch.Tensor] = {}
        """The homes of what the step makes and keeps."""

    def _original(self, at: int, is_needed: bool) -> torch.Tensor | None:
        """Until a node has used a tensor, the Python may still change or replace it."""
        tensor = self._segment.outside.get(int(self._program.numbers[at]))
        if tensor is None and (is_needed or self.has_ended) and (resident := self._residents.get(at)):
            tensor = resident.entries.get(resident.key)
            tracker = self._segment.tracker
            return None if tensor is None or tracker.status(tensor).hollow else tracker.in_holder(tensor)
        return tensor

    def fetch(self, at: int, variable: int, offset: int, size_bytes: int, is_needed: bool = False) -> None:
        arena = self._program.arena if offset != SYSTEM else None
        if (original := self._original(at, is_needed)) is None:
            if not is_needed:
                self._late[at] = variable, offset, size_bytes
            elif arena:  # a first update will make it, from the system's memory
                arena.release(offset, offset + size_bytes)
            return
        source = private.storage_of(original)
        script = Script([(source.nbytes(), offset if source.nbytes() <= size_bytes else SYSTEM)])
        if arena:
            arena.arm(script.address)
        try:
            copy = torch.empty(source.nbytes(), dtype=torch.uint8, device=self._program.device.place)
        finally:
            if arena:
                arena.arm(None)
        self._copies[at], self._originals[at] = copy, original
        self._assign([variable], [copy[start_bytes_of(original) :]], True)
        self._transfer(at, outward=False)

    def _transfer(self, at: int, outward: bool) -> None:
        copy, original = private.storage_of(self._copies[at]), private.storage_of(self._originals[at])
        if home := homes.home_of(original):
            self._store.bind(("home", at), home)
            (self._store.write if outward else self._store.read)(("home", at), copy)
        else:  # another library can see it, so it could not move
            bytes_of(original if outward else copy).copy_(bytes_of(copy if outward else original))

    def arrive(self, at: int) -> None:
        if late := self._late.pop(at, None):
            self.fetch(at, *late, is_needed=True)
        self._store.settle(("home", at))

    def change(self, at: int) -> None:
        self._changed.add(at)

    def spill(self, at: int) -> None:
        if at in self._copies:
            self._transfer(at, outward=True)

    def settle(self, at: int) -> None:
        self._store.settle(("home", at))
        self._changed.discard(at)

    def leave(self, at: int) -> None:
        self._copies.pop(at, None)

    def house(self, at: int, value: int, tensor: torch.Tensor) -> None:
        """Before the last value of a storage that the step has made is spilled."""
        if at not in self.made:
            self.made[at] = homes.new_tensor(self._program.device, private.storage_of(tensor).nbytes())
        home = homes.home_of(private.storage_of(self.made[at]))
        assert home
        self._store.bind(value, home)

    def in_original(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The same tensors, in the user's storages where they are in copies."""
        originals = {private.storage_address(copy): self._originals[at] for at, copy in self._copies.items()}
        found = ((originals.get(private.storage_address(tensor)), tensor) for tensor in tensors)
        return [tensor if original is None else view_of(original, layout_of(tensor)) for original, tensor in found]

    def _places(self, update: Update, place: int, state: State) -> dict[str, int]:
        ids = id(state_of(update.optimizer)), id(update.parameters[place])
        return {key: self._slots[*ids, key] for key in state if (*ids, key) in self._slots}

    def in_copies(self, update: Update, place: int, state: State) -> State:
        """One parameter's optimizer state."""
        places = {key: at for key, at in self._places(update, place, state).items() if at in self._copies}
        return state | {key: view_of(self._copies[at], layout_of(state[key])) for key, at in places.items()} or state

    def streams(self, update: Update, place: int, *tensors: torch.Tensor) -> bool:
        """Whether one of these is used at home, or this parameter's optimizer state is."""
        ids = id(state_of(update.optimizer)), id(update.parameters[place])
        own = (at for key, at in self._slots.items() if key[:2] == ids)
        return any(at in self._program.origin.streamed for at in own) or any(
            homes.home_of(private.storage_of(each)) for each in tensors
        )

    def house_state(self, update: Update, place: int, state: State) -> None:
        """A first update has made it. It goes home at once, so the plan has no copy of it to put back."""
        for key, at in self._places(update, place, state).items():
            if not homes.home_of(storage := private.storage_of(made := state[key])):
                with suppress(OSError, MemoryError):  # the update has happened, so its state must be kept somewhere
                    state[key] = tensor_in(private.storage_of(homes.copy_at_home(storage)), layout_of(made))
                self._changed.discard(at)

    def close(self) -> None:
        """Once no transfer is running. What a fault has left on the device goes home, or else stays there for good."""
        for at in sorted(self._changed & self._copies.keys()):
            try:
                self._transfer(at, outward=True)
                self.settle(at)
            except OSError:
                tracker, storage = self._segment.tracker, private.storage_of(self._originals[at])
                tracker.fill(tracker.tensor_on(storage), self._copies[at].clone())
        self._copies, self._originals, self._changed = {}, {}, set()

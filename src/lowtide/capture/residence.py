"""Remembers which of a parameter's tensors live at home, and moves them there. The user's tensor objects never change.

What has gone home stays there, for every step that uses it. So do the gradient and optimizer state that come after it.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lowtide import private
from lowtide.capture.state import Declared, state_of
from lowtide.capture.tracker import Tracker, is_plain
from lowtide.capture.visibility import is_mapped_from_file
from lowtide.core.graph import LEAST_HOME_BYTES, Role
from lowtide.device import homes
from lowtide.device.files import drop_file_pages
from lowtide.device.find import require_device
from lowtide.ir.tensors import layout_of, tensor_in

_roles_at_home = WeakIdKeyDictionary()


class Resident(NamedTuple):
    """A weight or a buffer, its gradient, or one entry of its optimizer state. It may not exist yet."""

    owner: torch.Tensor
    role: Role
    optimizer: Optimizer | None = None
    key: str = ""

    @property
    def entries(self) -> dict[str, Any]:
        return state_of(self.optimizer).get(self.owner, {}) if self.optimizer else {}

    @property
    def lives_at_home(self) -> bool:
        return self.role in _roles_at_home.get(self.owner, ())

    def note_at_home(self) -> None:
        """All that belongs to a weight follows it."""
        followers = (Role.GRADIENT, Role.OPTIMIZER_STATE) * (self.role is Role.PARAMETER)
        _roles_at_home.setdefault(self.owner, set()).update((self.role, *followers))
        _load_state_at_home()


def residents(declared: Declared) -> Iterator[tuple[Resident, torch.Tensor]]:
    """Those that exist, and are large enough."""
    roles = (Role.PARAMETER if at < declared.parameter_count else Role.BUFFER for at in range(len(declared.tensors)))
    found = [(Resident(tensor, role), tensor) for tensor, role in zip(declared.tensors, roles, strict=True)]
    found += [(Resident(declared.tensors[at], Role.GRADIENT), each) for at, each in declared.gradients().items()]
    for optimizer in declared.optimizers:
        for owner, entries in state_of(optimizer).items():
            items = entries.items() if isinstance(owner, torch.Tensor) and isinstance(entries, dict) else ()
            found += [(Resident(owner, Role.OPTIMIZER_STATE, optimizer, key), item) for key, item in items]
    return ((resident, each) for resident, each in found if is_large(each))


def is_large(item: object) -> bool:
    return isinstance(item, torch.Tensor) and is_plain(item) and private.storage_of(item).nbytes() >= LEAST_HOME_BYTES


def is_at_home(tracker: Tracker, tensor: torch.Tensor) -> bool:
    return homes.are_in_use() and bool(homes.home_of(private.storage_of(tracker.in_holder(tensor))))


def can_go_home(tracker: Tracker, tensor: torch.Tensor) -> bool:
    """Whether it has a private storage to itself."""
    status = tracker.status(tensor)
    is_whole = private.storage_of(tensor).nbytes() == layout_of(tensor).span_bytes
    return is_whole and (status.hollow or not status.visible)


def send_home(tracker: Tracker, tensor: torch.Tensor) -> None:
    """If it has data, and can go."""
    if not tracker.status(tensor).hollow and not is_at_home(tracker, tensor) and can_go_home(tracker, tensor):
        storage = private.storage_of(held := tracker.in_holder(tensor))
        copy = homes.copy_at_home(storage)
        if is_mapped_from_file(storage):
            drop_file_pages(storage)
        tracker.fill(tracker.tensor_on(private.storage_of(held)), copy)


def count_at_home(declared: Declared) -> int:
    """It changes whenever more goes there."""
    return sum(len(_roles_at_home.get(each, ())) for each in declared.tensors) if _roles_at_home else 0


def settle(tracker: Tracker, declared: Declared) -> None:
    """Before a call. Other code may have replaced tensors since the last, or touched them."""
    if homes.are_in_use() or _roles_at_home:
        for resident, tensor in residents(declared):
            if resident.lives_at_home:
                send_home(tracker, tensor)
            elif is_at_home(tracker, tensor):
                resident.note_at_home()
        homes.drop_pages()


@cache
def _load_state_at_home() -> None:
    """`Optimizer.load_state_dict` puts all state where the weights are, which on a GPU would not fit."""
    real = getattr(Optimizer, private.PLACE_LOADED_STATE)

    def placed(parameter: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        own = real(parameter, value, *args, **kwargs)
        if not (is_large(own) and Resident(parameter, Role.OPTIMIZER_STATE).lives_at_home):
            return own
        storage = private.storage_of(own)
        if storage.nbytes() != layout_of(own).span_bytes or homes.home_of(storage):
            return own
        return tensor_in(
            private.storage_of(homes.copy_at_home(storage, require_device(str(own.device)))), layout_of(own)
        )

    setattr(Optimizer, private.PLACE_LOADED_STATE, staticmethod(placed))

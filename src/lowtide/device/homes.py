"""Ordinary tensors whose bytes are at home: in pinned host memory for a GPU, and in a file for the CPU.

A home belongs to its storage, and is free when that dies. It is then kept for the next tensor of its size, since
gradients come and go at every step.
"""

import os
from collections import defaultdict
from functools import partial

import torch

from lowtide import private
from lowtide.core.budget import format_bytes
from lowtide.core.errors import InputError
from lowtide.device.find import require_device
from lowtide.device.interface import Device, Home

_lent: dict[int, Home] = {}
"""By address."""
_spare = defaultdict[tuple[torch.device, int], list[Home]](list)
os.register_at_fork(after_in_child=_lent.clear)
os.register_at_fork(after_in_child=_spare.clear)


def are_in_use() -> bool:
    return bool(_lent)


def held_bytes() -> int:
    return sum(home.size_bytes for each in (_lent.values(), *_spare.values()) for home in list(each))


def new_tensor(device: Device, size_bytes: int) -> torch.Tensor:
    """Of bytes, with any content."""
    if spare := _spare.get((device.place, size_bytes)):
        home = spare.pop()
    else:
        _spare.clear()
        home = device.new_home(size_bytes)
    _lent[home.address] = home
    return home.lend(partial(_take_back, device.place, home))


def _take_back(place: torch.device, home: Home) -> None:
    if _lent.pop(home.address, None):
        home.drop_pages()
        _spare[place, home.size_bytes].append(home)
    if not _lent:
        _spare.clear()


def home_of(storage: torch.UntypedStorage) -> Home | None:
    """None too while its data cannot be reached."""
    try:
        return _lent.get(private.data_address(storage)) if _lent else None
    except RuntimeError:
        return None


def copy_at_home(storage: torch.UntypedStorage, device: Device | None = None) -> torch.Tensor:
    """Its bytes, in a tensor on its own device or on this one."""
    tensor = new_tensor(device or require_device(str(storage.device)), storage.nbytes())
    _lent[private.data_address(private.storage_of(tensor))].transfer(0, storage, outward=True)()
    return tensor


def drop_pages() -> None:
    """Code that is not planned leaves resident whatever it has touched."""
    for home in list(_lent.values()):
        home.drop_pages()


def require_room(device: Device, size_bytes: int, what: str) -> None:
    """For this much more at home."""
    spare_bytes = sum(size * len(homes) for (place, size), homes in list(_spare.items()) if place == device.place)
    free_bytes, place, way_out = device.room_for_homes()
    if size_bytes > free_bytes + spare_bytes:
        sizes = format_bytes(size_bytes), format_bytes(max(0, free_bytes) + spare_bytes)
        raise InputError(f"{what} needs {sizes[0]} {place}, and only {sizes[1]} is free. {way_out}")

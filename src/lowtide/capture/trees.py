"""Takes a call's arguments or results apart into tensors and a hashable shape, and puts them together again."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

from lowtide.core.errors import CaptureError
from lowtide.private import SUPPORTED_NODES

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, torch.dtype, torch.device)
MAX_DEPTH = 64
_NEAREST_OBJECTS = 1000


def children(item: Any) -> dict[Any, Any] | None:
    """The parts of a container or a data object, by key. None for anything that is taken as a whole."""
    if isinstance(item, dict):
        return dict(item.items())
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    whole = (*PLAIN, torch.Tensor, torch.nn.Module, torch.optim.Optimizer, ModuleType, Iterator)
    if isinstance(item, whole) or callable(item):
        return None
    if hasattr(item, "__dict__"):
        return dict(vars(item))
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return None


def rebuilt(item: Any, parts: dict[Any, Any]) -> Any:
    """A new object like `item`, with these parts."""
    if isinstance(item, tuple):
        return type(item)(*parts.values()) if hasattr(item, "_fields") else type(item)(list(parts.values()))
    if isinstance(item, dict) and type(item) in SUPPORTED_NODES and dataclasses.is_dataclass(item):
        return type(item)(**parts)  # a Hugging Face output, which keeps its items as attributes too
    return refill(copy.copy(item), parts)


def refill(item: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(item, list):
        item[:] = parts.values()
    elif isinstance(item, dict) or hasattr(item, "__dict__"):
        content = item if isinstance(item, dict) else vars(item)
        content.clear()
        content.update(parts)
    else:
        for name, part in parts.items():
            object.__setattr__(item, name, part)
    return item


def walk(item: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any, dict[Any, Any] | None]]:
    """Every object in the tree, parents first, with its path and its parts."""
    if depth > MAX_DEPTH:
        raise CaptureError(
            f"{path[:60]}... refers to itself, or is nested too deeply. Pass and return its tensors alone"
        )
    parts = children(item)
    yield path, item, parts
    for key, part in (parts or {}).items():
        yield from walk(
            part, f"{path}[{key!r}]" if isinstance(item, dict | list | tuple) else f"{path}.{key}", depth + 1
        )


def nearest_tensors(item: Any) -> list[torch.Tensor]:
    """Those among the first few objects of a tree, which may be of any size."""
    found, waiting = [], [item]
    for each in waiting:  # it grows
        if isinstance(each, torch.Tensor):
            found.append(each)
        elif (room := _NEAREST_OBJECTS - len(waiting)) > 0:
            waiting += each[:room] if type(each) in (list, tuple) else islice((children(each) or {}).values(), room)
    return found


def mapped(item: Any, convert: Callable[[Any], Any], stop: type | tuple[type, ...], depth: int = 0) -> Any:
    """A copy in which each instance of `stop` is converted."""
    if isinstance(item, stop):
        return convert(item)
    parts = children(item)
    if parts is None:
        return item
    if depth > MAX_DEPTH:
        raise CaptureError("a result refers to itself, or is nested too deeply. Return its tensors alone")
    return rebuilt(item, {key: mapped(part, convert, stop, depth + 1) for key, part in parts.items()})


def fingerprint(item: Any) -> object:
    """Equal for two objects that a step cannot tell apart. For anything but plain data, that means the same object."""
    if isinstance(item, float | complex | np.generic):
        return type(item), repr(item)
    if isinstance(item, PLAIN):
        return type(item), item
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, hash(item.tobytes())
    if isinstance(item, set | frozenset):
        return frozenset(map(fingerprint, item))
    return _Same(item)


class _Same:
    """Compares by identity, and keeps the object alive so that its identity is not reused."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)

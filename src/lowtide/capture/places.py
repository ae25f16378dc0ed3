"""Finds every place that holds Python state within a step's reach, with a way to read it and to put it back.

The walk is breadth first through closures, globals, attributes and containers, and is bounded in size.
"""

import collections
import contextvars
import functools
import itertools
import logging
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lowtide.capture import private, reducer
from lowtide.capture.frames import is_library
from lowtide.capture.trees import PLAIN, fingerprint

MAX_ITEMS = 20_000
"""A larger container is watched by its length alone."""
MAX_OPENED_ITEMS = 1000
"""In a larger container, such as a data set, the items are not looked into."""
MAX_PLACES = 500_000
ABSENT = type("Absent", (), {"__repr__": lambda _: "absent"})()
_OPAQUE = (*PLAIN, torch.Tensor, logging.Logger, types.ModuleType, private.LoaderIterator)
_UNWATCHED = ("lowtide.", "threading", "queue", "multiprocessing", "concurrent", "asyncio")
"""Modules whose objects are lowtide's own, or are changed by other threads at any time."""
SEEDING = "random.seed"
"""The name under which Python's and NumPy's generators are noted: setting a seed may leave a state as it was."""
_MEMO: Any = type(functools.cache(print))
_SEQUENCES = (list, set, collections.deque)


@dataclass(frozen=True, slots=True)
class Place:
    """Somewhere that holds one Python value, and what it held before the step."""

    path: str
    name: str | None
    """The name that code must use to reach it; None if any code that has its container can."""
    owner: int | None
    """The place that holds its container."""
    get: Callable[[], Any]
    put: Callable[[Any], None]
    before: Any
    reach: bool = True
    """False where only a change by the step matters, such as the state of `random`."""


class Unchanged:
    """Tests many places at once. Most are a dict's entries or length, which are quickest read with no getter."""

    def __init__(self, places: list[Place]) -> None:
        self._places = sorted(places, key=lambda place: (not _entry_of(place), not _sized_by(place)))
        entries = [entry for place in self._places if (entry := _entry_of(place))]
        self._dicts, self._keys = [content for content, _ in entries], [key for _, key in entries]
        self._sized = [sized[0] for place in self._places if (sized := _sized_by(place))]
        self._getters = [place.get for place in self._places[len(entries) + len(self._sized) :]]
        self._before = [place.before for place in self._places]

    def first_change(self) -> Place | None:
        entries = map(dict.get, self._dicts, self._keys, itertools.repeat(ABSENT))
        now = itertools.chain(entries, map(len, self._sized), map(operator.call, self._getters))
        suspects = itertools.compress(self._places, map(operator.is_not, now, self._before))
        return next((place for place in suspects if not same(place.get(), place.before)), None)


def _entry_of(place: Place) -> tuple[dict, Any] | None:
    get = place.get
    content = getattr(get.func, "__self__", None) if isinstance(get, functools.partial) else None
    return (content, get.args[0]) if type(content) in (dict, collections.OrderedDict) else None  # type: ignore


def _sized_by(place: Place) -> tuple[Any, ...]:
    return (place.get.__self__,) if getattr(place.get, "__name__", "") == "__len__" else ()  # type: ignore[attr-defined]


def same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is tuple and type(before) is tuple:
        return len(now) == len(before) and (all(map(operator.is_, now, before)) or all(map(same, now, before)))
    return isinstance(now, PLAIN) and fingerprint(now) == fingerprint(before)


class Places:
    def __init__(self, on_generator: Callable[[torch.Generator], object], used_names: set[str]) -> None:
        """`used_names` may still grow: it is read when a guard is tested."""
        self.found: list[Place] = []
        self.aliases: dict[int | None, list[int | None]] = {}
        """For a place whose content was first met elsewhere, those other places."""
        self.lists: dict[int, list[Any]] = {}
        self.iterator_names: set[str] = set()
        self.memos: list[tuple[Any, int]] = []
        """Each `functools.cache`, and how often it had missed."""
        self._on_generator, self._names = on_generator, used_names
        self._seen: dict[int, tuple[Any, list[int | None]]] = {}
        self._named: set[tuple[int, str]] = set()
        self._queue: collections.deque[tuple[Any, str, int | None]] = collections.deque()
        numpy_state = _numpy_state(np.random.get_bit_generator())  # type: ignore[attr-defined]
        states: dict[str, Any] = {"random": (random.getstate, random.setstate), "numpy.random": numpy_state}
        for path, (get, put) in states.items():
            self.found.append(Place(f"the state of `{path}`", SEEDING, None, get, put, get()))
        self.add(private.GLOBAL_MODULE_HOOKS, "a global module hook")

    def add(self, item: Any, path: str) -> None:
        """Note everything that can be reached from this object."""
        self._queue.append((item, path, None))
        self._drain()

    def add_parameter(self, parameter: torch.Tensor) -> None:
        """Its hooks, its own attributes, and its `requires_grad`, which a step may switch."""
        self._attributes(vars(parameter), "a parameter", None, any_name=True)
        flag = functools.partial(getattr, parameter, "requires_grad")
        self._state("requires_grad", None, flag, functools.partial(setattr, parameter, "requires_grad"))
        for name in private.TENSOR_HOOKS:
            self._note("a gradient hook", None, None, functools.partial(getattr, parameter, name), lambda _: None)
        self._drain()

    def add_globals(self, frame: types.FrameType) -> None:
        self._globals(frame.f_globals, frame.f_code, None)
        self._drain()

    def _drain(self) -> None:
        while self._queue and len(self.found) < MAX_PLACES:
            item, path, owner = self._queue.popleft()
            if issubclass(type(item), _OPAQUE):
                continue
            if id(item) in self._seen:
                self.aliases.setdefault(owner, []).extend(self._seen[id(item)][1])
            else:
                self._seen[id(item)] = item, [owner]
                self._open(item, path, owner)

    def _note(self, path: str, name: str | None, owner: int | None, get: Callable[[], Any], put: Any) -> None:
        value = get()
        self.found.append(Place(path, name, owner, get, put, value))
        if name and isinstance(value, Iterator):
            self.iterator_names.add(name)
        self._queue.append((value, path, len(self.found) - 1))

    def _state(self, path: str, owner: int | None, get: Callable[[], Any], put: Any, reach: bool = False) -> None:
        self.found.append(Place(path, None, owner, get, put, get(), reach))

    def _entry(self, content: Any, key: Any, path: str, name: str | None, owner: int | None) -> None:
        self._note(
            path, name, owner, functools.partial(content.get, key, ABSENT), functools.partial(_put, content, key)
        )

    def _open(self, item: Any, path: str, owner: int | None) -> None:
        kind = type(item)
        if isinstance(item, torch.Generator):
            self._on_generator(item)
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            self._state(path, owner, item.getstate, item.setstate)
        elif isinstance(item, np.random.Generator | np.random.RandomState):
            self._state(path, owner, *_numpy_state(item._bit_generator))  # type: ignore[union-attr]
        elif isinstance(item, np.ndarray):
            if not item.dtype.hasobject and item.nbytes <= 2**24:
                self._state(path, owner, item.tobytes, functools.partial(_fill_array, item), reach=True)
        elif isinstance(item, types.FunctionType):
            self._function(item, owner)
        elif isinstance(item, types.MethodType | types.BuiltinMethodType):
            self._queue += [(item.__self__, path.rpartition(".")[0] or "self", owner)]
            self._queue += [(getattr(item, "__func__", None), path, owner)]
        elif isinstance(item, _MEMO):
            self.memos.append((item, item.cache_info().misses))
        elif isinstance(item, contextvars.ContextVar):
            self._note(path, None, owner, functools.partial(item.get, ABSENT), lambda _: None)
        elif isinstance(item, functools.partial):
            self._queue += [(part, path, owner) for part in (item.func, item.args, item.keywords)]
        elif isinstance(item, tuple | frozenset):
            self._queue += [
                (part, f"{path}[{at}]", owner) for at, part in enumerate(item) if len(item) <= MAX_OPENED_ITEMS
            ]
        elif isinstance(item, (dict, *_SEQUENCES)):
            self._container(item, path, owner)
        elif isinstance(item, type):
            self._class(item, owner)
        elif not kind.__module__.startswith(_UNWATCHED):
            self._object(item, path, owner)

    def _container(self, item: Any, path: str, owner: int | None, by_name: bool = False) -> None:
        if isinstance(item, list):
            self.lists[len(self.found)] = item
        if len(item) > MAX_ITEMS:
            self._state(f"len({path})", owner, item.__len__, functools.partial(_truncate, item), reach=True)
        elif isinstance(item, dict):
            self._keys(item, path, owner, reach=not by_name)
            for key, part in list(item.items()):
                self._entry(item, key, f"{path}[{key!r:.40}]", key if by_name else None, owner)
                if len(item) > MAX_OPENED_ITEMS and not isinstance(part, torch.nn.Module):
                    self._queue.pop()
        else:
            self._state(path, owner, functools.partial(tuple, item), functools.partial(_refill, item), reach=True)
            self._queue.append((self.found[-1].before, path, len(self.found) - 1))

    def _keys(self, content: dict, path: str, owner: int | None, reach: bool) -> None:
        """Entries that the step adds to a dict, which have no place of their own yet."""
        known = frozenset(content)

        def added() -> tuple[Any, ...]:
            return () if content.keys() <= known else tuple(pair for pair in content.items() if pair[0] not in known)

        def put(entries: tuple[Any, ...]) -> None:
            for key in content.keys() - known:
                del content[key]
            content.update(entries)

        self._state(path, owner, added, put)
        if reach:
            self._state(path, owner, content.__len__, lambda _: None, reach=True)

    def _object(self, item: Any, path: str, owner: int | None) -> None:
        attributes = getattr(item, "__dict__", None)
        if isinstance(item, torch.optim.Optimizer):
            for number, group in enumerate(item.param_groups):  # updates read the options afresh at each call
                self._seen[id(group)] = group, [owner]
                self._container(group, f"{path}.param_groups[{number}]", owner, by_name=True)
            self._seen[id(item.state)] = item.state, []
        if isinstance(attributes, dict):
            hidden = reducer.PARTS if isinstance(item, torch.nn.parallel.DistributedDataParallel) else ()
            self._attributes(attributes, path, owner, isinstance(item, torch.nn.Module), hidden)
        if isinstance(item, torch.jit.ScriptModule):  # it keeps its mode in C++
            self._attribute(item, "training", f"{path}.training", owner, setattr, always=True)
        for kind in type(item).__mro__:
            for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    self._attribute(item, name, f"{path}.{name}", owner, object.__setattr__)
        self._queue.append((type(item), path, owner))

    def _attributes(
        self, attributes: dict[str, Any], path: str, owner: int | None, any_name: bool, hidden: tuple[str, ...] = ()
    ) -> None:
        self._keys(attributes, f"the attributes of {path}", owner, reach=any_name)
        if not any_name:  # of those that appear later, only the ones that the step could read
            late = functools.partial(_late_names, attributes, frozenset(attributes), self._names)
            self._state(f"the attributes of {path}", owner, late, lambda _: None, reach=True)
        for name in [name for name in attributes if name not in hidden]:
            structural = any_name and name in ("_parameters", "_buffers", "_modules", "training")
            self._entry(attributes, name, f"{path}.{name}", None if structural else name, owner)

    def _attribute(self, item: Any, name: str, path: str, owner: int | None, put: Any, always: bool = False) -> None:
        self._note(
            path,
            None if always else name,
            owner,
            functools.partial(getattr, item, name, ABSENT),
            functools.partial(put, item, name),
        )

    def _class(self, kind: type, owner: int | None) -> None:
        for base in kind.__mro__:
            module = sys.modules.get(base.__module__)
            if base.__module__ != "builtins" and not is_library(getattr(module, "__file__", None) or ""):
                for name, value in list(vars(base).items()):
                    if isinstance(value, types.FunctionType):
                        self._queue.append((value, name, owner))
                    elif not name.startswith("__") and not hasattr(type(value), "__get__"):
                        self._attribute(base, name, f"{base.__name__}.{name}", owner, setattr)

    def _function(self, function: types.FunctionType, owner: int | None) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._note(name, name, owner, functools.partial(_cell, cell), functools.partial(_set_cell, cell))
        if not is_library(code.co_filename):
            self._queue += [(part, code.co_name, owner) for part in (function.__defaults__, function.__kwdefaults__)]
            if vars(function):
                self._attributes(vars(function), code.co_name, owner, any_name=False)
        if owner is None:
            self._globals(function.__globals__, code, owner)

    def _globals(self, space: dict[str, Any], code: types.CodeType, owner: int | None, prefix: str = "") -> None:
        for name in code.co_names:
            value = space.get(name, ABSENT)
            if (id(space), name) not in self._named and (value is not ABSENT or not prefix):
                self._named.add((id(space), name))
                self._entry(space, name, prefix + name, name, owner)
            if (
                isinstance(value, types.ModuleType)
                and not prefix
                and not is_library(vars(value).get("__file__") or "<frozen")
            ):
                self._globals(vars(value), code, owner, f"{name}.")


def _late_names(attributes: dict[str, Any], known: frozenset[str], used: set[str]) -> tuple[str, ...]:
    return tuple(used.intersection(attributes.keys() - known))


def _put(content: dict, key: Any, value: Any) -> None:
    content.pop(key, None) if value is ABSENT else content.__setitem__(key, value)


def _truncate(content: Any, length: int) -> None:
    while len(content) > length:
        content.popitem() if isinstance(content, dict) else content.pop()


def _refill(content: Any, items: tuple[Any, ...]) -> None:
    content.clear()
    content.update(items) if isinstance(content, set) else content.extend(items)


def _fill_array(array: np.ndarray, content: bytes) -> None:
    array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)


def _cell(cell: types.CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return ABSENT


def _set_cell(cell: types.CellType, value: Any) -> None:
    delattr(cell, "cell_contents") if value is ABSENT else setattr(cell, "cell_contents", value)


def _numpy_state(generator: Any) -> tuple[Callable[[], bytes], Callable[[bytes], None]]:
    """Pickled only to be compared and put back; the bytes never leave this process."""
    return lambda: pickle.dumps(generator.state), lambda state: setattr(generator, "state", pickle.loads(state))

"""Watches the Python state around a step: closures, globals, attributes and Python's own generators.

A plan replays tensor work only. So whatever the step's Python could have read becomes a guard, which is tested
before each replay, and whatever it changed becomes an effect, which is repeated after each replay. A step that
changes what it reads, such as a counter, fails its own guard and is recorded again at each call: slow, never wrong.
"""

import collections
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch

from lowtide.capture import bytecode, reducer
from lowtide.capture.frames import is_library
from lowtide.capture.places import SEEDING, Place, Places, same

_OUTPUTS = {
    ("torch.serialization", "save"): "saves a file",
    ("safetensors.torch", "save_file"): "saves a file",
    ("transformers.modeling_utils", "save_pretrained"): "saves a model",
    ("queue", "put"): "puts something on a queue",
    ("queue", "put_nowait"): "puts something on a queue",
    ("multiprocessing.queues", "put"): "puts something on a queue",
}
"""Functions that would hand data that does not exist yet to the outside world."""


class Watch:
    def __init__(self, on_generator: Callable[[torch.Generator], object], refuse: Callable[[str], NoReturn]) -> None:
        self._names: set[str] = set(reducer.SETTINGS)
        self._read: set[str] = set()
        """The names that are used for more than an `append`."""
        self.places = Places(on_generator, self._names)
        self._refuse = refuse
        self._ran: set[types.CodeType] = set()
        self._computes_names = False
        self._moved: set[int] = set()
        self._unread: set[int] = set()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Learn which names the step's code uses, and note a function's globals just before it first runs."""
        previous = sys.gettrace()

        def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
            if frame.f_code not in self._ran:
                self._enter(frame)
            return None

        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def changes(self) -> list[tuple[Place, Any]]:
        """How to repeat each of the step's changes: a place, and what to put there. It undoes them all."""
        moved = [(at, now) for at, place in enumerate(self.places.found) if not same(now := place.get(), place.before)]
        effects = [self._appending(at, now) or (self.places.found[at], now) for at, now in moved]
        for at, _ in reversed(moved):
            self.places.found[at].put(self.places.found[at].before)
        for memo, misses in self.places.memos:
            if memo.cache_info().misses != misses:  # it may hold fake tensors now
                memo.cache_clear()
        self._moved = {at for at, _ in moved}
        return effects

    def _appending(self, at: int, now: Any) -> tuple[Place, Any] | None:
        """The change as an extension of a list. If the step never reads that list, its content needs no guard."""
        place, items = self.places.found[at], self.places.lists.get(at)
        if items is None:
            return None
        length = place.before if isinstance(place.before, int) else len(place.before)
        if len(items) <= length or (type(now) is tuple and not same(now[:length], place.before)):
            return None
        name = None if place.owner is None else self.places.found[place.owner].name
        shared = any(place.owner in owners for owners in self.places.aliases.values())
        if name and name not in self._read and not shared and not self._computes_names:
            self._unread.add(at)
        return replace(place, put=items.extend), tuple(items[length:])

    def guards(self) -> list[Place]:
        """The places that the step changed or may have read."""
        held = collections.defaultdict(list)
        for index, place in enumerate(self.places.found):
            unnamed = place.name is None or (self._computes_names and place.path.endswith(f".{place.name}"))
            if place.reach and index not in self._unread and (unnamed or place.name in self._names):
                held[place.owner].append(index)
        reached: set[int | None] = set()
        pending: list[int | None] = [None]
        opened: set[int | None] = set()
        while pending:
            if (owner := pending.pop()) not in opened:
                opened.add(owner)
                reached.update(held[owner])
                pending += [*held[owner], *self.places.aliases.get(owner, ())]
        guarded = reached | (self._moved - self._unread)
        return [place for at, place in enumerate(self.places.found) if at in guarded]

    def _enter(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if deed := _OUTPUTS.get((frame.f_globals.get("__name__", ""), code.co_name)):
            if "queue" not in deed or not (frame.f_back and is_library(frame.f_back.f_code.co_filename)):
                self._refuse(f"the step {deed}, which would happen once and with no data. Do that outside the step")
            return
        self._ran.add(code)
        if "/lowtide/capture/" in code.co_filename:
            return
        constants = (part for item in code.co_consts for part in (item if type(item) is tuple else (item,)))
        self._names.update(code.co_names, code.co_freevars, (text for text in constants if isinstance(text, str)))
        self._read.update(code.co_names if is_library(code.co_filename) else bytecode.names_read(code))
        if not is_library(code.co_filename):
            self.places.add_globals(frame)
            if "seed" in code.co_names:
                self._names.add(SEEDING)
            self._computes_names |= bytecode.computes_names(code)
            if name := bytecode.advanced_iterator(code, self.places.iterator_names):
                self._refuse(f"the step takes items from the iterator `{name}`. Take them outside, as arguments")

"""Reads the Python stack during a step: whose code is running, and inside which module."""

import linecache
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from lowtide.core import interrupts

_OWN = (str(Path(__file__).parent.parent), str(Path(torch.__file__).parent))
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CALLS: ContextVar[Counter[str]] = ContextVar("calls")
_CALL_NAME = "<lowtide call>"
"""A key among a frame's locals. Holding the frame itself would keep its tensors alive, and its id is reused."""


@cache
def is_library(file: str) -> bool:
    return file.startswith((*_OWN, *_INSTALLED, "<frozen")) or "-packages/" in file


def _stack() -> Iterator[FrameType]:
    """The frames of the step, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not run_step.__code__:
        yield frame
        frame = frame.f_back


def run_step(function: Callable[..., object], args: tuple, kwargs: dict) -> object:
    """Calls the step. This frame marks where the user's stack begins."""
    outer = _CALLS.set(Counter())
    try:
        return interrupts.allowed(function, *args, **kwargs)
    finally:
        _CALLS.reset(outer)


def user_line(lines: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The user's innermost line, and the library line that it led to, if that is outside PyTorch."""
    lines = ((frame, frame.f_lineno) for frame in _stack()) if lines is None else lines
    places = [(frame.f_code.co_filename, line) for frame, line in lines]
    outside = [(file, line) for file, line in places if not file.startswith(_OWN) and "contextlib" not in file]
    users = [place for place in outside if not is_library(place[0])] or outside
    if not users:
        return "{}:{}".format(*next((p for p in places if "/torch/nn/" in p[0]), ("the step", 1)))
    file, line = users[0]
    source = linecache.getline(file, line).strip()
    through = "" if users[0] == outside[0] else ", through {}:{}".format(*outside[0])
    return f"{file}:{line}" + (f" (`{source}`)" if source else "") + through


def calling_place(paths: Mapping[int, str]) -> tuple[str, tuple[str, int] | None]:
    """The innermost running module's path, and the innermost file and line outside PyTorch.

    In `block@2.relu@3`, the block's second call is calling relu a third time. Only calls that run an operator are
    counted, and those of the model itself are not.
    """
    line, name, unnamed = None, "", []
    running: dict[str, str] = {}
    for frame in _stack():
        code = frame.f_code
        if line is None and not code.co_filename.startswith(_OWN) and "contextlib" not in code.co_filename:
            line = code.co_filename, frame.f_lineno
        if code.co_name == "_call_impl" and (path := paths.get(id((local := frame.f_locals).get("self")))) is not None:
            if _CALL_NAME in local and not running:
                name, running = local[_CALL_NAME]
            elif not running:
                unnamed.append((path, local))
        if running and line:
            break
    for path, local in reversed(unnamed):
        owner = max((outer for outer in running if path.startswith(f"{outer}.")), key=len, default="")
        first, calls = running.get(owner, "") + path.removeprefix(owner), _CALLS.get(Counter())
        calls[first] += 1
        name = f"{first}@{calls[first]}" if path and calls[first] > 1 else first
        local[_CALL_NAME] = name, (running := running | {path: name})
    return name, line

"""Keeps signal handlers out of lowtide's own code.

Python may run a handler between any two instructions, and a handler may raise. No `finally` is proof against that. So
while signals are `held`, a handler runs at once only if the signal finds the user's code running. Otherwise it waits
until the hold ends, when all state is whole and readable. Plain Ctrl-C also takes effect at each `poll`.
"""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each answer, at 20 times the cost
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_PACKAGE = f"{Path(__file__).parent.parent}/"
_NUMBERS = tuple(_signal.valid_signals())
_waiting: dict[int, Callable[..., Any]] = {}
_is_holding = False


class _Gate:
    """Stands in for one handler. Outside a hold it is that handler, since the user's code may have kept it."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler: Callable[..., Any] = handler.handler if isinstance(handler, _Gate) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_holding and not _is_users(frame):
            _waiting[number] = self.handler
        else:
            _waiting.pop(number, None)
            self.handler(number, frame)


def _is_users(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame is not None and frame.f_code is allowed.__code__


def held(work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call this with signals held. It is no context manager, because a handler could run inside `__exit__`."""
    global _is_holding
    if _is_holding or not _in_main_thread():
        return work(*args, **kwargs)
    gates = {number: _Gate(handler) for number in _NUMBERS if callable(handler := _signal.getsignal(number))}
    try:
        _is_holding = True
        for number, gate in gates.items():
            _signal.signal(number, gate)
        return work(*args, **kwargs)
    finally:
        _is_holding = False
        try:
            _remove(gates)
        finally:
            _remove(gates)  # the rest, if a handler has raised meanwhile
            _run_waiting()


def _remove(gates: dict[int, _Gate]) -> None:
    for number, gate in gates.items():
        if _signal.getsignal(number) is gate:
            _signal.signal(number, gate.handler)


def _run_waiting() -> None:
    if _waiting:
        try:
            _waiting.pop(number := next(iter(_waiting)))(number, None)
        finally:
            _run_waiting()


def allowed(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the user's code, which signals interrupt as they always do."""
    poll()
    return function(*args, **kwargs)


def poll() -> None:
    """Raise `KeyboardInterrupt` if it has been held. Long work calls this wherever it can be left."""
    if _waiting and _waiting.get(_signal.SIGINT) is _signal.default_int_handler and _in_main_thread():
        del _waiting[_signal.SIGINT]
        raise KeyboardInterrupt


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

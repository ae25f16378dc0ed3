"""Holds Ctrl-C back while Python runs inside PyTorch's dispatcher, where an exception can abort the process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_INSISTENT = 3
"""This many presses get through at once, for a step that never returns."""


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []

    def hold(*received: Any) -> None:
        held.append(received)
        if len(held) >= _INSISTENT:
            held.clear()
            handler(*received)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])

"""Holds Ctrl-C back during work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def interrupts_deferred() -> Iterator[list[Any]]:
    """Ctrl-C takes effect when the block ends. The list is empty until it has been pressed."""
    handler, presses = signal.getsignal(signal.SIGINT), list[Any]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield presses
        return
    signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            handler(presses[0], None)

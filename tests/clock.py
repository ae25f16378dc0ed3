"""A clock for the solvers. Most tests give them under a second, so a stall of the machine would change their plans."""

import threading
import time
from types import SimpleNamespace

from lowtide.solve import compiled

LONGEST_TICK_S = 0.05


def ignore_stalls():
    """For the rest of this process."""
    lock, last_s, now_s = threading.RLock(), time.monotonic(), time.monotonic()

    def monotonic():
        nonlocal last_s, now_s
        with lock:
            before_s, last_s = last_s, time.monotonic()
            now_s += min(last_s - before_s, LONGEST_TICK_S)
            return now_s

    compiled.time = SimpleNamespace(monotonic=monotonic)

"""Clocks that leave out stalls of the machine, which would change the plans of short searches and profiles."""

import threading
import time
from types import SimpleNamespace

from lowtide.device import cpu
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


def time_operators_by_cpu_time():
    """For the rest of this process."""
    cpu.time = SimpleNamespace(perf_counter=time.thread_time)

"""Where a step's time goes, as the clock measures it. Nothing is decided by it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum

from lowtide.core.budget import format_bytes
from lowtide.core.columns import aligned

_thread = threading.local()


class Activity(StrEnum):
    FOLLOWING = "following the step's Python"
    MEASURING = "measuring"
    PLANNING = "planning"
    RUNNING = "running kernels"


@dataclass
class Account:
    calls: int = 0
    highest_promise_bytes: int = 0
    times_s: dict[Activity, float] = field(default_factory=lambda: dict.fromkeys(Activity, 0.0))

    @property
    def total_s(self) -> float:
        return sum(self.times_s.values())

    @property
    def own_s(self) -> float:
        """What eager would not have spent at all."""
        return self.times_s[Activity.MEASURING] + self.times_s[Activity.PLANNING]

    def text(self, budget_bytes: int | None, searches: int, quick_plans: int) -> str:
        if not self.calls:
            return "lowtide: no call yet"
        budget = "" if budget_bytes is None else f" of a {format_bytes(budget_bytes)} budget"
        rows = [(name, f"{time_s:.2f} s", f"{time_s / self.total_s:.0%}") for name, time_s in self.times_s.items()]
        plans = f"{_counted(searches, 'search', 'es')}, {_counted(quick_plans, 'quick plan')}"
        lines = [
            f"lowtide: {_counted(self.calls, 'call')}, {plans}",
            f"Highest peak of any plan: {format_bytes(self.highest_promise_bytes)}{budget}",
            f"Measured time in calls: {self.total_s:.2f} s",
        ]
        return "\n".join([*lines, *(f"  {line}" for line in aligned(rows, left=(0,)))])


@contextmanager
def charged(activity: Activity, account: Account | None = None) -> Iterator[None]:
    """The time in here goes to this activity, except what inner ones take. Outside a call there is no account."""
    outer = getattr(_thread, "open", None)
    if (account := account or (outer and outer[0])) is None:
        yield
        return
    _thread.open, started_s = (account, activity), time.perf_counter()
    try:
        yield
    finally:
        elapsed_s, _thread.open = time.perf_counter() - started_s, outer
        account.times_s[activity] += elapsed_s
        if outer:
            outer[0].times_s[outer[1]] -= elapsed_s


def _counted(count: int, word: str, ending: str = "s") -> str:
    return f"{count:,} {word}{ending * (count != 1)}"

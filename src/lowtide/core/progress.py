"""Shows what lowtide is busy with, on a terminal or in a notebook, once it has taken a second.

On a terminal it is one line from tqdm, which shares the screen with a trainer's own bars and clears itself.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lowtide.core import interrupts

_QUIET_S, _TICK_S = 1.0, 0.25
_thread = threading.local()


@dataclass(eq=False)
class Task:
    label: str
    count: str = ""

    def advance(self, done: int, total: int) -> None:
        interrupts.poll()
        self.count = f" ({done + 1:,} of {total:,})"


@contextmanager
def working(label: str) -> Iterator[Task]:
    """Within another task, this one is shown in its place for a while."""
    tasks, task = vars(_thread).setdefault("tasks", []), Task(label)
    tasks.append(task)
    ended, display = threading.Event(), None
    if len(tasks) == 1 and _has_audience():
        display = threading.Thread(
            target=_draw if _is_terminal(sys.stderr) else _tell, args=(tasks, ended), daemon=True
        )
        display.start()
    try:
        yield task
    finally:
        tasks.remove(task)
        ended.set()
        if display:
            display.join()
    interrupts.poll()


def _is_terminal(stream: object) -> bool:
    """Rich's live display takes whole lines only, though it passes for a terminal."""
    return getattr(stream, "isatty", bool)() and not hasattr(stream, "rich_proxied_file")


def _has_audience() -> bool:
    watched = _is_terminal(sys.stderr) or _is_terminal(sys.__stderr__) or "ipykernel" in sys.modules
    return watched and os.environ.get("LOCAL_RANK", "0") in ("0", "-1")


def _ticks(tasks: list[Task], ended: threading.Event) -> Iterator[tuple[Task, float]]:
    started_s = time.monotonic()
    ended.wait(_QUIET_S)
    while not ended.is_set():
        yield from ((task, time.monotonic() - started_s) for task in tasks[-1:])
        ended.wait(_TICK_S)


def _draw(tasks: list[Task], ended: threading.Event) -> None:
    from tqdm import tqdm

    with tqdm(bar_format="{desc}", leave=False, delay=_QUIET_S / 2, miniters=0, dynamic_ncols=True) as bar:
        for task, elapsed_s in _ticks(tasks, ended):
            bar.set_description_str(f"lowtide: {task.label}{task.count}, {elapsed_s:.0f} s", refresh=False)
            bar.update(0)


def _tell(tasks: list[Task], ended: threading.Event) -> None:
    told = set()
    for task, _ in _ticks(tasks, ended):
        if task.label not in told:
            told.add(task.label)
            print(f"lowtide: {task.label}...", file=sys.stderr, flush=True)

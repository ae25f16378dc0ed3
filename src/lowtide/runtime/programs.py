"""The programs that a step has, and a guess at which one the present call will need."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import numpy as np

from lowtide.capture.paths import Node, Paths
from lowtide.runtime.program import Program

MAX_PROGRAMS = 32
_MAX_SIZES = 8_000
"""Records of sizes, of which a transformer needs some 150 for each length, however deep it is."""
_MAX_NODES = 40_000
_KEPT_PATHS = 8
"""The tree of paths is forgotten when it has more nodes than both `_MAX_NODES` and this many of its longest path."""


class Programs:
    def __init__(self) -> None:
        self.paths = Paths()
        self.spill_memory: list[Any] = []
        """What one run's spill store leaves for the next. It goes back to the system with the step."""
        self._path_ends: dict[Program, Hashable] = {}  # the latest last
        self._streak: tuple[Hashable, int] = None, 0
        """The latest end of a path, and how often in a row it has come."""
        self._successors: dict[tuple[Hashable, int], Hashable] = {}
        self._longest = 0

    def find(self, path_end: Hashable, sizes_bytes: np.ndarray, admits: Callable[[Program], bool]) -> Program | None:
        """The fastest that suits, and whose tiles do."""
        own = (program for program, each in self._path_ends.items() if each == path_end and program.suits(sizes_bytes))
        return next(filter(admits, sorted(own, key=attrgetter("overhead", "promise_bytes"))), None)

    @property
    def needs_trials(self) -> bool:
        return any(program.tiles and program.tiles.exact for program in self._path_ends)

    def knows(self, path_end: Hashable) -> bool:
        return path_end in self._path_ends.values()

    def ends_as(self, program: Program, path_end: Hashable) -> bool:
        return self._path_ends.get(program) == path_end

    def note_run(self, path_end: Hashable, program: Program) -> None:
        if self._path_ends.pop(program, None) is None:
            self._path_ends = {
                old: end for old, end in self._path_ends.items() if end != path_end or not program.covers(old)
            }
        self._path_ends[program] = path_end
        self._longest = max(self._longest, len(program.nodes))
        previous, count = self._streak
        if path_end == previous:
            self._successors.pop(self._streak, None)
        else:
            self._successors[self._streak] = path_end
        self._streak = path_end, count + 1 if path_end == previous else 1
        if len(self._path_ends) > MAX_PROGRAMS:
            del self._path_ends[next(iter(self._path_ends))]
        if len(self._successors) > 4 * MAX_PROGRAMS:
            self._successors.clear()

    def likeliest(self, node: Node, sizes_bytes: np.ndarray, admits: Callable[[Program], bool]) -> Program | None:
        """What came after the same streak before, as every fourth call of an accumulation does; or else the latest."""
        path_ends = [
            path_end for program, path_end in reversed(self._path_ends.items()) if program.passes_through(node)
        ]
        if (expected := self._successors.get(self._streak)) in path_ends:
            path_ends.insert(0, expected)
        return next(
            filter(None, (self.find(path_end, sizes_bytes, admits) for path_end in dict.fromkeys(path_ends))), None
        )

    def trim(self) -> bool:
        """Between calls. The planner still has its schedules, so a path that comes back needs no solver."""
        if too_many := len(self.paths.nodes) > max(_MAX_NODES, _KEPT_PATHS * self._longest):
            self.forget()
        elif len(self.paths.sizes.by_id) > max(_MAX_SIZES, 2 * self._longest):
            self.paths.forget_sizes()
        return too_many

    def forget(self) -> None:
        self.paths.forget()
        self._path_ends, self._successors, self._streak = {}, {}, (None, 0)

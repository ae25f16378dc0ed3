"""The programs that a step has, and a guess at which one the present call will need."""

from collections.abc import Hashable

from lowtide.capture.paths import Node, Paths
from lowtide.runtime.program import Program

MAX_PROGRAMS = 32
_MAX_NODES = 40_000
_KEPT_PATHS = 8
"""The tree of paths is forgotten when it has more nodes than both `_MAX_NODES` and this many of its longest path."""


class Programs:
    def __init__(self) -> None:
        self.paths = Paths()
        self._by_ending: dict[Hashable, Program] = {}  # the latest last
        self._streak: tuple[Program | None, int] = None, 0
        """The latest program, and how often in a row it has run."""
        self._successors: dict[tuple[Program | None, int], Program] = {}
        self._longest = 0

    def find(self, ending: Hashable) -> Program | None:
        return self._by_ending.get(ending)

    def note_run(self, ending: Hashable, program: Program) -> None:
        self._by_ending.pop(ending, None)
        self._by_ending[ending] = program
        self._longest = max(self._longest, len(program.nodes))
        previous, count = self._streak
        if program is previous:
            self._successors.pop(self._streak, None)
        else:
            self._successors[self._streak] = program
        self._streak = program, count + 1 if program is previous else 1
        if len(self._by_ending) > MAX_PROGRAMS or len(self._successors) > 4 * MAX_PROGRAMS:
            if len(self._by_ending) > MAX_PROGRAMS:
                del self._by_ending[next(iter(self._by_ending))]
            self._successors.clear()

    def likeliest(self, node: Node) -> Program | None:
        """What came after the same streak before, as every fourth call of an accumulation does; or else the latest."""
        candidates = [self._successors.get(self._streak), *reversed(self._by_ending.values())]
        return next((program for program in candidates if program and program.passes_through(node)), None)

    def trim(self) -> bool:
        """Between calls. The planner still has its schedules, so a path that comes back needs no solver."""
        if too_many := len(self.paths.nodes) > max(_MAX_NODES, _KEPT_PATHS * self._longest):
            self.forget()
        return too_many

    def forget(self) -> None:
        self.paths.forget()
        self._by_ending, self._successors, self._streak = {}, {}, (None, 0)

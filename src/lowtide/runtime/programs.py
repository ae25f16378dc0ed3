"""The programs that a step has, and a guess at which one the present call will need."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import numpy as np

from lowtide.capture.paths import Paths
from lowtide.capture.trail import PLACE, Trail
from lowtide.core.graph import Phase
from lowtide.device.arena import trim_heap
from lowtide.planning.store import keep_latest
from lowtide.runtime.launches import Launches
from lowtide.runtime.program import Program

MAX_PROGRAMS = 32
_CACHES_BYTES, _PROGRAMS_BYTES = 34 * 2**20, 14 * 2**20
"""What all caches may take, and the programs among them. For a model so large that this would not serve a few calls,
it is what these need."""
_FEW_CALLS = 3
_MAX_UNPROVEN, _MAX_SEEN = 8, 4096
"""So many quick programs stay whose paths have come only once. Under routing or layer drop none comes again."""


class Programs:
    def __init__(self) -> None:
        self.paths = Paths()
        self.spill_memory: list[Any] = []
        """What one run's spill store leaves for the next. It goes back to the system with the step."""
        self._path_ends: dict[Program, Hashable] = {}  # the latest last
        self._streak: tuple[Hashable, int] = None, 0
        """The latest end of a path, and how often in a row it has come."""
        self._successors: dict[tuple[Hashable, int], Hashable] = {}
        self._home_count = 0
        self._recurs: dict[int, bool] = {}
        """By the hash of the end of a path."""
        self._tables_bytes = self._most_growth_bytes = 0
        """Of the sizes and the paths: what they took before the latest call, and the most that one call has added."""
        self.launches = Launches(self.paths)

    def find(
        self, path_end: Hashable, trail: Trail, sizes_bytes: np.ndarray, admits: Callable[[Program], bool]
    ) -> Program | None:
        """The fastest that suits, and whose tiles do. The trail may be that of a call that has not ended."""
        own = (program for program, each in self._path_ends.items() if each == path_end)
        own = (program for program in own if program.suits(sizes_bytes) and program.trail.begins_with(trail))
        return next(filter(admits, sorted(own, key=attrgetter("overhead", "promise_bytes"))), None)

    @property
    def needs_trials(self) -> bool:
        return any(program.tiles and program.tiles.exact for program in self._path_ends)

    def knows(self, path_end: Hashable) -> bool:
        return path_end in self._path_ends.values()

    def passes_through(self, trail: Trail) -> bool:
        return any(program.trail.begins_with(trail) for program in reversed(self._path_ends))

    def ends_as(self, program: Program, path_end: Hashable) -> bool:
        return self._path_ends.get(program) == path_end

    def difference(self, trail: Trail) -> str:
        """How this call differs from those that have programs, in words."""
        if not self._path_ends:
            return "the first call"
        shared = max(trail.shared_count(program.trail) for program in self._path_ends)
        if shared == len(trail):
            return "new sizes" if any(len(each.trail) == shared for each in self._path_ends) else "it ended elsewhere"
        if all(program.trail.codes[0] != trail.codes[0] for program in self._path_ends):
            return "it began with other weights, gradients or settings than earlier calls"
        place = self.paths.places[trail.rows[shared + 1, PLACE]]
        if place.phase is Phase.UPDATE:
            return "it first differed from earlier calls in the optimizer's update or state"
        where = place.module or ("{}:{}".format(*place.line) if place.line else "the step itself")
        return f"it first differed from earlier calls in {where}, in the {place.phase}"

    def note_run(self, path_end: Hashable, program: Program) -> None:
        if self._path_ends.pop(program, None) is None:
            self._path_ends = {
                old: end for old, end in self._path_ends.items() if end != path_end or not program.covers(old)
            }
        self._path_ends[program] = path_end
        previous, count = self._streak
        if path_end == previous:
            self._successors.pop(self._streak, None)
        else:
            self._successors[self._streak] = path_end
        self._streak = path_end, count + 1 if path_end == previous else 1
        keep_latest(self._recurs, hash(path_end), hash(path_end) in self._recurs, _MAX_SEEN)
        quick = (each for each in self._path_ends if each.origin.quick)
        unproven = [each for each in quick if not self._recurs.get(hash(self._path_ends[each]))]
        if len(unproven) > _MAX_UNPROVEN:
            del self._path_ends[unproven[0]]
        sizes_bytes = [each.size_bytes for each in self._path_ends]
        if len(sizes_bytes) > MAX_PROGRAMS or sum(sizes_bytes) > max(
            _PROGRAMS_BYTES, 3 * _FEW_CALLS * max(sizes_bytes)
        ):
            del self._path_ends[next(iter(self._path_ends))]
        if len(self._successors) > 4 * MAX_PROGRAMS:
            self._successors.clear()

    def note_homes(self, count: int) -> None:
        """No program knows of state that has gone home since it was made."""
        if count != self._home_count:
            self._path_ends, self._home_count = {}, count

    def drop(self, program: Program) -> None:
        self._path_ends.pop(program, None)

    def drop_above(self, budget_bytes: int) -> None:
        self._path_ends = {each: end for each, end in self._path_ends.items() if each.promise_bytes <= budget_bytes}

    def likeliest(self, trail: Trail, sizes_bytes: np.ndarray, admits: Callable[[Program], bool]) -> Program | None:
        """What came after the same streak before, as every fourth call of an accumulation does; or else the latest."""
        path_ends = [end for program, end in reversed(self._path_ends.items()) if program.trail.begins_with(trail)]
        if (expected := self._successors.get(self._streak)) in path_ends:
            path_ends.insert(0, expected)
        return next(
            filter(None, (self.find(end, trail, sizes_bytes, admits) for end in dict.fromkeys(path_ends))), None
        )

    def trim(self) -> None:
        """Between calls. The planner keeps the plans of its searches."""
        sizes_bytes, paths_bytes = self.paths.sizes.size_bytes, self.paths.size_bytes
        self._most_growth_bytes = max(self._most_growth_bytes, sizes_bytes + paths_bytes - self._tables_bytes)
        room_bytes = _CACHES_BYTES - min(_PROGRAMS_BYTES, sum(each.size_bytes for each in self._path_ends))
        if sizes_bytes + paths_bytes > max(room_bytes, _FEW_CALLS * self._most_growth_bytes):
            self.forget() if paths_bytes > sizes_bytes else self._forget_sizes()
            trim_heap()
        self._tables_bytes = self.paths.sizes.size_bytes + self.paths.size_bytes

    def _forget_sizes(self) -> None:
        self.paths.forget_sizes()
        self.launches = Launches(self.paths)

    def forget(self) -> None:
        self.paths.forget()
        self.launches = Launches(self.paths)
        self._path_ends, self._successors, self._streak = {}, {}, (None, 0)

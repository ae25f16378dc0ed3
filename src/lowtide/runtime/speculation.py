"""Runs the likeliest program behind a step's Python, while that is still issuing kernels.

If the Python leaves that program's path, the program is dropped, and the right one starts from the beginning. That is
sound because nothing that commits runs before the Python has ended; see `capture.dataflow`.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from lowtide.capture.segment import Segment
from lowtide.capture.tracker import NEVER
from lowtide.capture.undo import Applied
from lowtide.ir import switches
from lowtide.measure import trials
from lowtide.planning.tiling import tester_within
from lowtide.runtime.program import Program
from lowtide.runtime.programs import Programs
from lowtide.runtime.run import LAUNCH_EVERY, Run
from lowtide.runtime.table import END

_MAX_GUESSES = 3
"""Each wrong one costs the work that it has done."""


class Speculation:
    """For one segment. `make_room` is called before a guess takes its memory."""

    def __init__(self, programs: Programs, segment: Segment, make_room: Callable[[], None]) -> None:
        self._programs, self._segment, self._make_room = programs, segment, make_room
        self._run: Run | None = None
        self._guesses, self._known_sizes = 0, len(programs.paths.sizes.by_id)
        self.program: Program | None = None
        """The latest that has begun."""
        self.is_new = segment.declared.has_shards  # a gather cannot be taken back
        """Whether it is known that no program takes this path."""
        self._wake_at(LAUNCH_EVERY)

    def _wake_at(self, position: int) -> None:
        self.wakes_at = position
        self._segment.tracker.wake_at(position)

    def advance(self, applied: Applied, reading: bool) -> Sequence[torch.Tensor] | None:
        """As far as the latest node. For a read, its values, unless no known program leads there."""
        if self.is_new:
            return None
        trail, sizes_bytes = self._segment.trail, self._segment.sizes_bytes()
        if self._run and not (self._run.program.trail.begins_with(trail) and self._may_go_on(self._run, sizes_bytes)):
            self.stop()
        self.is_new = not self._run and not self._programs.passes_through(trail)
        # New sizes may need a trial of the tiles, and a program that had begun would have to make room for it.
        waits = not reading and len(self._programs.paths.sizes.by_id) > self._known_sizes
        may_guess = not self._run and self._guesses < _MAX_GUESSES and not (waits and self._programs.needs_trials)
        if may_guess and not self.is_new and (program := self._programs.likeliest(trail, sizes_bytes, self._admits)):
            self._guesses += 1
            self._make_room()
            self._run = self._start(program, applied)
        values = self._run.advance(len(trail), reading) if self._run else None
        self._wake_at(self._run.waits_for if self._run else NEVER)
        return values

    def known_program(self, path_end: Hashable, sizes_bytes: np.ndarray) -> Program | None:
        """For the whole segment. One that has begun is worth more than a snugger one."""
        trail, run = self._segment.trail, self._run
        is_right = run and self._programs.ends_as(run.program, path_end) and run.program.trail.begins_with(trail)
        if run and is_right and self._may_go_on(run, sizes_bytes):
            return run.program
        self.stop()
        return self._programs.find(path_end, trail, sizes_bytes, self._admits)

    def run_to_end(self, program: Program, applied: Applied) -> dict[int, torch.Tensor]:
        """The storages that it leaves, by number."""
        run = self._run = self._run or self._start(program, applied)
        run.advance(END)
        run.close()
        self._run = None
        return run.outputs

    def stop(self) -> None:
        if run := self._run:
            self._run = None
            run.close()
            if run.program.arena:
                run.program.arena.release()
            self._wake_at(self._segment.position + LAUNCH_EVERY)

    def _start(self, program: Program, applied: Applied) -> Run:
        programs, self.program = self._programs, program
        return Run(program, self._segment, applied, programs.launches, spill_memory=programs.spill_memory)

    def _may_go_on(self, run: Run, sizes_bytes: np.ndarray) -> bool:
        return run.program.has_room_for(sizes_bytes) and self._admits(run.program)

    def _admits(self, program: Program) -> bool:
        """No trial is made beside a running program."""
        segment = self._segment
        if not program.leaves_room(segment.rooms):
            return False
        if program.fusions and not program.fusions.admits(segment):
            return False
        if not program.tiles:
            return True
        tester = (lambda trial: bool(trials.seen(trial))) if self._run else tester_within(program.trial_bytes)
        with switches.switched(segment.switches):
            return program.tiles.admits(segment.collect_sizes(), tester)

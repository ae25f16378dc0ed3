"""Works out a value that the Python reads on a path with no program yet.

Only what the value needs is run, and nothing is kept for backward. If a step reads again and again, as a mixture of
experts does in each layer, the latest few results are kept, so that each read does not start from the beginning.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from lowtide import private
from lowtide.capture import trail
from lowtide.capture.interfaces import Use
from lowtide.capture.segment import Segment
from lowtide.capture.undo import Applied
from lowtide.core.account import Activity, charged
from lowtide.core.structure import Indices
from lowtide.ir import switches
from lowtide.ir.tensors import start_bytes_of, view_of
from lowtide.planning.graphs import graph_of
from lowtide.planning.planner import Planner
from lowtide.planning.quick.drafts import state_bytes
from lowtide.runtime.building import live_call, program_of, quick_program
from lowtide.runtime.launches import Launches
from lowtide.runtime.program import Program
from lowtide.runtime.run import Run
from lowtide.runtime.table import END

_LONG_NODES, _SMALL_BYTES = 16, 2**20
_KEPT_LARGEST = 4
"""What is kept between reads takes at most this many times the largest tensor so far, unless it is small."""


class _Kept(NamedTuple):
    tensor: torch.Tensor
    written_at: int


class Evaluator:
    def __init__(self, planner: Planner, launches: Launches) -> None:
        self._planner, self._launches = planner, launches
        self._kept: dict[int, _Kept] = {}
        self._long_reads = self._largest_bytes = 0
        self._state_bytes: int | None = None
        self.program: Program | None = None
        """That of the latest read."""

    def forget(self) -> None:
        self._kept = {}

    def at_hand(self, segment: Segment, used: Sequence[Use]) -> Sequence[torch.Tensor] | None:
        """The values, if no kernel has to run for them."""
        found = []
        for number, layout, *_ in used:
            kept, written_at = self._kept.get(number), segment.tracker.written_at(number)
            if kept and kept.written_at == written_at:
                found.append(view_of(kept.tensor, layout))
            elif not written_at and (base := segment.collect_outside().get(number)) is not None:
                found.append(view_of(base, layout, start_bytes_of(base)))
            else:
                return None
        return found

    def values_for(self, segment: Segment, applied: Applied) -> Sequence[torch.Tensor]:
        """For the read that is the segment's latest node."""
        with charged(Activity.PLANNING), switches.switched(segment.switches):
            program, wanted = self._program(segment)
        self.program = program
        # It allocates from the system, so the pages of an earlier call's plan must not stay beside it.
        if program.trial_bytes > _SMALL_BYTES and (arena := program.device.arena()):
            arena.release()
        run = Run(program, segment, applied, self._launches, {n: kept.tensor for n, kept in self._kept.items()})
        try:
            values = run.advance(segment.position, reading=True)
            run.advance(END)
        finally:
            run.close()
        assert values is not None
        written_at = segment.flow.written_at
        made = {n: _Kept(tensor, int(written_at[n])) for n, tensor in run.outputs.items() if tensor is not None}
        self._kept = {number: kept for number, kept in (self._kept | made).items() if number in wanted}
        return values

    def _program(self, segment: Segment) -> tuple[Program, set[int]]:
        """With the storages that are worth keeping."""
        flow, position = segment.flow, segment.position
        known = np.zeros(len(flow.makers), np.bool_)
        known[[n for n, kept in self._kept.items() if kept.written_at == flow.written_at[n]]] = True
        positions = np.append(flow.needed_for(segment.trail.operands(position), known), position).astype(np.int32)
        self._kept = {number: kept for number, kept in self._kept.items() if known[number]}
        self._long_reads += len(positions) > _LONG_NODES
        wanted = self._worth_keeping(segment, positions)
        self._state_bytes = state_bytes(segment) if self._state_bytes is None else self._state_bytes
        used = set((segment.trail.codes_of(positions) // trail.ROLES).tolist()) if self._kept else set()
        idle_bytes = sum(private.storage_of(kept.tensor).nbytes() for n, kept in self._kept.items() if n not in used)
        if quick := self._planner.quick.plan_for_value(segment, positions, wanted, self._state_bytes + idle_bytes):
            return quick_program(segment, self._launches, "a value", quick), wanted
        graph, links = graph_of(segment, segment.nodes(positions), wanted, "a value")
        planned = self._planner.plan_for_value(graph, live_call(segment, graph, links))
        return program_of(segment, graph, planned, links, self._launches), wanted

    def _worth_keeping(self, segment: Segment, positions: Indices) -> set[int]:
        """The latest that the Python still has, if they will then have their present content."""
        flow, sizes_bytes = segment.flow, segment.sizes_bytes()
        is_run = np.zeros(len(flow.facts), np.bool_)
        is_run[positions] = True
        is_candidate = is_run[flow.makers] & (is_run[flow.written_at] | (flow.written_at == 0))
        is_candidate[list(self._kept)] = True
        self._largest_bytes = max(self._largest_bytes, int(sizes_bytes[is_candidate].max(initial=0)))
        room_bytes = max(_KEPT_LARGEST * self._largest_bytes * (self._long_reads > 1), _SMALL_BYTES // 4)
        alive = np.array(segment.tracker.alive()[::-1], np.int32)
        alive = alive[is_candidate[alive]]
        return set(alive[np.cumsum(sizes_bytes[alive]) <= room_bytes].tolist())

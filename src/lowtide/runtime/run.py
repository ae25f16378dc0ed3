"""One execution of a program: how far it may go, and what its source calls for its rarer work."""

import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from lowtide import private
from lowtide.capture import patches
from lowtide.capture.segment import Segment
from lowtide.capture.undo import Applied
from lowtide.ir import scratch, switches
from lowtide.ir.calls import Layout, Named
from lowtide.ir.tensors import tensor_in
from lowtide.runtime.instructions import END, Handover
from lowtide.runtime.program import Program
from lowtide.runtime.state import StateMover
from lowtide.runtime.updates import by_rows


class Run:
    def __init__(
        self,
        program: Program,
        segment: Segment,
        applied: Applied,
        given: dict[int, torch.Tensor] | None = None,
        spill_memory: list[Any] | None = None,
    ) -> None:
        """`given` are values that an earlier run has left, by storage number."""
        self.program, self._segment, self._applied, self._arena = program, segment, applied, program.arena
        self.store = program.device.spill_store(program.spill_bytes, spill_memory)
        self.state = StateMover(segment, program.links, self.store, self._arena)
        self.waits_for = 0
        self.outputs: dict[int, torch.Tensor] = {}
        self._numbers = dict(program.coefficients)
        self._outside = segment.outside if given is None else segment.collect_outside() | given
        self._steps = program.function(self, self._outside, self._numbers, segment.collect_sizes())
        self._switches = segment.switches
        self._generators: dict[torch.device, torch.Generator] = {}
        self._in_flight: dict[int, tuple[Any, torch.Tensor]] = {}
        if self._arena:
            with self._on_own_stream():
                self.arena_address = self._arena.reserve(program.arena_bytes)
            if self._arena.has_pages:
                self._arena.release(program.carried_bytes)  # another plan may have left more

    def advance(self, issued: int, sizes_bytes: np.ndarray, reading: bool = False) -> Sequence[torch.Tensor] | None:
        """Run all that these nodes allow. With `reading`, stop at the last of them, and return its operands."""
        segment = self._segment
        segment.collect_outside()
        segment.collect_sizes()
        self.program.scripts.resize(sizes_bytes)
        self._numbers.update(segment.coefficients)
        theirs, grad = switches.current(), torch.is_grad_enabled()
        self._switched = theirs != self._switches
        try:
            normal_mode = torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING
            with self._on_own_stream(), normal_mode, private.bare_dispatch():
                private.set_grad_enabled(False)
                private.show_to_profiler(True)
                if self._switched:
                    switches.set_all(self._switches)
                return self._resume(issued, reading)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the step's temporaries
            self.close()
            raise
        finally:
            private.set_grad_enabled(grad)
            private.show_to_profiler(not patches.is_following())
            if self._switched:
                switches.set_all(theirs)

    def _on_own_stream(self) -> AbstractContextManager[Any]:
        stream = self._segment.stream
        return _NOTHING if stream is None or torch.cuda.current_stream() == stream else torch.cuda.stream(stream)

    def _resume(self, issued: int, reading: bool) -> Sequence[torch.Tensor] | None:
        while self.waits_for <= issued:
            try:
                found = next(self._steps)
            except StopIteration as ended:
                self.outputs, self.waits_for = ended.value, END + 1
                for started_at in list(self._in_flight):  # the segment has ended in the middle of a backward
                    self.wait_for_collective(started_at)
                break
            if not isinstance(found, Handover):
                self.waits_for = found
            elif reading and found.position == issued:
                self.waits_for = issued + 1
                return found.tensors
            del found
        return None

    def close(self) -> None:
        """Wherever it stands: free its temporaries, and make all state whole."""
        if self._arena:
            self._arena.arm(None)
        self._steps.close()
        self._in_flight.clear()
        if self._arena and not self._arena.has_pages:
            with self._on_own_stream():
                self._arena.release()
        self.state.bring_home()
        self.store.close()  # not if that has failed: the store then has the only copy, and the caller tries again

    def switch(self, changes: Named) -> None:
        self._switches, self._switched = switches.changed(self._segment.switches, changes), True
        switches.set_all(self._switches)

    def commit(self) -> None:
        self._applied.commit(self.program.update_count)

    def first_write(self, position: int, tensors: Sequence[torch.Tensor]) -> bool:
        if position in self._applied.writes:
            return False
        made, tracker = self._applied.made, self._segment.tracker
        self._applied.keep(
            *[t for t in tensors if not made or private.storage_address(tracker.in_owner(t)) not in made]
        )
        self._applied.writes.add(position)
        return True

    def running_statistics(
        self, position: int, *tensors: torch.Tensor, needed: bool = False
    ) -> Sequence[torch.Tensor | None]:
        if self.first_write(position, tensors):
            return tensors
        # A GPU's library may take another kernel if there are none.
        return [tensor.clone() if needed or self.program.device.asynchronous else None for tensor in tensors]

    def generator(self, position: int) -> torch.Generator:
        draw = self._segment.payloads[position]
        if (device := draw.generator.device) not in self._generators:
            self._generators[device] = torch.Generator(device)
        self._generators[device].set_state(draw.state)
        return self._generators[device]

    def as_default_generator(self, position: int) -> AbstractContextManager[None]:
        return scratch.as_default(self.generator(position))

    def has_released(self, numbers: Sequence[int]) -> bool:
        if is_released := set(numbers).isdisjoint([*self._segment.tracker.alive(), *self._segment.outside]):
            self._applied.release_dropped()
        return is_released

    def update(
        self, position: int, members: Sequence[Any], tensors: Named, script: Any, room: tuple[int, int], rows: int
    ) -> None:
        update, entries = self._segment.payloads[position], self.program.nodes[position].state
        outside = self._segment.outside
        own = [(update.state_for(at, entries[at], outside), parameter, gradient) for at, parameter, gradient in members]
        making = [
            (at, state) for (at, _, _), (state, _, _) in zip(members, own, strict=True) if entries[at] and not state
        ]
        if self._arena and making:
            # A first update makes state, in the very same sizes. Its temporaries come from the system.
            self._arena.release(*room)
            script = None
        self._applied.updates_begun += len(members)
        for piece in by_rows(*own[0], rows) if rows else [own]:
            if self._arena:
                self._arena.arm(script)
            update.apply(piece, tensors)
            if self._arena:
                self._arena.arm(None)
        for at, state in making:
            update.keep_promise(at, state, self._segment.tracker)
        self._applied.updates += len(members)

    def fetch(self, value: int, layout: Layout) -> torch.Tensor:
        storage = private.storage_of(torch.empty(self.store.size_bytes(value), dtype=torch.uint8, device=layout.device))
        self.store.read(value, storage)
        return tensor_in(storage, layout)

    def start_collective(self, position: int, tensor: torch.Tensor) -> None:
        alias = tensor.detach()
        self._in_flight[position] = self._segment.payloads[position](alias), alias

    def wait_for_collective(self, started_at: int) -> None:
        if started_at not in self._in_flight:
            return
        work, alias = self._in_flight.pop(started_at)
        if work is not None:
            work.wait()
        # The backend's thread lets go of it a moment later, when the plan may already need those bytes.
        alias.set_()  # type: ignore[call-overload]


_NOTHING = nullcontext()

"""One execution of a program: how far it may go, and the instructions that need Python."""

import ctypes
import linecache
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from lowtide import private
from lowtide.capture import patches
from lowtide.capture.segment import Segment
from lowtide.capture.undo import Applied
from lowtide.core.account import Activity, charged
from lowtide.core.graph import COLLECTIVE, WAIT
from lowtide.core.structure import NONE
from lowtide.device.arena import Script
from lowtide.device.spill import SpillStore
from lowtide.distributed.turns import Stage
from lowtide.ir import batch_norm, scratch, switches
from lowtide.ir.calls import READ, Named
from lowtide.ir.gather import filled_by
from lowtide.runtime import table as to
from lowtide.runtime.frames import new_frame
from lowtide.runtime.homes import HomeMover
from lowtide.runtime.kernels import run_kernel
from lowtide.runtime.launches import Launches
from lowtide.runtime.pieces import by_rows, looked_up
from lowtide.runtime.program import Program
from lowtide.runtime.state import StateMover
from lowtide.runtime.table import END, Special

LAUNCH_EVERY = 64
"""A running plan is first resumed after this many nodes. Each resumption costs as much as tens of small kernels."""
_LAUNCH_GROWTH = {False: 3.0, True: 0.25}
"""Later it waits for this share more nodes. That is less on an asynchronous device, whose queue must not run dry."""
_USUAL, _NOTHING = Special(), nullcontext()


class Run:
    def __init__(
        self,
        program: Program,
        segment: Segment,
        applied: Applied,
        launches: Launches,
        given: dict[int, torch.Tensor] | None = None,
        spill_memory: list[Any] | None = None,
    ) -> None:
        """`given` are values that an earlier run has left, by storage number."""
        self.program, self._segment, self._applied, self._arena = program, segment, applied, program.arena
        self._table, self._launches = program.table, launches
        self.store = SpillStore(program.device, program.spill_bytes, spill_memory)
        self.state = StateMover(segment, program.origin.links, self.store, self._arena)
        self.waits_for = self._next = 0
        self.outputs: dict[int, torch.Tensor] = {}
        self.statistics: dict[int, batch_norm.Statistics] = {}
        self._frame, self._untaken = new_frame(self._table, launches, self._arena), dict(self._table.taken)
        self._run, self._operands, self._finish = self._frame.run, self._frame.operands, self._frame.finish
        for number in self._untaken.keys() & (given or {}).keys():
            assert given
            self._frame.assign([self._untaken.pop(number)], [given[number]], number in segment.collect_outside())
        self.homes = HomeMover(program, segment, self.store, self._frame.assign)
        self._written: set[int] = set()
        self._switches = segment.switches
        self._generators: dict[torch.device, torch.Generator] = {}
        self._in_flight: dict[int, tuple[Any, torch.Tensor]] = {}
        self._bases: dict[int, list[torch.Tensor | None]] = {}
        if segment.turns and (program.turns or program.update_count):
            segment.turns.agree(
                Stage.REDUCES if program.collectives else Stage.GATHERS, program.turns, program.collectives
            )
        if self._arena:
            with self._on_own_stream():
                self.arena_address = self._arena.reserve(program.arena_bytes)
            if self._arena.has_pages:
                self._arena.release(program.carried_bytes)  # another plan may have left more

    def advance(self, issued: int, reading: bool = False) -> Sequence[torch.Tensor] | None:
        """Run all that these nodes allow. With `reading`, stop at the last of them, and return its operands."""
        theirs, grad, self._running = switches.current(), torch.is_grad_enabled(), NONE
        self._switched, self.homes.has_ended = theirs != self._switches, issued == END
        try:
            normal_mode = torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING
            with charged(Activity.RUNNING), self._on_own_stream(), normal_mode, private.bare_dispatch():
                private.set_grad_enabled(False)
                self._prepare()
                private.show_to_profiler(True)
                if self._switched:
                    switches.set_all(self._switches)
                if not (turns := self._segment.turns):
                    return self._resume(issued, reading)
                with filled_by(turns.fill):
                    return self._resume(issued, reading)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the step's temporaries
            self._name_operator(error)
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

    def _prepare(self) -> None:
        private.show_to_profiler(False)
        self._table.bind(self._segment.trail, self._launches)
        outside = self._segment.collect_outside()
        if numbers := self._untaken.keys() & outside.keys():
            self._frame.assign(list(map(self._untaken.pop, numbers)), list(map(outside.__getitem__, numbers)), True)

    def _resume(self, issued: int, reading: bool) -> Sequence[torch.Tensor] | None:
        table, count = self._table, len(self._table.choices)
        self._running = count
        while (at := self._run(self._next, issued)) < count:
            self._next, special = at, table.specials.get(at, _USUAL)
            if (position := int(table.rows[at, to.NEEDS])) > issued:
                more = max(LAUNCH_EVERY, int(position * _LAUNCH_GROWTH[self.program.device.asynchronous]))
                self.waits_for = position - 1 + more
                return None
            self._do(special.before)
            if special.release and not self.has_released(special.release.numbers) and issued != END:
                self.waits_for = END
                return None
            if reading and table.positions[at] == issued and table.templates[table.choices[at]].target == READ:
                self.waits_for = issued + 1
                return self._operands(at)
            made = self._operate(at, special) if table.choices[at] != NONE else []
            self._do(special.after)
            self._finish(at, made)
            self._next = at + 1
            del made
        self._next, self.waits_for = count, END
        if self._segment.turns:
            self._segment.turns.lend()
        if issued == END:
            self.outputs = dict(zip(table.outputs, self._frame.tensors(list(table.outputs.values())), strict=True))
            self.outputs |= {int(self.program.numbers[at]): home for at, home in self.homes.made.items()}
            for started_at in list(self._in_flight):  # the segment has ended in the middle of a backward
                self.wait_for_collective(started_at)
        return None

    def _operate(self, at: int, special: Special) -> list[Any]:
        table, launch = self._table, self._launches.by_id[self._table.launch_ids[at]]
        template, position, row = launch.template, int(table.positions[at]), int(table.rows[at, to.SCRIPT])
        script = None if row == NONE else ctypes.c_void_p(table.scripts_address + row * table.scripts.strides[0])
        if template.is_kernel:
            positions = position, *table.other_positions.get(at, ())
            operands = self._operands(at)
            if special.streams:
                operands[:2] = looked_up(*operands[:2])
            return run_kernel(self, launch, special, operands, positions, script, table.conforms[at])
        if template.members:
            operands, count = self._operands(at), 2 * len(template.members)
            members = list(zip(template.members, operands[:count:2], operands[1:count:2], strict=True))
            tensors = tuple(zip(template.tensor_names, operands[count:], strict=True))
            self.update(position, members, tensors, script, special.workspace, template.rows)
        elif template.target == WAIT:
            self.wait_for_collective(special.started_at)
        elif template.target.startswith(COLLECTIVE):
            self.start_collective(position, *self._operands(at))
        return []

    def _do(self, chores: Sequence[to.Chore]) -> None:
        for chore in chores:
            match chore:
                case to.ReleasePages() if self._arena:
                    self._arena.release(*chore)
                case to.Switch(changes):
                    self.switch(changes)
                case to.Commit():
                    self.commit()
                case to.Settle(value):
                    self.store.settle(value)
                case to.MoveState(verb, arguments):
                    getattr(self.state, verb)(*arguments)
                case to.MoveHome(verb, arguments):
                    getattr(self.homes, verb)(*arguments)
                case to.House(storage, value, variable):
                    self.homes.house(storage, value, *self._frame.tensors([variable]))
                case to.Transfer(True, value, variable):
                    self.store.write(value, private.storage_of(*self._frame.tensors([variable])))
                case to.Transfer(False, value, variable, offset):
                    self._frame.assign([variable], [self._fetched(value, offset)], False)

    def _name_operator(self, error: BaseException) -> None:
        table, at = self._table, self._frame.stopped_at()
        if isinstance(error, Exception) and at < self._running and table.choices[at] != NONE:
            _, module, line, _ = self.program.place_at(int(table.positions[at]))
            note = f"lowtide: this is from {table.templates[table.choices[at]].target}{f' in {module}' * bool(module)}"
            if line:
                note += f", which the step issued at {line[0]}:{line[1]} (`{linecache.getline(*line).strip()}`)"
            error.add_note(note)

    def close(self) -> None:
        """Wherever it stands: free its temporaries, and make all state whole."""
        with self._on_own_stream(), private.bare_dispatch():
            with suppress(OSError):  # what it was for is dropped, or is done again below
                self.store.settle_all()
            self.homes.close()
        self.free()
        self._in_flight.clear()
        if self._arena and not self._arena.has_pages:
            with self._on_own_stream():
                self._arena.release()
        self.state.bring_back()
        self.store.close()  # not if that has failed: the store then has the only copy, and the caller tries again

    def free(self) -> None:
        self.arm(None)
        self._frame.clear()
        self.statistics, self._bases = {}, {}

    def arm(self, script: ctypes.c_void_p | None) -> None:
        if self._arena:
            self._arena.arm(script)

    def switch(self, changes: Named) -> None:
        self._switches, self._switched = switches.changed(self._segment.switches, changes), True
        switches.set_all(self._switches)

    def commit(self) -> None:
        self._applied.commit(self.program.update_count)

    def first_write(self, position: int, tensors: Sequence[torch.Tensor]) -> bool:
        if position in self._applied.writes and position not in self._written:
            return False
        made, tracker, tensors = self._applied.made, self._segment.tracker, self.homes.in_original(tensors)
        self._applied.keep(
            *[t for t in tensors if not made or private.storage_address(tracker.in_owner(t)) not in made]
        )
        self._applied.writes.add(position)
        self._written.add(position)
        return True

    def running_statistics(
        self, position: int, tensors: Sequence[torch.Tensor], needed: bool
    ) -> Sequence[torch.Tensor | None]:
        if position not in self._written and self.first_write(position, tensors):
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
        update, entries = self._segment.payloads[position], self.program.form_at(position).state
        if update.promises is not None and position not in self._bases:
            self._bases[position] = list(map(self._segment.outside.get, self.program.trail.operands(position)))
        bases = self._bases.get(position, ())
        own = [(update.state_for(at, entries[at], bases), parameter, gradient) for at, parameter, gradient in members]
        if self.program.origin.residents:
            pairs = zip(members, own, strict=True)
            own = [(self.homes.in_copies(update, at, state), *rest) for (at, _, _), (state, *rest) in pairs]
        is_streamed = bool(rows) and self.homes.streams(update, members[0][0], *own[0][1:])
        making = [
            (at, state) for (at, _, _), (state, _, _) in zip(members, own, strict=True) if entries[at] and not state
        ]
        if self._arena and (making or is_streamed):
            # A first update makes state, in the very same sizes. Its temporaries come from the system.
            self._arena.release(*room)
            script = None
        self._applied.updates_begun += len(members)
        for piece in by_rows(*own[0], rows, self.homes.streams(update, members[0][0])) if rows else [own]:
            self.arm(script)
            update.apply(piece, tensors)
            self.arm(None)
            del piece
        for at, state in making:
            self.homes.house_state(update, at, state)
            update.keep_promise(at, state, self._segment.tracker)
        self._applied.updates += len(members)

    def _fetched(self, value: int, offset: int) -> torch.Tensor:
        script = Script([(size_bytes := self.store.size_bytes(value), offset)])
        self.arm(None if offset == NONE else script.address)
        tensor = torch.empty(size_bytes, dtype=torch.uint8, device=self.program.device.place)
        self.arm(None)
        self.store.read(value, private.storage_of(tensor))
        return tensor

    def start_collective(self, position: int, tensor: torch.Tensor) -> None:
        start = partial(self._segment.payloads[position], alias := tensor.detach())
        self._in_flight[position] = self._segment.turns.reduce(start) if self._segment.turns else start(), alias

    def wait_for_collective(self, started_at: int) -> None:
        if started_at not in self._in_flight:
            return
        work, alias = self._in_flight.pop(started_at)
        if work is not None:
            work.wait()
        # The backend's thread lets go of it a moment later, when the plan may already need those bytes.
        alias.set_()  # type: ignore[call-overload]

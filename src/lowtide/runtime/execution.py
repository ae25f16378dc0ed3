"""One call of a step: its Python runs under a follower, each segment gets a program, and a failure is undone."""

import math
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from lowtide import private
from lowtide.capture.call import FollowedCall
from lowtide.capture.frames import user_line
from lowtide.capture.interfaces import Use
from lowtide.capture.residence import count_at_home
from lowtide.capture.rollback import explain
from lowtide.capture.segment import Purpose, Segment
from lowtide.capture.state import ModulesAndOptimizers
from lowtide.core.account import Activity, charged
from lowtide.core.budget import Budget
from lowtide.core.errors import BudgetError, CaptureError, LowtideError
from lowtide.device import homes
from lowtide.device.find import require_device
from lowtide.device.interface import is_out_of_memory
from lowtide.distributed import fsdp
from lowtide.distributed.agreement import Agreement
from lowtide.distributed.replicas import Replicas
from lowtide.distributed.shards import Shards
from lowtide.distributed.turns import Stage, Turns
from lowtide.measure import allocations
from lowtide.planning.automatic import lower_budget
from lowtide.planning.planner import CallPart, Planner
from lowtide.planning.profiler import LayoutSurprise
from lowtide.runtime import history
from lowtide.runtime.building import quick_program, searched_program
from lowtide.runtime.graphed import Graphed
from lowtide.runtime.program import Program
from lowtide.runtime.programs import Programs
from lowtide.runtime.speculation import Speculation
from lowtide.runtime.values import Evaluator

_T = TypeVar("_T")
_MOST_SHORTAGES = 8
"""How often one call may run out of memory."""


@dataclass(frozen=True)
class CallTerms:
    name: str = ""
    continues: bool = False
    """It is a later part of the step that the call before it began."""
    in_lockstep: bool = False
    """The ranks wait for each other after it in any case, so each must hear of a refusal within it."""
    observer: Callable[[Segment, Program], None] | None = None
    """It sees each segment that has a program, before that runs."""


class Execution(FollowedCall):
    def __init__(
        self,
        state: ModulesAndOptimizers,
        programs: Programs,
        planner: Planner,
        purpose: Purpose,
        agreement: Agreement,
        terms: CallTerms,
        arguments: object,
        sharded_count: int,
    ) -> None:
        self._terms, self._name, self._continues = terms, terms.name, terms.continues
        self._programs, self._planner, self._agreement = programs, planner, agreement
        self.ran: list[tuple[Program, np.ndarray]] = []
        """For each segment so far, its program and its sizes."""
        self._partial_line, self._shortages = "", 0
        # A replay has no Python that could look at a tensor, so only a spill must know who else can.
        judged = arguments if purpose is Purpose.RUN or planner.options.spill or homes.are_in_use() else None
        self._sharded_count = sharded_count
        """How many modules were sharded when the step was made."""
        self.shards: Shards | None = None
        self._turns: Turns | None = None
        super().__init__(state, programs.paths, purpose, planner.profiler.max_operator_bytes, math.inf, judged)

    def begin_segment(self, carried: Sequence[torch.Tensor]) -> None:
        super().begin_segment(carried)
        self._programs.note_homes(count_at_home(self.declared))
        if self.declared.has_shards:
            self.shards = self.shards or self._new_shards()
            self.segment.ahead_bytes = self.shards.ahead_bytes(self._planner.budget) * self._planner.has_room_ahead
            self.segment.turns = self._turns = self._turns or Turns(self.shards.sources, self._agreement)
            self.shards.begin_segment()
        self._evaluator = Evaluator(self._planner, self._programs.launches)
        self._speculation = Speculation(self._programs, self.segment, self._evaluator.forget)

    def _new_shards(self) -> Shards:
        if len(states := fsdp.states_in(self.declared.modules)) != self._sharded_count:
            raise CaptureError("fully_shard was applied after lowtide.optimize. Shard the model first")
        return Shards(self, states)

    def call(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        before_run: Callable[[Program, Any], None] | None = None,
    ) -> Any:
        """`before_run` sees the program and the result, while its tensors are still pending."""
        with self.undone_on_failure():
            try:
                with self.shards.standing_in() if self.shards else nullcontext():
                    more = self.shards.replacements() if self.shards else ()
                    result = self.follow(function, args, kwargs, Replicas(self), more)
            except Exception as error:
                if self.follower.failure is None and not isinstance(error, CaptureError):
                    self._finish_after(error)
                raise
            with self.follower.own_work():
                program = self._program(self._part(CallPart.WHOLE), result)
                if before_run and program:
                    before_run(program, result)
                programs = [program, *(each for each, _ in self.ran)]  # ranks may differ in where segments end
                if self._terms.in_lockstep and not self._turns and not any(x and x.collectives for x in programs):
                    self._agreement.agree("")
                self._finish(program)
                if self._turns:
                    self._turns.agree(Stage.MEETS)
        return result

    def _part(self, if_first: CallPart) -> CallPart:
        return CallPart.LATER if self.ran or self._continues else if_first

    def _finish_after(self, error: Exception) -> None:
        """The step's own exception. In eager all that it had issued would have run."""
        if self._planner.budget != Budget():
            traceback.clear_frames(error.__traceback__)  # their tensors would all have to be kept
        try:
            with self.follower.own_work():
                self._finish(self._program(CallPart.LATER, None))
            self.completed = True
        except LowtideError as refusal:
            error.add_note(f"lowtide could not run what the step had done before this error: {refusal}")

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        self.completed = False
        try:
            yield
        except BaseException as error:
            if isinstance(error, BudgetError) and self._partial_line:
                where = self._partial_line
                error.add(f"The whole step may need much more: that is only as far as {where}, which needs values.")
            if isinstance(error, LowtideError):
                error.may_have_updated = self.checkpoint.may_have_updated
            if not self.completed:
                if self.shards and not self.checkpoint.may_have_updated:
                    self.shards.undo()
                explain(error, self.undo(), python_ran=self.replicas is not None and not self._planner.options.trains)
            if isinstance(error, LayoutSurprise):
                self._programs.forget()
            raise
        finally:
            self._evaluator.forget()
            if self.shards:
                self.shards.close()
            self.shards = self._turns = None
            self.close()

    def launch(self) -> None:
        if self.segment.position >= self._speculation.wakes_at:
            self._advance(reading=False)

    def _advance(self, reading: bool) -> Sequence[torch.Tensor] | None:
        with self._failing():
            self.require_unchanged()
            with self._lowering_budget(lambda: self._speculation.program):
                return self._speculation.advance(self.checkpoint.applied, reading)
            return None

    @contextmanager
    def _lowering_budget(self, running: Callable[[], Program | None]) -> Iterator[None]:
        """Under "auto", if a plan runs out of memory and can still be dropped, this lowers the budget and goes on."""
        try:
            yield
        except Exception as error:
            is_undecided = self.follower.purpose is Purpose.RUN and not (
                self.checkpoint.applied.has_committed or self.shards
            )
            if not (self._planner.options.auto and is_undecided and is_out_of_memory(error) and (failed := running())):
                raise
            if failed.promise_bytes > self._planner.limit_bytes or self._shortages == _MOST_SHORTAGES:
                raise
            self._shortages += 1
            self.stop()
            self._evaluator.forget()
            peak_bytes = failed.promise_bytes
            lower_budget(self._planner, self.declared, failed.device, peak_bytes, peak_bytes - failed.trial_bytes)
            self._programs.drop_above(self._planner.limit_bytes)

    def values_for(self, used: Sequence[Use]) -> Sequence[torch.Tensor]:
        if not self._speculation.is_new and (values := self._advance(reading=True)) is not None:
            return values
        self.stop()
        self._meet_new_work()
        with self._failing():
            self.require_unchanged()
            values = self._evaluator.at_hand(self.segment, used)
            while values is None:
                with self._lowering_budget(lambda: self._evaluator.program):
                    evaluate = partial(self._evaluator.values_for, self.segment, self.checkpoint.applied)
                    values = self._with_room_if_it_fits(evaluate)
                self._programs.note_homes(count_at_home(self.declared))
            return values

    def _with_room_if_it_fits(self, plan: Callable[[], _T]) -> _T:
        """The room for gathers that begin ahead only saves time, so it is never the cause of a refusal."""
        try:
            return plan()
        except BudgetError as error:
            if not self.segment.ahead_bytes or error.is_from_another_rank:
                raise
        self.segment.ahead_bytes = 0
        found = plan()
        self._planner.has_room_ahead = False
        return found

    def _meet_new_work(self) -> None:
        """No plan is known for this call, so it may be refused. Measuring needs the room of dropped gradients."""
        budget = self._planner.budget
        if budget.size_bytes or budget.share:
            self.checkpoint.applied.may_be_refused = True
            self.checkpoint.applied.release_dropped()

    def before_writing(self, tensors: Sequence[torch.Tensor]) -> None:
        if tensors and not self._programs.passes_through(self.segment.trail):
            self._meet_new_work()
        super().before_writing(tensors)

    def before_collective(self) -> None:
        """A trainer's ranks all make the same ones, and one that has refused would never come to this."""
        if self._turns or self._planner.options.trains:
            with self._failing():
                self._turns.agree(Stage.MEETS) if self._turns else self._agreement.agree("")

    def measured(self, run: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
        return allocations.with_workspace_bytes(run, require_device(str(device)))

    def stop(self) -> None:
        self._speculation.stop()

    def end_segment(self) -> None:
        segment, applied = self.segment, self.checkpoint.applied
        if not segment.position:
            return
        with self._failing():
            program, tracker = self._program(self._part(CallPart.FIRST), None), segment.tracker
            assert program
            if not program.update_count:
                self._keep_commits(program)
            self._finish(program)
            applied.end_segment(tracker)
            made = self._storages(program.table.outputs)
            watched = self._storages({number for number in segment.watched() if number >= segment.declared_count})
            applied.made.update(map(private.address_of, made))
            for held in (segment.outside, segment.snapshots, segment.payloads, tracker):
                held.clear()
            self.begin_segment([tracker.tensor_on(each) for each in (*watched, *made) if private.tensor_count(each)])
            del made, watched
            applied.release_dropped()
            if not self.checkpoint.can_be_restored:
                self.renew_checkpoint(user_line())
                self.checkpoint.applied.may_be_refused = applied.may_be_refused

    def _storages(self, numbers: Collection[int]) -> list[torch.UntypedStorage]:
        return [private.storage_of(whole) for number in sorted(numbers) for whole in self.segment.tracker.whole(number)]

    def _keep_commits(self, program: Program) -> None:
        """So that a refusal of a later segment can take this one back too."""
        tracker, applied = self.segment.tracker, self.checkpoint.applied
        wholes = [whole for number in program.committed.tolist() for whole in tracker.whole(number)]
        wholes = [whole for whole in wholes if private.storage_address(whole) not in applied.made]
        if any(tracker.status(whole).hollow for whole in wholes):
            self.stop()
        applied.keep(*map(tracker.in_holder, wholes))
        applied.keeps_commits = True

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """An error in here ends the call, even if the step's own code catches it."""
        try:
            yield
        except BaseException as error:
            self.follower.failure, self._partial_line = error, user_line()
            raise

    def _path_end(self) -> Hashable:
        return (
            hash(self.segment.trail.codes.tobytes()),
            tuple(self.segment.tracker.alive()),
            self.declared.state_count(),
        )

    def _program(self, part: CallPart, result: Any) -> Program | None:
        """For the segment as it stands. None if there is nothing to run."""
        segment = self.segment
        if not segment.position and (self.ran or part is CallPart.LATER):
            return None
        if self.shards:
            self.shards.require_lendable()
        self._sizes_bytes = segment.sizes_bytes()
        if self._planner.budget != Budget() and not self._programs.knows(self._path_end()):
            history.release(result, segment.tracker)
        self._last_path_end = self._path_end()
        program = self._known_or_new_program(part, self._agreement)
        if self._terms.observer:
            with charged(Activity.PLANNING):
                self._terms.observer(segment, program)
        if program.collectives and not self._turns:
            self._agreement.agree(program.collectives)
        return program

    def _known_or_new_program(self, part: CallPart, ranks: Agreement) -> Program:
        path_end = self._last_path_end
        program = self._speculation.known_program(path_end, self._sizes_bytes)
        self._evaluator.forget()
        if not program or self._has_earned_search(program, path_end):
            self.stop()
            self._meet_new_work()
            with charged(Activity.PLANNING):
                program = self._with_room_if_it_fits(partial(self._new_program, part, path_end, program, ranks))
            self._programs.note_homes(count_at_home(self.declared))
            if self._continues and self._planner.budget_bytes:  # the next step would have to fault these pages in again
                program.carried_bytes = max(program.carried_bytes, self._planner.budget_bytes - program.promise_bytes)
        return program

    def _has_earned_search(self, program: Program, path_end: Hashable) -> bool:
        if not program.saving_s:
            return False
        self._planner.quick.payoff.note_call(hash(path_end), program.saving_s)
        return self._planner.quick.payoff.pays(hash(path_end), len(program.trail), program.saving_s)

    def _new_program(self, part: CallPart, path_end: Hashable, known: Program | None, ranks: Agreement) -> Program:
        """`known` is a quick one that has earned a search."""
        segment, planner, launches = self.segment, self._planner, self._programs.launches
        planner.expect(segment)
        difference = "a search now pays for itself" if known else self._programs.difference(segment.trail)
        if not known and (quick := planner.quick.plan(segment, hash(path_end), self._name, difference)):
            return quick_program(segment, launches, self._name, quick, planner.quick.saving_s(quick))
        planner.quick.payoff.note_visit(hash(path_end))
        if not known:
            return searched_program(segment, self._name, part, planner, ranks, launches, difference)
        known.saving_s = 0.0
        try:
            found = searched_program(segment, self._name, part, planner, ranks, launches, difference)
        except BudgetError as error:
            if error.is_from_another_rank:
                raise
            return known  # a search that is cut short may miss what the quick plan has found
        self._programs.drop(known)
        return found

    @property
    def budget_bytes(self) -> int | None:
        return self._planner.budget_bytes

    def replay(self, program: Program, sizes_bytes: np.ndarray, graphed: Graphed) -> dict[int, torch.Tensor]:
        """Run a program whose segment has been filled in by hand. Returns the storages that it leaves, by number."""
        if program.collectives:
            self._agreement.agree(program.collectives)
        self.ran.append((program, sizes_bytes))
        applied = self.checkpoint.applied
        return graphed(
            self.segment, applied, self._programs.launches, partial(self._speculation.run_to_end, program, applied)
        )

    def _run_to_end(self, program: Program) -> tuple[Program, dict[int, torch.Tensor]]:
        """The other ranks have gone on by now, so a plan for a lower budget is this rank's own."""
        while True:
            with self._lowering_budget(lambda: self._speculation.program):
                return program, self._speculation.run_to_end(program, self.checkpoint.applied)
            program = self._known_or_new_program(self._part(CallPart.WHOLE), Agreement())

    def _finish(self, program: Program | None) -> None:
        """No signal is heeded in here, so no weight is left half updated."""
        if program is None:
            return
        tracker, applied = self.segment.tracker, self.checkpoint.applied
        self.require_unchanged()
        applied.release_dropped()
        program, outputs = self._run_to_end(program)
        self.require_unchanged()
        for number, tensor in outputs.items():
            for whole in tracker.whole(number) if tensor is not None else ():
                tracker.fill(whole, tensor)
        self._programs.note_run(self._last_path_end, program)
        self.ran.append((program, self._sizes_bytes))

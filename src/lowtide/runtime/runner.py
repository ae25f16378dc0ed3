"""Runs functions on one set of modules and optimizers, and keeps what their calls have in common: paths and plans."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import distributed, nn
from torch.optim import Optimizer

from lowtide import private
from lowtide.capture import patches, trees
from lowtide.capture.loading import new_tracker
from lowtide.capture.segment import Purpose
from lowtide.capture.state import Declared, ModulesAndOptimizers
from lowtide.core import interrupts
from lowtide.core.account import Activity, charged
from lowtide.core.budget import Budget, format_bytes
from lowtide.core.describe import Summary, listing
from lowtide.core.errors import CaptureError
from lowtide.core.support import require_linux
from lowtide.distributed import fsdp, reducer
from lowtide.distributed.agreement import Agreement, agreement_in
from lowtide.planning.automatic import choose_budget
from lowtide.planning.planner import Planner
from lowtide.runtime.execution import CallTerms, Execution
from lowtide.runtime.program import Program
from lowtide.runtime.programs import MAX_PROGRAMS, Programs
from lowtide.runtime.replay import Arguments, Replay, modes, require_apart
from lowtide.runtime.summaries import summary_of

_SETTLING_CALLS, _JUDGED_CALLS, _MOST_OWN_SHARE, _NOTICEABLE_S = 10, 50, 0.2, 2.0
"""After the first calls, so many more show whether measuring and planning take too much of the run."""
_PLAIN = CallTerms()
_SHARDED = {
    "DataParallel": "DataParallel",
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel)",
    "DTensor": "tensor parallelism (DTensor)",
}
_WAYS = "Pass a whole model on one device, alone or in DistributedDataParallel, or shard it with fully_shard"


class Runner:
    def __init__(self, state: ModulesAndOptimizers, planner: Planner) -> None:
        require_linux()
        _refuse_sharded(state)
        self.state, self._planner = list({id(item): item for item in state}.values()), planner
        self._programs: Programs | None = None
        self._replays: dict[Hashable, Replay] = {}
        self.latest: Program | None = None
        """Of the latest call, the one with the highest peak."""
        self._summary: Callable[[], Summary] | None = None
        self._lock = threading.RLock()
        self._warned, self._settled_s = False, (0.0, 0.0)
        self._replicas = reducer.replicas_in(state)
        self._shards = fsdp.states_in(part for item in state if isinstance(item, nn.Module) for part in item.modules())
        # It will train, so DDP's own buckets need not be there when the first call begins.
        if any(isinstance(item, Optimizer) for item in state) and all(
            d.process_group.size() < 3 for d in self._replicas
        ):
            self._drop_reducers()

    @property
    def plan(self) -> Summary | None:
        return self._summary() if self._summary else None

    def is_for(self, state: ModulesAndOptimizers) -> bool:
        return list(map(id, self.state)) == list(dict.fromkeys(map(id, state)))

    def listing(self) -> str:
        outcome = self.latest and self.latest.origin.outcome()
        return listing(outcome.graph, outcome.plan) if outcome else ""

    def __str__(self) -> str:
        """The run so far, and where its time has gone."""
        if not self.latest:
            return str(self._planner)
        device = self.latest.device
        held = "reserved on the GPU" if device.asynchronous else "resident, with Python and the libraries"
        return f"{self._planner}\nMeasured peak of the whole process: {format_bytes(device.usage_bytes()[1])} {held}"

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], terms: CallTerms = _PLAIN) -> Any:
        if patches.current():  # inside another planned step, whose plan covers this one's work
            return interrupts.allowed(function, *args, **kwargs)
        terms = replace(terms, name=terms.name or getattr(function, "__name__", ""))
        return interrupts.held(self._call, function, args, kwargs, terms)

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], terms: CallTerms) -> Any:
        planner = self._planner
        agreement = agreement_in(self._replicas[0].process_group) if self._replicas else Agreement()
        if self._shards:
            agreement = agreement_in(_ready_for_shards(self._shards, planner.options.static, bool(self._replicas)))
        # After a refusal only some ranks may have dropped theirs, and plain DDP needs them all to be equally new.
        with (
            self._lock,
            charged(Activity.FOLLOWING, planner.account),
            agreement.sharing_refusals(self._drop_reducers, planner.options.trains),
        ):
            if self._programs is None:
                programs = Programs()
                if planner.options.auto and (planner.options.trains or planner.budget == Budget()):
                    choose_budget(planner, Declared(self.state), trees.nearest_tensors((args, kwargs)), agreement)
                self._programs = programs
            self._programs.trim()
            purpose = Purpose.REPLAY if planner.options.static else Purpose.RUN
            planner.account.calls += not terms.continues
            execution = Execution(
                self.state, self._programs, planner, purpose, agreement, terms, (args, kwargs), len(self._shards)
            )
            try:
                if purpose is Purpose.REPLAY:
                    return self._replayed(execution, function, args, kwargs)
                return execution.call(function, args, kwargs)
            finally:
                self._note_plans(execution.ran, terms.continues)

    def _replayed(self, execution: Execution, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        outer_modes = modes()
        with execution.follower.own_work():
            arguments = Arguments(execution, args, kwargs)
        syncs = [(ddp.require_backward_grad_sync, ddp.require_forward_param_sync) for ddp in self._replicas]
        key, settled = (arguments.key, outer_modes, *syncs), all(map(reducer.has_settled, self._replicas))
        if settled and (replay := self._replays.get(key)) and replay.suits(execution):
            with execution.undone_on_failure(), execution.follower.own_work():
                return replay(execution, arguments)

        def keep(program: Program, result: Any) -> None:
            require_apart(execution.segment)
            if settled and Replay.is_possible(execution):
                self._replays[key] = Replay(execution, arguments, program, result, self._replicas)
                if len(self._replays) > MAX_PROGRAMS:
                    del self._replays[next(iter(self._replays))]

        arguments.let_go()
        return execution.call(function, args, kwargs, keep)

    def _drop_reducers(self) -> None:
        for ddp in self._replicas:
            reducer.drop(ddp)

    def _note_plans(self, ran: list[tuple[Program, np.ndarray]], continues: bool) -> None:
        account = self._planner.account
        if ran:
            program, sizes_bytes = max(ran, key=lambda each: each[0].promise_bytes)
            if not self.latest and program.arena:
                weakref.finalize(self, program.arena.release)
            if not (continues and self.latest and self.latest.promise_bytes >= program.promise_bytes):
                self.latest = program
                self._summary = cache(partial(summary_of, program, sizes_bytes, self._planner.budget_bytes))
            account.highest_promise_bytes = max(account.highest_promise_bytes, program.promise_bytes)
        if account.calls <= _SETTLING_CALLS:
            self._settled_s = account.own_s, account.total_s
        own_s, total_s = account.own_s - self._settled_s[0], account.total_s - self._settled_s[1]
        is_judged = account.calls >= _SETTLING_CALLS + _JUDGED_CALLS or self._planner.solves > _SETTLING_CALLS
        if is_judged and own_s > max(_NOTICEABLE_S, _MOST_OWN_SHARE * total_s) and not self._warned:
            self._warned = True
            warnings.warn(
                f"lowtide has spent {own_s:.0f} s of the last {total_s:.0f} s on measuring and planning, because "
                "the step keeps changing. Pad batches to a few lengths, or use a mask in place of a branch that "
                "depends on values. print(step) says where the time goes.",
                stacklevel=6,
            )


def _refuse_sharded(state: ModulesAndOptimizers) -> None:
    modules = [item for item in state if isinstance(item, nn.Module)]
    states = fsdp.states_in(part for module in modules for part in module.modules())
    own = {id(weight.sharded_param) for group in fsdp.groups_of(states) for weight in fsdp.weights_of(group)}
    parts = (part for module in modules for part in (*module.modules(), *module.parameters()) if id(part) not in own)
    kinds = {kind.__name__ for each in set(map(type, parts)) for kind in each.__mro__}
    if sharded := next((name for kind, name in _SHARDED.items() if kind in kinds), None):
        raise CaptureError(f"{sharded} cannot be planned. {_WAYS}")
    groups = (group for item in state if isinstance(item, Optimizer) for group in item.param_groups)
    if any(private.is_dtensor(each) and id(each) not in own for group in groups for each in group["params"]):
        raise CaptureError("an optimizer has sharded weights of a model that was not passed. Pass it with the state")


def _ready_for_shards(states: list[fsdp.State], static: bool, has_replicas: bool) -> Any:
    """The process group of all the model's ranks."""
    groups = fsdp.groups_of(states)
    shards_group, replicas_group = fsdp.process_groups(groups[0])
    everyone = shards_group if replicas_group is None else distributed.group.WORLD
    ranks = set(distributed.get_process_group_ranks(everyone))
    others = {
        "FSDP with static=True": static,
        "FSDP beside DistributedDataParallel": has_replicas,
        "FSDP with no C++ compiler": not new_tracker().is_compiled,
        "FSDP on meshes of different ranks": any(fsdp.ranks_of(group) != ranks for group in groups),
        "A call in the middle of FSDP's own forward or gather": not fsdp.is_between_passes(states),
    }
    if cause := fsdp.unsupported(states) or next((name for name, present in others.items() if present), None):
        raise CaptureError(f"{cause} cannot be planned. Do without it, or run this step without lowtide")
    fsdp.prepare(states)
    return everyone
